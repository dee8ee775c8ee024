//! Removes the Job and its rights where kubectl made them. Helm and Argo CD remove their own hooks.
//!
//! The Job has to go too, because the next apply makes the rights again, and starts a Job to remove
//! them only if there is none of that name.

use k8s_openapi::api::batch::v1::Job;
use k8s_openapi::api::core::v1::ServiceAccount;
use k8s_openapi::api::rbac::v1::{Role, RoleBinding};
use kube::api::{DeleteParams, Patch, PatchParams, Preconditions};
use kube::{Api, Client, Resource, ResourceExt};
use serde_json::json;

use super::{Failure, retry_conflicts};

/// The field managers of a client-side and a server-side `kubectl apply`, and of `kubectl create`.
const KUBECTL: [&str; 3] = ["kubectl-client-side-apply", "kubectl", "kubectl-create"];

/// `role` also names the RoleBinding. `account` is the ServiceAccount, if it is the Job's alone.
pub async fn clean_up(
    client: Client,
    namespace: &str,
    job: &str,
    role: &str,
    account: Option<&str>,
) -> Result<(), String> {
    let jobs = Api::<Job>::namespaced(client.clone(), namespace);
    let roles = Api::<Role>::namespaced(client.clone(), namespace);
    let bindings = Api::<RoleBinding>::namespaced(client.clone(), namespace);
    let accounts = Api::<ServiceAccount>::namespaced(client, namespace);
    let step = async || -> Result<(), Failure> {
        let rights = roles.get(role).await?;
        let mut names =
            (rights.rules.iter().flatten()).flat_map(|rule| rule.resource_names.iter().flatten());
        // A later apply has given the Role to its own Job, which still needs it.
        if !names.any(|name| name == job) {
            return Ok(());
        }
        if jobs
            .get_opt(job)
            .await?
            .filter(is_made_by_kubectl)
            .is_none()
        {
            return Ok(());
        }

        // Deleting any of the three ends the right to delete the others, so two go with the Role.
        let params = PatchParams::default();
        let owners = Vec::from_iter(rights.owner_ref(&()));
        let owned = Patch::Merge(json!({"metadata": {"ownerReferences": owners}}));
        bindings.patch(role, &params, &owned).await?;
        if let Some(account) = account {
            accounts.patch(account, &params, &owned).await?;
        }
        let expiring = Patch::Merge(json!({"spec": {"ttlSecondsAfterFinished": 0}}));
        jobs.patch(job, &params, &expiring).await?;

        let unchanged = DeleteParams::background().preconditions(Preconditions {
            resource_version: rights.resource_version(),
            uid: rights.uid(),
        });
        roles.delete(role, &unchanged).await?;
        println!("Role {role}: deleted");
        Ok(())
    };
    retry_conflicts(&format!("Role {role}"), step).await
}

fn is_made_by_kubectl(job: &Job) -> bool {
    let mut managers = job.managed_fields().iter();
    managers.any(|entry| KUBECTL.contains(&entry.manager.as_deref().unwrap_or_default()))
}
