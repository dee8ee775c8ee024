//! Keeps a Deployment's size when its manifest stops setting `replicas`.
//!
//! An apply removes a field that the last apply set and the manifest no longer has, and Kubernetes
//! then defaults `replicas` to 1. So the field is taken out of the record of the last apply. A
//! manifest that does set it still has its way.

use k8s_openapi::api::apps::v1::Deployment;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ManagedFieldsEntry;
use kube::api::{Patch, PatchParams};
use kube::{Api, Client, ResourceExt};
use serde_json::{Value, json};

use super::{Failure, retry_conflicts};

const LAST_APPLIED: &str = "kubectl.kubernetes.io/last-applied-configuration";

/// Does nothing unless the Deployment exists.
pub async fn hand_over_replicas(client: Client, namespace: &str, name: &str) -> Result<(), String> {
    let deployments = Api::<Deployment>::namespaced(client, namespace);
    let step = async || -> Result<(), Failure> {
        let Some(deployment) = deployments.get_opt(name).await? else {
            return Ok(());
        };
        let applied = last_applied_without_replicas(&deployment);
        let managers = managers_without_replicas(&deployment);
        if applied.is_none() && managers.is_none() {
            return Ok(());
        }
        let mut metadata = json!({"resourceVersion": deployment.resource_version()});
        if let Some(applied) = applied {
            metadata["annotations"] = json!({LAST_APPLIED: applied});
        }
        if let Some(managers) = managers {
            metadata["managedFields"] = json!(managers);
        }
        let change = Patch::Merge(json!({"metadata": metadata}));
        let params = PatchParams::default();
        deployments.patch(name, &params, &change).await?;
        println!("Deployment {name}: keeps its size if an autoscaler takes over");
        Ok(())
    };
    retry_conflicts(&format!("Deployment {name}"), step).await
}

/// The record of a client-side apply, or `None` if it needs no change.
fn last_applied_without_replicas(deployment: &Deployment) -> Option<String> {
    let text = deployment.annotations().get(LAST_APPLIED)?;
    let mut applied: Value = serde_json::from_str(text).ok()?;
    let spec = applied.get_mut("spec")?.as_object_mut()?;
    spec.remove("replicas")?;
    Some(applied.to_string())
}

/// The record of server-side applies, or `None` if it needs no change.
fn managers_without_replicas(deployment: &Deployment) -> Option<Vec<ManagedFieldsEntry>> {
    let mut managers = deployment.managed_fields().to_vec();
    let removed = managers
        .iter_mut()
        .filter(|manager| manager.operation.as_deref() == Some("Apply"))
        .filter_map(|manager| {
            let spec = manager.fields_v1.as_mut()?.0.get_mut("f:spec")?;
            spec.as_object_mut()?.remove("f:replicas")
        })
        .count();
    (removed > 0).then_some(managers)
}
