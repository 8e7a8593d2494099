//! The parts of a migration's script that the plugin carries out itself.

/// One such part. Each can be run again, and refuses to run before its turn.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum MigrationTask {
    /// Records the cordons of NVIDIA's operator as ours, if the user has agreed.
    Cordons,
    /// Stops NVIDIA's operator, and waits for proof that ours is at work.
    TakeOver,
    /// Gives the objects of a manifest to a Helm release.
    Adopt,
    /// Deletes NVIDIA's operator and Helm's record of it.
    RemoveNvidias,
    /// Keeps both operators from replacing a driver.
    HoldDrivers,
    /// Stops our operator, and waits for proof that NVIDIA's is at work.
    HandBack,
    /// Marks the running drivers as current, and ends the hold.
    ReleaseDrivers,
    /// Deletes our operator and Helm's record of it.
    RemoveOurs,
}

impl MigrationTask {
    /// All of them.
    pub const ALL: [Self; 8] = [
        Self::Cordons,
        Self::TakeOver,
        Self::Adopt,
        Self::RemoveNvidias,
        Self::HoldDrivers,
        Self::HandBack,
        Self::ReleaseDrivers,
        Self::RemoveOurs,
    ];

    /// Its name on the command line.
    pub fn name(self) -> &'static str {
        match self {
            Self::Cordons => "cordons",
            Self::TakeOver => "take-over",
            Self::Adopt => "adopt",
            Self::RemoveNvidias => "remove-nvidias",
            Self::HoldDrivers => "hold-drivers",
            Self::HandBack => "hand-back",
            Self::ReleaseDrivers => "release-drivers",
            Self::RemoveOurs => "remove-ours",
        }
    }
}
