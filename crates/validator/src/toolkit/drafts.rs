//! The copies of the runtime's files that the toolkit works on, and what of them reaches the host.

use std::fs::{self, File};
use std::io::Write;
use std::path::Path;

use tracing::info;

use super::containerd::{self, Importer, Route};
use crate::rules::toolkit_options::{Family, Places};
use crate::{Error, files};

/// Every container has its own /dev, writable even where the image is not.
const DIRECTORY: &str = "/dev/.nvidia-toolkit";
const MAIN: &str = "/dev/.nvidia-toolkit/config";
/// The main config as it was copied.
const BASE: &str = "/dev/.nvidia-toolkit/base";
const SOURCE: &str = "/dev/.nvidia-toolkit/source";
const DROP_IN: &str = "/dev/.nvidia-toolkit/conf.d/drop-in";

pub(super) struct Drafts<'a> {
    pub(super) places: &'a Places,
    /// `None` for CRI-O and Docker, whose drafts are published as they are.
    pub(super) route: Option<Route>,
}

impl<'a> Drafts<'a> {
    pub(super) async fn new(places: &'a Places) -> Result<Self, Error> {
        let is_containerd = places.family == Family::Containerd;
        let route = if is_containerd { Some(containerd::route(places).await?) } else { None };
        let drafts = Self { places, route };
        fs::remove_dir_all(DIRECTORY).ok();
        make_parent(Path::new(DROP_IN))?;
        drafts.copy_main()?;
        match (&drafts.route, &places.drop_in) {
            (Some(Route::InPlace(source)), _) => draft(MAIN, Some(&source.to_string()))?,
            (Some(Route::DropIn { source, .. }), _) => {
                let source = source.to_table().to_string();
                draft(SOURCE, Some(&source))?;
                if drafts.main().is_none() {
                    draft(MAIN, Some(&source))?;
                }
            }
            (None, Some(live)) => draft(DROP_IN, files::read_if_there(live)?.as_deref())?,
            _ => {}
        }
        Ok(drafts)
    }

    /// The main config, unless it is someone else's to write.
    pub(super) fn main(&self) -> Option<&Path> {
        let is_ours = matches!(
            self.route,
            None | Some(Route::InPlace(_) | Route::DropIn { importer: Importer::Toolkit, .. })
        );
        is_ours.then_some(&self.places.main)
    }

    fn drop_in(&self) -> Option<&Path> {
        match &self.route {
            Some(Route::DropIn { path, .. }) => Some(path),
            Some(Route::Detected(_)) => None,
            _ => self.places.drop_in.as_deref(),
        }
    }

    /// The host's files that may be written.
    pub(super) fn files(&self) -> impl Iterator<Item = &Path> {
        [self.main(), self.drop_in()].into_iter().flatten()
    }

    /// Someone may have edited it since the toolkit started.
    pub(super) fn copy_main(&self) -> Result<(), Error> {
        let Some(text) = self.main().map(files::read_if_there).transpose()? else { return Ok(()) };
        [BASE, MAIN].into_iter().try_for_each(|path| draft(path, text.as_deref()))
    }

    /// What points the toolkit at the drafts.
    pub(super) fn variables(&self) -> Vec<(&'static str, String)> {
        let (drop_in, source) = match self.route {
            Some(Route::InPlace(_)) => ("", Some(MAIN)),
            Some(_) => (DROP_IN, Some(SOURCE)),
            None => (self.drop_in().map_or("", |_| DROP_IN), None),
        };
        let all =
            [("RUNTIME_CONFIG", MAIN), ("RUNTIME_DROP_IN_CONFIG", drop_in), ("RUNTIME_RESTART_MODE", "none")];
        let mut all = all.map(|(name, value)| (name, value.to_owned())).to_vec();
        for name in ["RUNTIME_CONFIG_SOURCE", "RUNTIME_CONFIG_SOURCES"] {
            all.extend(source.map(|path| (name, format!("file={path}"))));
        }
        all
    }

    /// Publishes what the toolkit has set up, and says whether that changed anything.
    pub(super) fn publish(&self) -> Result<bool, Error> {
        // Before v1.18 the toolkit knows no drop-in, and edits the main config.
        let written = files::read_if_there(Path::new(DROP_IN))?
            .or_else(|| files::text(MAIN).filter(|_| self.main().is_none()));
        let drop_in = match (&self.route, written) {
            (Some(Route::DropIn { source, .. }), Some(text)) => {
                let draft = containerd::parse(Path::new(DROP_IN), &text)?;
                Some(source.drop_in(draft).map_err(Error::Runtime)?.to_string())
            }
            (Some(_), _) => None,
            (None, written) => written,
        };
        self.put(drop_in.as_deref())
    }

    /// Publishes what the toolkit has undone. It leaves CRI-O's handlers, which stay if `keeps_drop_in`.
    pub(super) fn publish_undone(&self, keeps_drop_in: bool) -> Result<bool, Error> {
        // It deletes a config that has no settings left, and containerd does not start without one that it was named.
        if let Some(base) = files::text(BASE).filter(|_| self.route.is_some() && !Path::new(MAIN).exists()) {
            let mut emptied = containerd::parse(&self.places.main, &base)?;
            emptied.retain(|key, _| key == "version");
            draft(MAIN, Some(&emptied.to_string()))?;
        }
        self.put(files::text(DROP_IN).filter(|_| keeps_drop_in).as_deref())
    }

    fn put(&self, drop_in: Option<&str>) -> Result<bool, Error> {
        let (base, edited) = (files::read_if_there(Path::new(BASE))?, files::read_if_there(Path::new(MAIN))?);
        let main = self.main().filter(|_| !says_the_same(base.as_deref(), edited.as_deref()));
        if let Some(path) = main
            && files::read_if_there(path)? != base
        {
            return Err(Error::Runtime(format!("{} was changed while the toolkit ran", path.display())));
        }
        let drop_in = self.drop_in().map(|path| update(path, drop_in, replace)).transpose()?;
        let main = main.map(|path| update(path, edited.as_deref(), overwrite)).transpose()?;
        Ok([drop_in, main].contains(&Some(true)))
    }
}

fn says_the_same(one: Option<&str>, other: Option<&str>) -> bool {
    let meaning = |text: &str| {
        let parsed = toml::from_str(text).or_else(|_| serde_json::from_str(text));
        parsed.unwrap_or_else(|_| serde_json::Value::from(text))
    };
    one.map(meaning) == other.map(meaning)
}

fn draft(path: &str, text: Option<&str>) -> Result<(), Error> {
    let path = Path::new(path);
    text.map_or_else(|| files::remove(path), |text| overwrite(path, text))
}

/// Leaves a file that says the same as it is, with its comments and its time.
fn update(
    path: &Path,
    wanted: Option<&str>,
    write: fn(&Path, &str) -> Result<(), Error>,
) -> Result<bool, Error> {
    if says_the_same(files::read_if_there(path)?.as_deref(), wanted) {
        return Ok(false);
    }
    info!("{} {}", if wanted.is_some() { "writing" } else { "removing" }, path.display());
    wanted.map_or_else(|| files::remove(path), |text| write(path, text)).map(|()| true)
}

/// It may repeat a registry's password from the main config.
fn replace(path: &Path, text: &str) -> Result<(), Error> {
    make_parent(path)?;
    files::Draft::new(path, text.as_bytes(), 0o600)?.publish()?;
    File::open(path).and_then(|file| file.sync_all()).map_err(|cause| Error::file("write", path, cause))
}

/// In place, since the host's file may be a link or a mount, and has its own owner, mode and label.
fn overwrite(path: &Path, text: &str) -> Result<(), Error> {
    let write = || {
        let mut file = File::options().write(true).create(true).truncate(false).open(path)?;
        file.write_all(text.as_bytes())?;
        file.set_len(text.len() as u64)?;
        file.sync_all()
    };
    write().map_err(|cause| Error::file("write", path, cause))
}

fn make_parent(path: &Path) -> Result<(), Error> {
    let Some(parent) = path.parent() else { return Ok(()) };
    fs::create_dir_all(parent).map_err(|cause| Error::file("create", parent, cause))
}
