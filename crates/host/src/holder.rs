use std::fmt;

/// A process that keeps a device, and with it a kernel module, in use.
#[derive(Clone, Debug, Eq, PartialEq)]
#[non_exhaustive]
pub struct Holder {
    /// The process ID on the node.
    pub pid: u32,
    /// The name that the process gives itself.
    pub command: String,
    /// One of the device files that it holds.
    pub device: String,
    /// The UID of the pod that it runs in, if it runs in one.
    pub pod_uid: Option<String>,
}

impl Holder {
    /// A process outside any pod.
    pub fn new(pid: u32, command: impl Into<String>, device: impl Into<String>) -> Self {
        Self { pid, command: command.into(), device: device.into(), pod_uid: None }
    }

    /// The same process, inside the pod with this UID.
    #[must_use]
    pub fn in_pod(self, uid: impl Into<String>) -> Self {
        Self { pod_uid: Some(uid.into()), ..self }
    }
}

impl fmt::Display for Holder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        // A process chooses its own name and paths, control characters included.
        let (command, device) = (self.command.escape_debug(), self.device.escape_debug());
        write!(f, "process {} ({command}) holds {device}", self.pid)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_process_name_cannot_write_to_the_terminal() {
        let holder = Holder::new(7, "a\n\x1b[2J", "/dev/nvidia0");
        assert_eq!(holder.to_string(), r"process 7 (a\n\u{1b}[2J) holds /dev/nvidia0");
    }
}
