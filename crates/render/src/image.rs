//! Image references.

use gpu_driver_api::FieldError;

use crate::fields::text;

/// The `repository`, `image` and `version` of one object of a spec.
pub(crate) struct Parts<'a> {
    path: &'a str,
    repository: &'a str,
    image: &'a str,
    version: &'a str,
}

/// The [`Parts`] of a section. The sections are of different types that have the same fields.
macro_rules! parts {
    ($path:expr, $section:expr) => {
        $crate::image::Parts::new($path, [&$section.repository, &$section.image, &$section.version])
    };
}

pub(crate) use parts;

impl<'a> Parts<'a> {
    pub(crate) fn new(path: &'a str, parts: [&'a Option<String>; 3]) -> Self {
        let [repository, image, version] = parts.map(text);
        Self { path, repository, image, version }
    }

    /// The reference that the parts make, or `None` if there are none.
    pub(crate) fn join(&self) -> Result<Option<String>, FieldError> {
        let error =
            |field: &str, problem: String| Err(FieldError::new(format!("{}.{field}", self.path), problem));
        let Self { repository, image, version, .. } = *self;
        let name = match (repository, image, version) {
            ("", "", "") => return Ok(None),
            (_, "", _) => return error("image", "is missing; name the image, such as `driver`".into()),
            ("", whole, "") if is_reference(whole) => return Ok(Some(whole.into())),
            ("", _, "") => {
                return error(
                    "image",
                    format!("{image:?} is not an image reference; write it as registry/name:tag"),
                );
            }
            (_, _, "") => return error("version", "is missing; set a tag or a sha256: digest".into()),
            ("", path, _) if path.contains('/') => path.into(),
            ("", ..) => {
                return error(
                    "repository",
                    "is missing; name the registry and path, such as nvcr.io/nvidia".into(),
                );
            }
            _ => format!("{}/{image}", repository.trim_end_matches('/')),
        };
        let fix = "use lower-case letters, digits, `.`, `_`, `-` and `/`, without a scheme or tag";
        if !repository.is_empty() && !is_name(&format!("{}/a", repository.trim_end_matches('/'))) {
            error("repository", format!("{repository:?} is not an image repository; {fix}"))
        } else if !is_name(&name) {
            error("image", format!("{image:?} is not an image name; {fix}"))
        } else if is_digest(version) {
            Ok(Some(format!("{name}@{version}")))
        } else if is_reference(&format!("{name}:{version}")) && !version.contains('/') {
            Ok(Some(format!("{name}:{version}")))
        } else {
            error(
                "version",
                format!(
                    "{version:?} is not a tag or digest; write one such as 580.65.06, or sha256: and 64 hex digits"
                ),
            )
        }
    }

    /// Whether they leave the version to a fallback.
    pub(crate) fn lack_version(&self) -> bool {
        let is_whole = matches!(self.join(), Ok(Some(_)));
        !is_whole && self.version.is_empty()
    }

    /// The same, with the parts that are not given taken from `fallback`, if there is one.
    pub(crate) fn or(&self, fallback: &str) -> Result<String, FieldError> {
        let joined = self.join();
        if joined.is_err()
            && let Some([repository, image, version]) = split(fallback)
        {
            let [repository, image, version] =
                [(self.repository, repository), (self.image, image), (self.version, version)]
                    .map(|(given, other)| if given.is_empty() { other } else { given });
            return Parts { path: self.path, repository, image, version }.or("");
        }
        let missing = || {
            FieldError::new(format!("{}.image", self.path), "is missing; set repository, image and version")
        };
        joined?.or((!fallback.is_empty()).then(|| fallback.into())).ok_or_else(missing)
    }
}

/// The repository, name and version of a reference that has all three.
fn split(reference: &str) -> Option<[&str; 3]> {
    let (repository, file) = reference.rsplit_once('/')?;
    let (name, version) = file.split_once('@').or_else(|| file.split_once(':'))?;
    Some([repository, name.split(':').next()?, version])
}

/// The image for a pool. A digest names one image already.
pub(crate) fn with_suffix(base: &str, suffix: &str) -> String {
    if is_pinned(base) { base.into() } else { format!("{base}-{suffix}") }
}

pub(crate) fn is_pinned(image: &str) -> bool {
    image.contains("sha256:")
}

pub(crate) fn is_reference(text: &str) -> bool {
    let (tagged, digest) =
        text.split_once('@').map_or((text, None), |(tagged, digest)| (tagged, Some(digest)));
    let (name, tag) =
        tagged.rsplit_once(':').filter(|(_, tag)| !tag.contains('/')).unwrap_or((tagged, "latest"));
    is_name(name) && is_tag(tag) && digest.is_none_or(is_digest)
}

pub(crate) fn is_tag(text: &str) -> bool {
    (1..=128).contains(&text.len())
        && !text.starts_with(['.', '-'])
        && text.chars().all(|c| c.is_ascii_alphanumeric() || "_.-".contains(c))
}

fn is_digest(text: &str) -> bool {
    text.strip_prefix("sha256:")
        .is_some_and(|hex| hex.len() == 64 && hex.chars().all(|c| matches!(c, '0'..='9' | 'a'..='f')))
}

fn is_name(text: &str) -> bool {
    let edge = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit();
    let is_component = |part: &str| {
        part.starts_with(edge) && part.ends_with(edge) && part.chars().all(|c| edge(c) || "._-".contains(c))
    };
    let is_registry = |part: &str| {
        let (host, port) = part.rsplit_once(':').unwrap_or((part, "0"));
        let ipv6 = host
            .strip_prefix('[')
            .and_then(|host| host.strip_suffix(']'))
            .is_some_and(|ip| ip.parse::<std::net::Ipv6Addr>().is_ok());
        port.parse::<u16>().is_ok() && (ipv6 || is_component(&host.to_ascii_lowercase()))
    };
    let path = text.split_once('/').filter(|(first, _)| is_registry(first)).map_or(text, |(_, path)| path);
    text.len() <= 255 && path.split('/').all(is_component)
}
