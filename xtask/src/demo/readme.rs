//! Runs the README's commands on the demo's cluster, so that they stay true.

use anyhow::{Context, Result, ensure};
use gpu_driver_lab::workspace_root;

use super::PATIENCE;
use super::terminal::Terminal;

pub(super) async fn run_commands(terminal: &Terminal<'_>) -> Result<()> {
    let readme = std::fs::read_to_string(workspace_root().join("README.md")).context("reading README.md")?;
    let commands = cluster_commands(&readme);
    ensure!(!commands.is_empty(), "README.md has no command for a cluster");
    for command in &commands {
        println!("\n$ {command}");
        let output = tokio::time::timeout(PATIENCE, terminal.run(command)).await;
        let output = output.with_context(|| format!("it did not end within {PATIENCE:?}"))??;
        // A watch prints one report for each change, and its last tells enough.
        let lines: Vec<_> = output.lines().collect();
        println!("{}", lines[lines.len().saturating_sub(20)..].join("\n"));
    }
    println!("\nAll {} commands of the README have worked.", commands.len());
    Ok(())
}

/// The commands in `sh` blocks, less cargo's, which need no cluster.
fn cluster_commands(markdown: &str) -> Vec<String> {
    let blocks = markdown.split("```sh\n").skip(1).filter_map(|rest| rest.split("```").next());
    let text = blocks.collect::<String>().replace("\\\n", "");
    let needs_cluster =
        |line: &&str| !line.is_empty() && !line.starts_with('#') && !line.starts_with("cargo ");
    text.lines().filter(needs_cluster).map(Into::into).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn continued_lines_are_one_command_and_other_blocks_are_none() {
        let markdown = "```sh\ncargo xtask demo\n```\ntext\n```yaml\na: b\n```\n```sh\nhelm a \\\n b\n\nkubectl c\n```\n";
        assert_eq!(cluster_commands(markdown), ["helm a  b", "kubectl c"]);
    }
}
