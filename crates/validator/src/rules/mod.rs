//! Every decision, as functions of what was observed. Nothing here does I/O.

pub(crate) mod containerd;
pub(crate) mod gpus;
pub(crate) mod links;
pub(crate) mod operand;
pub(crate) mod roots;
pub(crate) mod runtime;
pub(crate) mod tie;
pub(crate) mod toolkit_options;
pub(crate) mod xids;
