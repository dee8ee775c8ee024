//! `#[needs(curl, redis)]` above `#[test]` has the test reported as ignored, with how to get what
//! is absent. With `ALLOCGATE_REQUIRE_PROGRAMS` set, an absent program fails the build,
//! unless the test also needs an Agones that is not there: no package manager installs one.

mod search;

use std::{env, path::Path};

use proc_macro::{Delimiter, Group, TokenStream, TokenTree};

/// A name for the attribute, its programs, and how to get them.
type Need = (&'static str, &'static [&'static str], &'static str);

#[rustfmt::skip]
const NEEDS: &[Need] = &[
    ("agones", &["curl", "etcd", "ip", "kube-apiserver", "kubectl", "mount", "openssl", "unshare"], "see docs/testing.md"),
    ("chromium", &["chromium"], "apt-get install chromium"),
    ("curl", &["curl"], "apt-get install curl"),
    ("etcd", &["etcd"], "apt-get install etcd-server"),
    ("grpcurl", &["grpcurl"], "micromamba install -c conda-forge grpcurl"),
    ("h2load", &["h2load"], "apt-get install nghttp2-client"),
    ("haproxy", &["haproxy"], "apt-get install haproxy"),
    ("helm", &["helm"], "micromamba install -c conda-forge kubernetes-helm"),
    ("kubernetes", &["kube-apiserver", "kube-controller-manager", "kubectl"], "micromamba install -c conda-forge kubernetes-server kubernetes-client"),
    ("nginx", &["nginx"], "apt-get install nginx"),
    ("openssl", &["openssl"], "apt-get install openssl"),
    ("prometheus", &["prometheus", "promtool"], "apt-get install prometheus"),
    ("python", &["python3"], "apt-get install python3"),
    ("redis", &["redis-server", "redis-cli"], "apt-get install redis-server"),
    ("redis_releases", &["redis-6", "redis-8", "valkey-9"], ".ci/run"),
    ("util_linux", &["prlimit", "setpriv", "taskset"], "apt-get install util-linux"),
];

/// The variables that say where Agones is, and the files that each folder must hold.
#[rustfmt::skip]
const AGONES: &[(&str, &[&str])] = &[
    ("AGONES_BINS", &["allocator", "controller", "extensions", "sdk-server"]),
    ("AGONES_SOURCE", &["install/yaml/install.yaml", "examples"]),
];

/// Also tells `crate::support::program`, which gives a test no program that it has not named.
#[proc_macro_attribute]
pub fn needs(names: TokenStream, test: TokenStream) -> TokenStream {
    let programs = Vec::from_iter(listed(names.clone()).flat_map(|(_, programs, _)| *programs));
    let mut body = code(&format!("crate::support::allow_programs(&{programs:?});"));
    let mut tokens = Vec::from_iter(test);
    let Some(TokenTree::Group(block)) = tokens.pop() else {
        panic!("#[needs] belongs on a function");
    };
    body.extend(block.stream());
    let mut block_with_allowance = Group::new(Delimiter::Brace, body);
    block_with_allowance.set_span(block.span());
    tokens.push(block_with_allowance.into());
    child_needs(names, tokens.into_iter().collect())
}

/// For a test whose child process finds the programs for itself.
#[proc_macro_attribute]
pub fn child_needs(names: TokenStream, test: TokenStream) -> TokenStream {
    if listed(names.clone()).any(|(name, ..)| *name == "agones")
        && let Some(absent) = absent_part_of_agones()
        && !is_ignored(&test)
    {
        let reason = format!("not run: needs Agones's {absent} (see docs/testing.md)");
        let mut marked = code(&format!("#[ignore = {reason:?}]"));
        marked.extend(test);
        return marked;
    }
    let absent = listed(names).filter_map(|(_, programs, how)| {
        let program = programs.iter().find(|name| search::find(name).is_none())?;
        Some(format!("{program} ({how})"))
    });
    let absent = Vec::from_iter(absent);
    if absent.is_empty() || is_ignored(&test) {
        return test;
    }
    let reason = format!("not run: needs {}", absent.join(", "));
    let mut marked = match env::var_os("ALLOCGATE_REQUIRE_PROGRAMS") {
        Some(_) => code(&format!("compile_error!({reason:?});")),
        None => code(&format!("#[ignore = {reason:?}]")),
    };
    marked.extend(test);
    marked
}

fn absent_part_of_agones() -> Option<String> {
    AGONES.iter().find_map(|(variable, files)| {
        let folder = env::var_os(variable);
        let is_there =
            |file: &str| (folder.as_ref()).is_some_and(|at| Path::new(at).join(file).exists());
        let file = files.iter().find(|file| !is_there(file))?;
        Some(format!("{file} in ${variable}"))
    })
}

fn listed(names: TokenStream) -> impl Iterator<Item = &'static Need> {
    let names = names.into_iter().map(|token| token.to_string());
    names.filter(|name| name != ",").map(|name| {
        let need = NEEDS.iter().find(|(known, ..)| *known == name);
        need.unwrap_or_else(|| panic!("add {name} to {} and to .ci/run", file!()))
    })
}

fn is_ignored(test: &TokenStream) -> bool {
    let mut tokens = test.clone().into_iter();
    tokens.any(|token| {
        matches!(token, TokenTree::Group(_)) && token.to_string().starts_with("[ignore")
    })
}

fn code(text: &str) -> TokenStream {
    text.parse().expect("valid tokens")
}
