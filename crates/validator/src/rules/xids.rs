//! What an XID, or the driver's own advice, calls for.

use gpu_driver_api::Remedy;

/// `None` for an application's own error, and for one whose meaning the driver's recovery action gives.
pub(crate) fn remedy(xid: u64) -> Option<Remedy> {
    match xid {
        46 | 48 | 62 | 64 | 74 | 95 | 109 | 110 | 119 | 120 | 136 | 140 | 143 | 155 | 156 | 158 => {
            Some(Remedy::Reset)
        }
        79 | 151 => Some(Remedy::Reboot),
        54 | 78 | 142 => Some(Remedy::Inspect),
        _ => None,
    }
}

/// For a value of NVML's field 230. With 3 the driver asks to be asked again.
pub(crate) fn recovery(action: u64) -> Option<(Remedy, &'static str)> {
    match action {
        1 | 4 | 6 => Some((Remedy::Reset, "the driver asks for a reset")),
        2 | 7 => Some((Remedy::Reboot, "the driver asks for a reboot")),
        5 => Some((Remedy::Inspect, "the driver asks for its IMEX domain to be recovered")),
        _ => None,
    }
}
