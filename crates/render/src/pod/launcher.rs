//! The copy of `nvidia-validator` that runs in other images.

use super::Mount;

pub(crate) const VALIDATOR: &str = "nvidia-validator";
pub(crate) const VOLUME: &str = "nvidia-launcher";
pub(crate) const DIRECTORY: &str = "/nvidia-launcher";
/// It brings its own loader and libraries, since the image that it runs in may have none.
const COMMAND: [&str; 4] =
    ["/nvidia-launcher/ld.so", "--library-path", DIRECTORY, "/nvidia-launcher/nvidia-validator"];

pub(crate) fn command<'a>(arguments: &[&'a str]) -> Vec<&'a str> {
    [&COMMAND[..], arguments].concat()
}

pub(crate) fn mount() -> Mount {
    Mount::empty_dir(VOLUME, DIRECTORY)
}
