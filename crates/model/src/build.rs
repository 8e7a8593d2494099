//! What the operator and the build cache on a node tell each other.

use std::fmt;
use std::net::SocketAddr;

use gpu_driver_api::keys;
use serde::{Deserialize, Serialize};

use crate::{Node, syntax};

/// The cache, on the node and in every container that mounts it.
pub const DIRECTORY: &str = "/var/lib/nvidia-driver-cache";
/// Where a container finds the ConfigMap of [`Offer`]s, and the key that lists them.
pub const OFFERS: (&str, &str) = ("/nvidia-build-offers", "offers");
/// The variable with the fingerprint of the user's settings that go into a build.
pub const SETTINGS: &str = "BUILD_CACHE_SETTINGS";
/// The variable with the UID of a driver pod.
pub const POD_UID: &str = "BUILD_CACHE_POD";
/// The init container of a pre-pull pod that builds the modules. Its termination message names the [`Entry`].
pub const BUILD_CONTAINER: &str = "build";
/// The exit status of that container when the modules do not compile. Its termination message then says why.
pub const BUILD_FAILED: u8 = 3;
/// The container of a builder that serves the cache.
pub const SERVER_CONTAINER: &str = "serve";
/// Its port.
pub const PORT: u16 = 9445;

/// One archive of built modules. It prints as its file name, which holds its checksum.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Entry {
    /// Stands for all that went into the build.
    pub key: String,
    /// Of the file.
    pub sha256: String,
}

impl Entry {
    /// The entry with this file name.
    pub fn parse(name: &str) -> Option<Self> {
        let (key, sha256) = name.strip_suffix(".tar")?.split_once('-')?;
        let is_digest = |text: &str| text.len() == 64 && text.bytes().all(|it| it.is_ascii_hexdigit());
        (is_digest(key) && is_digest(sha256)).then(|| Self { key: key.into(), sha256: sha256.into() })
    }
}

impl fmt::Display for Entry {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}-{}.tar", self.key, self.sha256)
    }
}

/// An entry that a builder serves. It prints as its URL.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Offer {
    /// The builder's.
    pub address: SocketAddr,
    /// What it has built.
    pub entry: Entry,
}

impl Offer {
    /// The offer with this URL.
    pub fn parse(url: &str) -> Option<Self> {
        let (address, name) = url.strip_prefix("http://")?.split_once('/')?;
        Some(Self { address: address.parse().ok()?, entry: Entry::parse(name)? })
    }
}

impl fmt::Display for Offer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "http://{}/{}", self.address, self.entry)
    }
}

/// How far a pre-pull pod has come with the modules.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Build {
    /// Its images are being pulled.
    Pending,
    /// It is compiling or fetching.
    Running,
    /// They do not compile, with the last lines.
    Failed(String),
    /// It has built nothing, for this reason, which says nothing against the driver.
    Skipped(String),
    /// They are in the node's cache.
    Built(Entry),
    /// That, and the pod serves them.
    Offered(Entry, SocketAddr),
}

/// Where a driver container has got its modules from.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "path", content = "why")]
#[non_exhaustive]
pub enum Source {
    /// The node's cache.
    Cached,
    /// A builder.
    Fetched,
    /// Its own compile, for this reason.
    Compiled(String),
    /// They were loaded already.
    Kept,
    /// The cache cannot serve its image, for this reason.
    Declined(String),
}

impl fmt::Display for Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Cached => f.write_str("from the node's cache"),
            Self::Fetched => f.write_str("fetched from another node"),
            Self::Compiled(why) => write!(f, "compiled at the start, because {}", syntax::one_line(why)),
            Self::Kept => f.write_str("kept as they were loaded"),
            Self::Declined(why) => write!(f, "left to the image, because {}", syntax::one_line(why)),
        }
    }
}

/// The JSON in the annotation [`keys::BUILD_CACHE`]: the latest start of a driver container on a node.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Start {
    /// The UID of its pod.
    pub pod: String,
    /// Where its modules came from.
    #[serde(flatten)]
    pub source: Source,
}

impl Start {
    /// The node's record, if it has one that can be read.
    pub fn of(node: &Node) -> Option<Self> {
        serde_json::from_str(node.annotations.get(keys::BUILD_CACHE)?).ok()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_offer_names_nothing_but_an_entry() {
        let name = format!("{}-{}.tar", "a".repeat(64), "0".repeat(64));
        for url in [format!("http://10.0.0.1:9445/{name}"), format!("http://[fd00::1]:9445/{name}")] {
            assert_eq!(Offer::parse(&url).unwrap().to_string(), url);
        }
        for url in [format!("http://host:1/{name}"), format!("http://10.0.0.1:1/../{name}"), "".into()] {
            assert_eq!(Offer::parse(&url), None, "{url}");
        }
    }

    #[test]
    fn the_stored_form_of_a_start_stays() {
        for (text, source) in [
            (r#"{"pod":"a","path":"Cached"}"#, Source::Cached),
            (r#"{"pod":"a","path":"Compiled","why":"b"}"#, Source::Compiled("b".into())),
        ] {
            let start = Start { pod: "a".into(), source };
            assert_eq!(serde_json::to_string(&start).unwrap(), text);
            assert_eq!(serde_json::from_str::<Start>(text).unwrap(), start);
        }
    }
}
