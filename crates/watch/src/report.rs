use gpu_driver_decide::{Input, Update};

/// What one watch reports.
pub(crate) struct Report {
    pub(crate) input: Input,
    pub(crate) is_list: bool,
}

impl Report {
    pub(crate) fn new<T>(update: Update<T>, input: impl FnOnce(Update<T>) -> Input) -> Self {
        Self { is_list: matches!(update, Update::Listed(_)), input: input(update) }
    }
}
