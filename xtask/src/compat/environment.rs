//! The environment variables that have no flag. No help shows them, so they are read from the source.

use std::fs;
use std::path::Path;

use anyhow::Result;

use super::checkout::Checkout;

/// What stands before a variable's name, in each of the ways in which the programs read one.
const READERS: [&str; 5] = ["env(\"", "var(\"", "var_os(\"", "variable: \"", "_ENV: &str = \""];
const NOT_SHIPPED: [&str; 2] = ["lab", "proof"];

pub(super) fn of_sources(checkout: &Checkout) -> Result<Vec<String>> {
    let mut facts = Vec::new();
    for parent in ["bins", "crates"] {
        for package in fs::read_dir(checkout.root.join(parent))? {
            let package = package?.path();
            if !NOT_SHIPPED.iter().any(|name| package.ends_with(name)) {
                add_folder(&mut facts, &package.join("src"))?;
            }
        }
    }
    Ok(facts)
}

fn add_folder(facts: &mut Vec<String>, folder: &Path) -> Result<()> {
    for entry in fs::read_dir(folder)? {
        let path = entry?.path();
        if path.is_dir() {
            add_folder(facts, &path)?;
        } else if path.extension().is_some_and(|extension| extension == "rs") {
            facts.extend(of_source(&fs::read_to_string(path)?));
        }
    }
    Ok(())
}

fn of_source(source: &str) -> Vec<String> {
    let before_tests = source.lines().take_while(|line| !line.ends_with("mod tests {"));
    let mut facts = Vec::new();
    for line in before_tests.filter(|line| !line.trim_start().starts_with("//")) {
        for after_reader in READERS.iter().flat_map(|reader| line.split(reader).skip(1)) {
            let name = after_reader.split('"').next().unwrap_or_default();
            if name.starts_with(|first: char| first.is_ascii_uppercase()) {
                facts.push(format!("variable {name}"));
            }
        }
    }
    facts
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::compat::surface::gone;

    #[test]
    fn a_variable_that_only_a_comment_or_a_test_names_has_gone() {
        let released = of_source(r#"let images = [env("DRIVER_IMAGE"), env("GDS_IMAGE")];"#);
        let current = of_source(
            r#"let image = env("DRIVER_IMAGE");
            // env("GDS_IMAGE")
            mod tests {
                env("GDS_IMAGE")"#,
        );
        assert_eq!(gone(released, current), ["variable GDS_IMAGE"]);
    }
}
