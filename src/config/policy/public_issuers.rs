//! Issuers that give a token for your audience to anyone with an account.
//!
//! Such a token shows only which account it is from. So it lets a caller in only through a match
//! that names an account, and a claim that anyone can choose, such as a branch, does not.
//!
//! Some claims look like an account's name, but a stranger's token can carry them too. Google's
//! `azp` is the app that a user signed in to. GitHub's `actor` and GitLab's `user_*` and
//! `groups_direct` describe whoever set off a run, which can be a run of a stranger's code.

use super::token::Claim;

pub const GOOGLE: &str = "https://accounts.google.com";

pub struct PublicIssuer {
    /// Its `iss`, without the scheme or a last slash.
    address: &'static str,
    /// Besides `sub`, the claims that name an account or its organization. The most usual is first.
    /// A dot leads into an object.
    account_claims: &'static [&'static str],
}

#[rustfmt::skip]
const ALL: &[PublicIssuer] = &[
    PublicIssuer {
        address: "accounts.google.com",
        account_claims: &[
            "email", "hd", "google.compute_engine.project_id",
            "google.compute_engine.project_number", "google.compute_engine.instance_id",
        ],
    },
    PublicIssuer {
        address: "token.actions.githubusercontent.com",
        account_claims: &[
            "repository_owner_id", "repository_owner", "repository_id", "repository",
            "workflow_ref", "enterprise_id", "enterprise",
        ],
    },
    PublicIssuer {
        address: "gitlab.com",
        account_claims: &[
            "namespace_id", "namespace_path", "project_id", "project_path", "job_namespace_id",
            "job_namespace_path", "job_project_id", "job_project_path",
        ],
    },
    PublicIssuer {
        address: "agent.buildkite.com",
        account_claims: &["organization_slug", "organization_id", "pipeline_id"],
    },
    PublicIssuer {
        address: "app.terraform.io",
        account_claims: &[
            "terraform_organization_id", "terraform_organization_name", "terraform_project_id",
            "terraform_workspace_id", "terraform_full_workspace",
        ],
    },
    PublicIssuer {
        address: "appleid.apple.com",
        account_claims: &["email"],
    },
    // The tenant of all personal Microsoft accounts. Microsoft does not vouch for their `email`.
    // `common` and `consumers` are only addresses to sign in at, and are no token's `iss`.
    PublicIssuer {
        address: "login.microsoftonline.com/9188040d-6c67-4c5b-b112-36a304b66dad/v2.0",
        account_claims: &["oid"],
    },
    PublicIssuer {
        address: "sts.windows.net/9188040d-6c67-4c5b-b112-36a304b66dad",
        account_claims: &["oid"],
    },
    // An identity pool gives a token to each of an app's users, and often to guests.
    PublicIssuer {
        address: "cognito-identity.amazonaws.com",
        account_claims: &[],
    },
];

impl PublicIssuer {
    /// An issuer with a longer path, such as a GitHub enterprise's, belongs to one organization.
    pub fn find(issuer: &str) -> Option<&'static Self> {
        let address = issuer.trim_start_matches("https://").trim_end_matches('/');
        ALL.iter().find(|public| public.address == address)
    }

    pub fn names_an_account(&self, claim: &Claim) -> bool {
        let is_it = |name: &&str| name.split('.').eq(&claim.path);
        claim.path == ["sub"] || self.account_claims.iter().any(is_it)
    }

    /// What to add to a match so that it names an account.
    pub fn advice(&self) -> String {
        match self.account_claims.join(", ") {
            claims if claims.is_empty() => "a subject".into(),
            claims if claims.contains('.') => {
                format!(
                    "a subject, or one of the claims {claims}; write a.b as {{a: {{b: VALUE}}}}"
                )
            }
            claims => format!("a subject, or one of the claims {claims}"),
        }
    }
}
