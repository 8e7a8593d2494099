//! Running until the container is stopped.

use std::pin::Pin;

use anyhow::Result;
use tokio::signal::unix::{SignalKind, signal};

/// As process 1 of a container, a program gets only the signals that it asks for.
#[tokio::main(flavor = "current_thread")]
pub(crate) async fn with_signals<T>(
    work: impl AsyncFnOnce(Pin<Box<dyn Future<Output = ()>>>) -> Result<T>,
) -> Result<T> {
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    work(Box::pin(async move {
        tokio::select! {
            _ = terminate.recv() => (),
            _ = interrupt.recv() => (),
        }
    }))
    .await
}
