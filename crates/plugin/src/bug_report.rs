//! `bundle`: one archive for a bug report.
//!
//! Of objects, only listed fields go in. Everything is gathered first, because a value that is withheld from one
//! object may be echoed in any log or message. Then all of it goes through one mask on its way into the archive.

mod archive;
mod fields;
mod logs;
mod mask;
mod objects;
mod references;

use std::path::{Path, PathBuf};

use jiff::Timestamp;
use kube::Client;
use serde::Serialize;
use serde_json::Value;

use self::archive::Archive;
use self::mask::Mask;
use crate::output::{self, Page, Tone, count};
use crate::{Error, Format, Report, StatusWatch, doctor, fetch, harmless, operator};

/// The answer of `bundle`.
#[derive(Clone, Debug, Serialize)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct BugReport {
    /// Where the archive is.
    pub path: String,
    /// The files in it.
    pub files: Vec<String>,
    /// What could not be read or did not fit, and why. The archive has this list too.
    pub left_out: Vec<String>,
}

/// What has been read. It is masked on its way into the archive.
struct Gathered {
    namespace: String,
    mask: Mask,
    /// By file name, and there the most telling first.
    objects: Vec<(&'static str, Vec<Value>)>,
    texts: Vec<(String, String)>,
    left_out: Vec<String>,
}

/// Writes a `.tar.gz` archive to `path`, which must not exist, or else under a new name in the working
/// directory. The file appears whole or not at all.
pub async fn bundle(
    client: &Client,
    namespace: Option<&str>,
    path: Option<&Path>,
) -> Result<BugReport, Error> {
    let now = Timestamp::now();
    let name = format!("gpu-driver-bundle-{}", now.strftime("%Y%m%d-%H%M%S"));
    let path = path.map_or_else(|| PathBuf::from(format!("{name}.tar.gz")), Into::into);
    archive::check_destination(&path)?;
    let kubernetes = fetch::server_version(client).await?;
    let mut gathered = Gathered {
        namespace: operator::namespace(client, namespace).await?,
        mask: Mask::new()?,
        objects: Vec::new(),
        texts: Vec::new(),
        left_out: Vec::new(),
    };
    let namespace = gathered.namespace.clone();
    let status = StatusWatch::start_in(client, Some(&namespace), None).await;
    gathered.add_report("status", status.map(|(_, overview)| overview));
    gathered.add_report("doctor", doctor(client, Some(&namespace)).await);
    let pods = gathered.add_objects(client).await;
    let unread_secrets = gathered.learn_referenced_values(client).await;
    gathered.add_logs(client, &pods, &unread_secrets).await;

    let plugin = env!("CARGO_PKG_VERSION");
    let about =
        format!("Taken: {now:.0}\nPlugin: {plugin}\nKubernetes: {kubernetes}\nNamespace: {namespace}\n");
    let mut archive = Archive::new(&name, now);
    let left_out = gathered.pack(&about, &mut archive);
    archive.save(&path)?;
    Ok(BugReport { path: path.display().to_string(), files: archive.file_names(), left_out })
}

impl Gathered {
    fn add_report(&mut self, command: &str, report: Result<impl Report, Error>) {
        match report.and_then(|report| report.print(Format::Text)) {
            Ok(text) => self.texts.push((format!("{command}.txt"), text)),
            Err(error) => self.left_out.push(format!("{command}: {error}")),
        }
    }

    /// Returns all that is left out.
    fn pack(mut self, about: &str, archive: &mut Archive) -> Vec<String> {
        for (name, mut objects) in self.objects {
            for object in &mut objects {
                fields::keep_listed(object);
                self.mask.cover_object(object);
            }
            self.left_out.extend(archive.add_objects(name, &objects));
        }
        for (name, text) in self.texts {
            // Masked before it is cut, or half a credential could go unrecognised.
            self.left_out.extend(archive.add_text(&name, &self.mask.cover(&text)));
        }
        let left_out: Vec<_> = self.left_out.iter().map(|note| self.mask.cover(note)).collect();
        let list: String = left_out.iter().map(|note| format!("- {}\n", harmless(note))).collect();
        archive.add_summary(&format!(
            "{about}\nLeft out:{}\n{list}",
            if list.is_empty() { " nothing" } else { "" }
        ));
        left_out
    }
}

impl BugReport {
    fn write(&self, page: &mut Page) {
        page.line(Tone::Good, format!("Wrote {}, with {}.", self.path, count(self.files.len(), "file")));
        self.left_out.iter().for_each(|note| page.line(Tone::Busy, format!("  Left out: {note}")));
        page.line(Tone::Plain, "Objects have only listed fields, but logs and messages are free text.");
        page.line(Tone::Plain, "Look through it before you share it.");
    }
}

impl Report for BugReport {
    fn print(&self, format: Format) -> Result<String, Error> {
        output::print(self, format, |page| self.write(page))
    }
}
