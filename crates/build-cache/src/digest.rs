//! SHA-256 of what passes through a writer.

use std::io::{self, BufReader, Read, Write};

use sha2::{Digest, Sha256};

pub(crate) const CHUNK: usize = 256 << 10;

pub(crate) struct Hashing<W> {
    pub(crate) inner: W,
    hasher: Sha256,
}

impl<W> Hashing<W> {
    pub(crate) fn new(inner: W) -> Self {
        Self { inner, hasher: Sha256::new() }
    }

    pub(crate) fn digest(&self) -> String {
        self.hasher.clone().finalize().iter().map(|byte| format!("{byte:02x}")).collect()
    }
}

impl<W: Write> Write for Hashing<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let written = self.inner.write(bytes)?;
        self.hasher.update(&bytes[..written]);
        Ok(written)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.inner.flush()
    }
}

pub(crate) fn of(content: impl Read) -> io::Result<String> {
    let mut sink = Hashing::new(io::sink());
    io::copy(&mut BufReader::with_capacity(CHUNK, content), &mut sink)?;
    Ok(sink.digest())
}
