use std::num::NonZeroU32;

use k8s_openapi::jiff::Timestamp;

/// A time as Kubernetes stores it, in whole seconds. It takes four bytes, since every pod in the cluster has some.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Second(NonZeroU32);

impl Second {
    /// The second in which `time` falls. `None` outside the years 1970 to 2106.
    pub fn of(time: Timestamp) -> Option<Self> {
        u32::try_from(time.as_second()).ok().and_then(NonZeroU32::new).map(Self)
    }

    /// Its beginning.
    pub fn timestamp(self) -> Timestamp {
        Timestamp::from_second(self.0.get().into()).unwrap_or_default()
    }

    pub(crate) fn parse(text: Option<&str>) -> Option<Self> {
        Self::of(text?.parse().ok()?)
    }
}
