//! Runs the health check that is shipped for Argo CD.

use std::process::Command;

use anyhow::{Result, ensure};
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

/// The health of a resource and, after a space, the message.
pub(crate) fn health_of(lab: &Lab, resource: &Value) -> Result<String> {
    let name = resource["metadata"]["uid"].as_str().unwrap_or_default();
    let program = lab.folder().join(format!("{name}.lua"));
    std::fs::write(&program, format!("local obj = {}{SANDBOX}", lua_literal(resource)))?;
    let mut lua = Command::new(ToolSearch::from_environment()?.find_lua()?);
    let output = lua.arg(program).arg(workspace_root().join("charts/argocd-health.lua")).output()?;
    ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    Ok(String::from_utf8(output.stdout)?)
}

/// Waits until the health of a resource, with its message, starts with `expected`.
pub(crate) async fn shows(lab: &Lab, kind: &str, name: &str, expected: &str) -> Result<()> {
    let check = || async {
        let health = health_of(lab, &lab.get(kind, name).await?)?;
        verify!(health.starts_with(expected), "{health}")
    };
    lab.eventually(&format!("Argo CD would show {kind} {name} as {expected}"), check).await
}
