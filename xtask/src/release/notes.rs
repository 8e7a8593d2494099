//! The check that comes before anything is published, and the release's notes.

use anyhow::{Context, Result, ensure};
use gpu_driver_lab::{chart_folder, read_yaml, workspace_root};

use super::VERSION;

pub(super) fn print(tag: &str) -> Result<()> {
    ensure!(
        tag.strip_prefix('v') == Some(VERSION),
        "Cargo.toml has {VERSION}, so the tag must be v{VERSION}, not {tag:?}"
    );
    let chart = read_yaml(chart_folder().join("Chart.yaml"))?.pop().unwrap_or_default();
    for field in ["version", "appVersion"] {
        ensure!(chart[field] == VERSION, "{field} in Chart.yaml is {}: set it to {VERSION}", chart[field]);
    }
    let changelog =
        std::fs::read_to_string(workspace_root().join("CHANGELOG.md")).context("reading CHANGELOG.md")?;
    println!("{}", newest_section(&changelog, VERSION)?);
    Ok(())
}

/// It must be that of `version`, or the release would hold changes that its notes leave out.
fn newest_section<'a>(changelog: &'a str, version: &str) -> Result<&'a str> {
    let section = changelog.split("\n## ").nth(1).and_then(|section| section.split_once('\n'));
    let (heading, notes) = section.context("CHANGELOG.md has no section")?;
    ensure!(
        heading == version,
        "CHANGELOG.md begins with \"## {heading}\": give that section the release's version"
    );
    Ok(notes.trim())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_newest_section_can_be_released() {
        let changelog = "# Changelog\n\n## 0.2.0\n\n### New\n\n- b\n\n## 0.1.0\n\n- a\n";
        assert_eq!(newest_section(changelog, "0.2.0").unwrap(), "### New\n\n- b");
        assert!(newest_section(changelog, "0.1.0").is_err());
    }
}
