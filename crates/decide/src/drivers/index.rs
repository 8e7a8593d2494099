//! Positions in the [`Catalog`](super::Catalog), typed so that one cannot be used for the other.

use typed_index_collections::TiVec;

macro_rules! index {
    ($name:ident) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
        pub(crate) struct $name(usize);

        impl From<usize> for $name {
            fn from(position: usize) -> Self {
                Self(position)
            }
        }

        impl From<$name> for usize {
            fn from(index: $name) -> Self {
                index.0
            }
        }
    };
}

index!(DriverIndex);
index!(DaemonSetIndex);

pub(crate) type PerDriver<T> = TiVec<DriverIndex, T>;
pub(crate) type PerDaemonSet<T> = TiVec<DaemonSetIndex, T>;
