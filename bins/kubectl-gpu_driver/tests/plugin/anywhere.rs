//! The plugin with the kubeconfigs and proxies that kubectl takes, and the other programs with a proxy.

use std::fs;
use std::net::SocketAddr;
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use anyhow::{Context, Result, ensure};
use axum::Router;
use axum::http::{HeaderMap, StatusCode};
use axum::routing::{get, post};
use gpu_driver_lab::{Lab, NAMESPACE, OPERATOR, read_yaml, workspace_binary};
use serde_json::{Value, json};
use tokio::process::Command;

use crate::fixture::{PLUGIN, Run, text};
use crate::proxies::{self, API_SERVER, LOGIN, Protocol};

const ANSWERED: &[&str] = &["there is no node \"absent\""];
/// Its only claim is that it expired in 1970.
const EXPIRED_TOKEN: &str = "e30.eyJleHAiOjF9.x";

#[tokio::test]
async fn the_plugin_connects_as_kubectl_would() -> Result<()> {
    let lab = Lab::start().await?;
    lab.install_chart(json!({"deployComponents": false, "operator": {"upgradeCRD": false}})).await?;
    let desk = Desk::new(&lab)?;
    through_each_kind_of_proxy(&desk).await?;
    every_program_uses_the_proxy(&desk).await?;
    with_several_and_untidy_files(&desk).await?;
    with_a_credential_plugin_that_runs_once(&desk).await?;
    with_an_oidc_token_that_is_renewed_and_saved(&desk).await
}

/// Where a person works: kubeconfigs, and programs run with nothing else in their environment.
struct Desk<'a> {
    lab: &'a Lab,
    cluster: Value,
    user: Value,
}

impl<'a> Desk<'a> {
    fn new(lab: &'a Lab) -> Result<Self> {
        let admin = read_yaml(lab.kubeconfig())?.remove(0);
        Ok(Self {
            lab,
            cluster: admin["clusters"][0]["cluster"].clone(),
            user: admin["users"][0]["user"].clone(),
        })
    }

    async fn proxy(&self, protocol: Protocol) -> Result<SocketAddr> {
        proxies::start(protocol, text(&self.cluster["server"]).trim_start_matches("https://").parse()?).await
    }

    fn cluster_behind_proxy(&self) -> Value {
        let mut cluster = self.cluster.clone();
        cluster["server"] = json!(format!("https://{API_SERVER}"));
        cluster["tls-server-name"] = json!("kubernetes");
        cluster
    }

    fn write(&self, name: &str, contents: &str) -> Result<String> {
        let path = self.lab.folder().join(name);
        fs::write(&path, contents)?;
        Ok(path.display().to_string())
    }

    fn kubeconfig(&self, cluster: &Value, user: &Value) -> Result<String> {
        let kubeconfig = json!({
            "current-context": "a", "contexts": [{"name": "a", "context": {"cluster": "a", "user": "a"}}],
            "clusters": [{"name": "a", "cluster": cluster}], "users": [{"name": "a", "user": user}],
        });
        self.write("desk.kubeconfig", &kubeconfig.to_string())
    }

    async fn run(&self, program: PathBuf, args: &[&str], variables: &[(&str, &str)]) -> Result<Run> {
        let output =
            Command::new(program).args(args).env_clear().envs(variables.iter().copied()).output().await?;
        let [out, error] = [output.stdout, output.stderr].map(|bytes| String::from_utf8_lossy(&bytes).into());
        Ok(Run { code: output.status.code().unwrap_or(-1), out, error })
    }

    /// Runs a command that lists and watches everything, and then says [`ANSWERED`].
    async fn ask(&self, kubeconfig: &str, variables: &[(&str, &str)]) -> Result<Run> {
        let variables = [&[("KUBECONFIG", kubeconfig)], variables].concat();
        self.run(PLUGIN.into(), &["explain", "absent", "-n", NAMESPACE], &variables).await
    }
}

async fn through_each_kind_of_proxy(desk: &Desk<'_>) -> Result<()> {
    let http = desk.proxy(Protocol::Http).await?;
    let https = desk.proxy(Protocol::Https(desk.lab.server_tls()?)).await?;
    let socks = desk.proxy(Protocol::Socks).await?;
    let mut cluster = desk.cluster_behind_proxy();
    let kubeconfig = desk.kubeconfig(&cluster, &desk.user)?;
    for (variable, url) in [
        ("HTTPS_PROXY", format!("http://{LOGIN}@{http}")),
        ("https_proxy", format!("{LOGIN}@{http}")),
        ("HTTPS_PROXY", format!("https://{LOGIN}@{https}")),
        ("HTTPS_PROXY", format!("socks5://{LOGIN}@{socks}")),
    ] {
        let variables = [(variable, &*url), ("NO_PROXY", "10.0.0.0/8,,.svc,lab.invalid:80,")];
        desk.ask(&kubeconfig, &variables).await?.says(1, ANSWERED).context(url)?;
    }

    let refusing = format!("http://me:wrong@{http}");
    let refused = desk.ask(&kubeconfig, &[("HTTPS_PROXY", &refusing)]).await?;
    refused.says(1, &[&format!("through the proxy http://{http}"), "proxy authorization required"])?;
    ensure!(!refused.error.contains("wrong"), "the password is shown: {}", refused.error);

    // proxy-url overrides both variables, and loopback is never proxied by them.
    cluster["proxy-url"] = json!(format!("socks5://{LOGIN}@{socks}"));
    let kubeconfig = desk.kubeconfig(&cluster, &desk.user)?;
    desk.ask(&kubeconfig, &[("HTTPS_PROXY", &refusing), ("NO_PROXY", "*")]).await?.says(1, ANSWERED)?;
    let kubeconfig = desk.kubeconfig(&desk.cluster, &desk.user)?;
    desk.ask(&kubeconfig, &[("HTTPS_PROXY", &refusing)]).await?.says(1, ANSWERED)
}

async fn every_program_uses_the_proxy(desk: &Desk<'_>) -> Result<()> {
    let proxy = format!("http://{LOGIN}@{}", desk.proxy(Protocol::Http).await?);
    let kubeconfig = desk.kubeconfig(&desk.cluster_behind_proxy(), &desk.user)?;
    let variables = [
        ("KUBECONFIG", &*kubeconfig),
        ("HTTPS_PROXY", &*proxy),
        ("OPERATOR_NAMESPACE", NAMESPACE),
        ("NODE_NAME", "absent"),
    ];
    desk.run(workspace_binary(OPERATOR)?, &["apply-crds"], &variables).await?.says(0, &["is up to date"])?;
    desk.run(workspace_binary(OPERATOR)?, &["cleanup"], &variables).await?.says(0, &["cleaned up"])?;
    let checked = desk.run(workspace_binary("driver-manager")?, &["preflight_check"], &variables).await?;
    checked.says(1, &["nodes \"absent\" not found"])
}

async fn with_several_and_untidy_files(desk: &Desk<'_>) -> Result<()> {
    let mut cluster = desk.cluster.clone();
    cluster["server"] = json!(text(&desk.cluster["server"]).trim_start_matches("https://"));
    cluster["certificate-authority-data"] = json!("");
    cluster["proxy-url"] = json!("");
    desk.write("token", &format!("{}\n", text(&desk.user["token"])))?;
    let user = json!({"tokenFile": "token", "token": "", "client-certificate": "", "as": ""});
    let first = desk.write("first.kubeconfig", "current-context: \"\"\nclusters: null\n")?;
    let list = format!("{first}.missing:{first}::{}", desk.kubeconfig(&cluster, &user)?);
    desk.ask(&list, &[]).await?.says(1, ANSWERED)?;

    let nobody = json!({"token": desk.user["token"], "as": "nobody"});
    desk.ask(&desk.kubeconfig(&cluster, &nobody)?, &[]).await?.says(1, &["User \"nobody\" cannot"])
}

async fn with_a_credential_plugin_that_runs_once(desk: &Desk<'_>) -> Result<()> {
    let version = "client.authentication.k8s.io/v1";
    let credential = json!({"apiVersion": version, "kind": "ExecCredential", "status": desk.user});
    let script = desk.write("login", &format!("#!/bin/sh\necho run >>\"$0.runs\"\necho '{credential}'\n"))?;
    fs::set_permissions(&script, fs::Permissions::from_mode(0o700))?;
    let user =
        |command| json!({"exec": {"apiVersion": version, "command": command, "interactiveMode": "Never"}});
    desk.ask(&desk.kubeconfig(&desk.cluster, &user("./login"))?, &[]).await?.says(1, ANSWERED)?;
    assert_eq!(fs::read_to_string(format!("{script}.runs"))?, "run\n");

    let missing = desk.ask(&desk.kubeconfig(&desk.cluster, &user("./not-installed"))?, &[]).await?;
    missing.says(1, &["credential plugin", "not-installed"])
}

async fn with_an_oidc_token_that_is_renewed_and_saved(desk: &Desk<'_>) -> Result<()> {
    // A ServiceAccount's token stands for the ID token: it too has an expiry, and the API server takes it.
    let account = read_yaml(desk.lab.kubeconfig_for(OPERATOR).await?)?.remove(0);
    let tokens =
        json!({"id_token": account["users"][0]["user"]["token"], "refresh_token": "second"}).to_string();
    let renewals = Arc::new(AtomicUsize::new(0));
    let counted = renewals.clone();
    let renew = move |form: String| async move {
        if !form.ends_with("refresh_token=first&client_id=kubectl") {
            return (StatusCode::BAD_REQUEST, json!({"error": "invalid_grant"}).to_string());
        }
        counted.fetch_add(1, Ordering::SeqCst);
        (StatusCode::OK, tokens)
    };
    let discover = |headers: HeaderMap| async move {
        let host = headers["host"].to_str().unwrap_or_default();
        json!({"token_endpoint": format!("https://{host}/token")}).to_string()
    };
    let provider =
        Router::new().route("/.well-known/openid-configuration", get(discover)).route("/token", post(renew));
    let issuer = desk.lab.serve_https(provider).await?;
    let user = |refresh_token| {
        json!({"auth-provider": {"name": "oidc", "config": {
            "idp-issuer-url": issuer, "idp-certificate-authority": desk.cluster["certificate-authority"],
            "client-id": "kubectl", "id-token": EXPIRED_TOKEN, "refresh-token": refresh_token,
        }}})
    };

    let kubeconfig = desk.kubeconfig(&desk.cluster, &user("first"))?;
    for _ in 0..2 {
        desk.ask(&kubeconfig, &[]).await?.says(1, ANSWERED)?;
    }
    assert_eq!(renewals.load(Ordering::SeqCst), 1);
    let saved = read_yaml(&kubeconfig)?.remove(0);
    assert_eq!(saved["users"][0]["user"]["auth-provider"]["config"]["refresh-token"], "second");

    let revoked = desk.ask(&desk.kubeconfig(&desk.cluster, &user("revoked"))?, &[]).await?;
    revoked.says(1, &["invalid_grant; log in again"])
}
