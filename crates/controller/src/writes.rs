//! Sending one write, and finding out what became of it if the answer does not say.

use std::time::Duration;

use gpu_driver_decide::{Input, Write, WriteError};
use gpu_driver_model::Node;
use gpu_driver_node::{RequestError, get_node};
use kube::Client;
use tokio::time::sleep;

use crate::requests::perform;

const READ_BACK_RETRY: Duration = Duration::from_secs(1);
/// How often a cordon whose outcome is unknown is sent, before its slot goes to another node.
const ADMISSION_TRIES: u32 = 4;

pub(crate) struct Sent {
    pub(crate) write: Write,
    pub(crate) error: Option<WriteError>,
    /// The node or DaemonSet as it now is.
    pub(crate) read_back: Option<Input>,
}

pub(crate) fn write_error(error: &RequestError) -> WriteError {
    let mut write_error = WriteError::new(error.code(), error.to_string());
    write_error.retry_after = error.retry_after();
    write_error
}

pub(crate) async fn send(client: &Client, namespace: &str, write: Write) -> Sent {
    let mut tries = 0;
    loop {
        let error = match perform(client, namespace, &write).await {
            Ok(read_back) => return Sent { write, error: None, read_back },
            Err(error) => write_error(&error),
        };
        let Write::PatchNode { name, resource_version, takes_slot, .. } = &write else {
            return Sent { write, error: Some(error), read_back: None };
        };
        // A patch may have been made though its answer was lost, and budgets rest on knowing.
        let in_doubt = error.code.is_none_or(|code| code >= 500) && !error.is_from_admission();
        let node = if in_doubt || error.code == Some(409) { read_back(client, name).await } else { None };
        // A cordon that timed out may still be made. It is sent again: its precondition lets only one copy succeed.
        let is_unchanged = node.as_ref().is_some_and(|node| node.resource_version == *resource_version);
        tries += 1;
        if !(in_doubt && *takes_slot && is_unchanged) || tries == ADMISSION_TRIES {
            return Sent { write, error: Some(error), read_back: node.map(Input::NodeReadBack) };
        }
        sleep(error.retry_after.unwrap_or(READ_BACK_RETRY)).await;
    }
}

async fn read_back(client: &Client, name: &str) -> Option<Node> {
    loop {
        match get_node(client, name).await {
            Ok(node) => return Some(node),
            // Without the right to read it, waiting would hide the cause. The watch will show the node.
            Err(error) if matches!(error.code(), Some(403 | 404)) => return None,
            Err(error) => sleep(error.retry_after().unwrap_or(READ_BACK_RETRY)).await,
        }
    }
}
