//! Reading containerd's configuration, to find how the handlers get into it.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use toml::Table;

use super::daemon;
use crate::Error;
use crate::files::{self, HOST};
use crate::rules::containerd::{self as rules, Merging, Source};
use crate::rules::toolkit_options::Places;

/// k0s stops looking after a config that has lost this comment, and the toolkit drops comments.
const K0S_MANAGED: &str = "# k0s_managed=true";

pub(super) enum Route {
    DropIn {
        path: PathBuf,
        source: Source,
        importer: Importer,
    },
    /// The main config cannot import one, so this is edited.
    InPlace(Table),
    /// An older k3s or RKE2 writes this file anew as containerd restarts, with the handlers whose programs it finds.
    Detected(PathBuf),
}

/// Who sees to it that the drop-in is loaded.
#[derive(Clone, Copy, Eq, PartialEq)]
pub(super) enum Importer {
    /// The toolkit, by an import in the main config.
    Toolkit,
    Rancher,
    /// It also restarts containerd when a drop-in changes.
    K0s,
}

pub(super) async fn route(places: &Places) -> Result<Route, Error> {
    let path = places.sources.iter().find(|it| it.exists()).unwrap_or(&places.main);
    let text = files::read_if_there(path)?.unwrap_or_default();
    let root = parse(path, &text)?;
    let Some((mut drop_in, on_host)) = places.drop_in.clone().zip(places.drop_in_on_host.as_deref()) else {
        return Err(Error::Unset("RUNTIME_DROP_IN_CONFIG"));
    };
    let is_rancher = ["k3s", "rke2"].contains(&places.distribution.as_str());
    let is_imported =
        rules::imports(&root).any(|it| glob::Pattern::new(it).is_ok_and(|it| it.matches_path(on_host)));
    let has_plain_template =
        || !is_same(path, &places.main) && places.main.exists() && load(&places.main).is_ok();

    let importer = if text.lines().any(|line| line == K0S_MANAGED) {
        Importer::K0s
    } else if is_rancher && is_imported {
        Importer::Rancher
    } else if is_rancher && !has_plain_template() {
        let Some(directory) = rules::ranchers_directory(&root) else {
            return Ok(Route::Detected(path.clone()));
        };
        drop_in = places.main.with_file_name(directory).join(files::name(&drop_in));
        Importer::Rancher
    } else if rules::is_legacy(&root) {
        return Ok(Route::InPlace(rules::legacy_source(load(&places.main)?)));
    } else {
        Importer::Toolkit
    };
    let merging = match importer {
        // Before it had containerd 2, k0s merged drop-ins itself.
        Importer::K0s => Merging::Keys,
        _ => Merging::of(&daemon::version_line(&places.socket).await.unwrap_or_default()),
    };
    let source = Source::new(&with_imports(path, root, &drop_in)?, merging);
    Ok(Route::DropIn { path: drop_in, source, importer })
}

/// In the order in which containerd loads them.
fn with_imports(path: &Path, root: Table, left_out: &Path) -> Result<Vec<Table>, Error> {
    let (mut all, mut next) = (vec![(path.to_owned(), root)], 0);
    while let Some((path, file)) = all.get(next) {
        let patterns = rules::imports(file).map(|pattern| match pattern.strip_prefix('/') {
            Some(absolute) => Path::new(HOST).join(absolute),
            None => path.with_file_name(pattern),
        });
        let found: Vec<_> =
            patterns.filter_map(|it| glob::glob(&it.to_string_lossy()).ok()).flatten().flatten().collect();
        for path in found {
            if !is_same(&path, left_out)
                && !all.iter().any(|(known, _)| *known == path || is_same(known, &path))
            {
                let file = load(&path)?;
                all.push((path, file));
            }
        }
        next += 1;
    }
    Ok(all.into_iter().map(|(_, file)| file).collect())
}

pub(super) fn load(path: &Path) -> Result<Table, Error> {
    parse(path, &files::read_if_there(path)?.unwrap_or_default())
}

pub(super) fn parse(path: &Path, text: &str) -> Result<Table, Error> {
    // The whole error would quote the file, which may hold a registry's password.
    text.parse().map_err(|error: toml::de::Error| {
        Error::Runtime(format!("{} is not TOML: {}", path.display(), error.message()))
    })
}

/// One file may be reached through two mounts.
fn is_same(one: &Path, other: &Path) -> bool {
    let identity = |path| fs::metadata(path).ok().map(|it| (it.dev(), it.ino()));
    identity(one).is_some_and(|it| Some(it) == identity(other))
}
