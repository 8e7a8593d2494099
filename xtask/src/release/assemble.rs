//! From the parts of all platforms to the files of a release.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use gpu_driver_lab::{OPERATOR, Tools, chart_folder, parse_yaml, workspace_root};

use super::parts::{self, Platform};
use super::{Layout, PLUGIN, Registry, VERSION, index, krew, output};

pub(super) const CHECKSUMS: &str = "SHA256SUMS";
const DISCOVERY_VALUES: &str = "node-feature-discovery-values.yaml";

pub(super) fn run(layout: &Layout, registry: &Registry, homepage: &str) -> Result<()> {
    let platforms = parts::platforms(layout)?;
    if layout.assets.exists() {
        fs::remove_dir_all(&layout.assets).context("removing the earlier assets")?;
    }
    fs::create_dir_all(&layout.assets)?;

    let (mut images, mut plugins) = (Vec::new(), Vec::new());
    for platform in platforms {
        if platform.has_image() {
            let bill = layout.assets.join(format!("{OPERATOR}-{VERSION}-{platform}.cdx.json"));
            fs::copy(platform.part(layout, parts::SBOM), bill)?;
            images.push((platform.clone(), platform.part(layout, parts::IMAGE)));
        }
        plugins.push(pack_plugin(layout, platform)?);
    }
    let image = tempfile::tempdir()?;
    index::join(&images, &registry.image(), image.path())?;
    pack(image.path(), &layout.image())?;
    let manifest = serde_saphyr::to_string(&krew::manifest(homepage, &plugins))?;
    fs::write(layout.assets.join(krew::MANIFEST), manifest)?;
    package_chart(layout, registry)?;
    fs::copy(chart_folder().with_file_name(DISCOVERY_VALUES), layout.assets.join(DISCOVERY_VALUES))?;

    // Last, so that `push` can tell by this file that nothing is missing.
    let checksums =
        output(Command::new("sha256sum").args(names_in(&layout.assets)?).current_dir(&layout.assets))?;
    fs::write(layout.assets.join(CHECKSUMS), &checksums)?;
    print!("Assembled in {}:\n{checksums}", layout.assets.display());
    Ok(())
}

fn pack_plugin(layout: &Layout, platform: Platform) -> Result<krew::Archive> {
    let contents = tempfile::tempdir()?;
    let program = contents.path().join(PLUGIN);
    fs::copy(platform.part(layout, PLUGIN), &program)?;
    // A file loses its mode on the way from one job of a workflow to the next.
    fs::set_permissions(program, Permissions::from_mode(0o755))?;
    fs::copy(workspace_root().join("LICENSE"), contents.path().join("LICENSE"))?;

    let name = krew::archive_name(&platform);
    pack(contents.path(), &layout.assets.join(&name))?;
    let checksum = output(Command::new("sha256sum").arg(name).current_dir(&layout.assets))?;
    let sha256 = checksum.split(' ').next().unwrap_or_default().into();
    Ok(krew::Archive { platform, sha256 })
}

/// The same files always give the same archive. Its name says whether it is compressed.
fn pack(folder: &Path, archive: &Path) -> Result<()> {
    let mut tar = Command::new("tar");
    tar.args([
        "--create",
        "--auto-compress",
        "--sort=name",
        "--mtime=@0",
        "--owner=0",
        "--group=0",
        "--numeric-owner",
    ]);
    output(tar.arg("--file").arg(archive).args(names_in(folder)?).current_dir(folder)).map(drop)
}

fn names_in(folder: &Path) -> Result<Vec<std::ffi::OsString>> {
    let mut names = fs::read_dir(folder)?.map(|entry| Ok(entry?.file_name())).collect::<Result<Vec<_>>>()?;
    names.sort();
    Ok(names)
}

/// The packaged chart knows where its image is, so it installs without any value.
fn package_chart(layout: &Layout, registry: &Registry) -> Result<()> {
    let scratch = tempfile::tempdir()?;
    let copy = scratch.path().join(OPERATOR);
    output(Command::new("cp").args(["--recursive", "--dereference"]).arg(chart_folder()).arg(&copy))?;
    let values = copy.join("values.yaml");
    fs::write(&values, with_repository(&fs::read_to_string(&values)?, registry)?)?;

    let mut helm = Command::new(Tools::find()?.path("helm"));
    helm.args(["package", "--version", VERSION, "--app-version", VERSION]);
    output(helm.arg("--destination").arg(&layout.assets).arg(copy)).map(drop)
}

/// Edits the text, since `helm show values` should keep the comments.
fn with_repository(values: &str, Registry(registry): &Registry) -> Result<String> {
    let edited = values.replacen("\n  repository: \"\"\n", &format!("\n  repository: \"{registry}\"\n"), 1);
    let is_set = parse_yaml(&edited)?.first().is_some_and(|it| it["operator"]["repository"] == *registry);
    ensure!(is_set, "operator.repository must be the first empty repository in the chart's values.yaml");
    Ok(edited)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_packaged_values_differ_only_in_the_operators_repository() {
        let values = fs::read_to_string(chart_folder().join("values.yaml")).unwrap();
        let edited = with_repository(&values, &"r.example/gpu".parse().unwrap()).unwrap();
        let mut expected = parse_yaml(&values).unwrap();
        expected[0]["operator"]["repository"] = "r.example/gpu".into();
        assert_eq!(parse_yaml(&edited).unwrap(), expected);
    }
}
