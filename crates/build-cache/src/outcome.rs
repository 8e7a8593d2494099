//! How a command ends.

use std::io;

/// How a [`Command`](crate::Command) has ended.
#[derive(Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Outcome {
    /// It is done, or its answer is yes.
    Yes,
    /// Its answer is no.
    No,
    /// A build is over, with this termination message.
    BuildEnded(String),
    /// The modules do not compile, with the last lines.
    BuildFailed(String),
}

/// Why a [`Command`](crate::Command) could not be carried out.
#[derive(Debug, thiserror::Error)]
#[error("cannot {doing}: {cause}")]
pub struct Error {
    doing: String,
    cause: io::Error,
}

pub(crate) trait Doing<T> {
    fn doing(self, what: impl Into<String>) -> Result<T, Error>;
}

impl<T> Doing<T> for io::Result<T> {
    fn doing(self, what: impl Into<String>) -> Result<T, Error> {
        self.map_err(|cause| Error { doing: what.into(), cause })
    }
}
