//! Runs the health check that is shipped for Argo CD, and optionally the code with which Argo CD and Flux judge health.

use std::io::Write;
use std::path::PathBuf;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use gpu_driver_lab::{Lab, ToolSearch, workspace_root};
use serde_json::Value;

/// The script sees `obj` and nothing else, and strings have no methods.
const SANDBOX: &str = r#"
debug.setmetatable("", nil)
local health = setfenv(assert(loadfile(arg[1])), { obj = obj })()
io.write(health.status, " ", health.message)
"#;

fn lua_literal(value: &Value) -> String {
    let text =
        |text: &str| format!("\"{}\"", text.bytes().map(|byte| format!("\\{byte:03}")).collect::<String>());
    let table = |entries: Vec<String>| format!("{{{}}}", entries.join(","));
    match value {
        Value::Null => "nil".into(),
        Value::Bool(_) | Value::Number(_) => value.to_string(),
        Value::String(string) => text(string),
        Value::Array(items) => table(items.iter().map(lua_literal).collect()),
        Value::Object(fields) => table(
            fields.iter().map(|(key, value)| format!("[{}]={}", text(key), lua_literal(value))).collect(),
        ),
    }
}

fn script() -> PathBuf {
    workspace_root().join("charts/argocd-health.lua")
}

/// The health of a resource and, after a space, the message.
fn health_of(lab: &Lab, resource: &Value) -> Result<String> {
    let name = resource["metadata"]["uid"].as_str().unwrap_or_default();
    let program = lab.folder().join(format!("{name}.lua"));
    std::fs::write(&program, format!("local obj = {}{SANDBOX}", lua_literal(resource)))?;
    let mut lua = Command::new(ToolSearch::from_environment()?.find_lua()?);
    let output = lua.arg(program).arg(script()).output()?;
    ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    Ok(String::from_utf8(output.stdout)?)
}

/// What a program prints for the resource on its standard input.
fn ask(program: &mut Command, resource: &Value) -> Result<String> {
    let mut child = program.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn()?;
    child.stdin.take().context("no standard input")?.write_all(resource.to_string().as_bytes())?;
    let output = child.wait_with_output()?;
    ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    Ok(String::from_utf8(output.stdout)?)
}

/// Who judges a resource's health.
pub(crate) enum Judge {
    /// The script under Lua 5.1. Nothing speaks for Flux.
    Lua,
    /// Programs that read a resource as JSON, and print its status, a space and the message.
    Real {
        /// Calls Argo CD's `GetResourceHealth`, with the script that its argument names as the override.
        argo_cd: PathBuf,
        /// Calls `Compute` of Flux's kstatus.
        kstatus: PathBuf,
    },
}

impl Judge {
    /// Fails unless Argo CD's verdict, with its message, starts with `argo`, and that of Flux with `flux`.
    pub(crate) fn finds(&self, lab: &Lab, resource: &Value, argo: &str, flux: &str) -> Result<()> {
        let health = health_of(lab, resource)?;
        ensure!(health.starts_with(argo), "{health}");
        if let Self::Real { argo_cd, kstatus } = self {
            let real = ask(Command::new(argo_cd).arg(script()), resource)?;
            ensure!(real == health, "Argo CD says {real:?}, and Lua 5.1 {health:?}");
            let status = ask(&mut Command::new(kstatus), resource)?;
            ensure!(status.starts_with(flux), "kstatus says {status}");
        }
        Ok(())
    }

    /// Waits until one version of a resource gets both verdicts.
    pub(crate) async fn sees(&self, lab: &Lab, kind: &str, name: &str, argo: &str, flux: &str) -> Result<()> {
        let check = || async { self.finds(lab, &lab.get(kind, name).await?, argo, flux) };
        lab.eventually(&format!("{kind} {name} is {argo} in Argo CD and {flux} in Flux"), check).await
    }
}
