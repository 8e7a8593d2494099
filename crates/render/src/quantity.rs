//! Quantities, read so that they can be compared, and written as the API server would write them back.

use k8s_openapi::apimachinery::pkg::api::resource::Quantity;

const DECIMAL: [&str; 7] = ["m", "k", "M", "G", "T", "P", "E"];
const BINARY: [&str; 6] = ["Ki", "Mi", "Gi", "Ti", "Pi", "Ei"];

/// The amount in thousandths, rounded up as Kubernetes rounds it. `None` if it is negative or no quantity.
pub(crate) fn thousandths(Quantity(text): &Quantity) -> Option<u128> {
    let text = text.strip_prefix('+').unwrap_or(text);
    let (number, suffix) =
        text.split_at(text.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(text.len()));
    let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
    let digits: u128 = format!("{whole}{fraction}").parse().ok()?;
    let step = |suffixes: &[&str]| (1..).zip(suffixes).find(|(_, it)| **it == suffix).map(|(step, _)| step);
    let (factor, exponent): (u128, i64) = match (suffix, step(&DECIMAL[1..]), step(&BINARY)) {
        ("n", ..) => (1, -9),
        ("u", ..) => (1, -6),
        ("m", ..) => (1, -3),
        ("", ..) => (1, 0),
        (_, Some(step), _) => (1000_u128.pow(step), 0),
        (.., Some(step)) => (1024_u128.pow(step), 0),
        _ => (1, suffix.strip_prefix(['e', 'E'])?.parse::<i8>().ok()?.into()),
    };
    let exponent = exponent + 3 - i64::try_from(fraction.len()).ok()?;
    let (amount, scale) =
        (digits.checked_mul(factor)?, 10_u128.checked_pow(exponent.unsigned_abs().try_into().ok()?)?);
    if exponent < 0 { Some(amount.div_ceil(scale)) } else { amount.checked_mul(scale) }
}

/// The same amount in the one spelling that the API server leaves alone.
pub(crate) fn canonical(quantity: &Quantity) -> Option<Quantity> {
    let amount = thousandths(quantity)?;
    let (base, suffixes) = match amount {
        0 => return Some(Quantity("0".into())),
        _ if amount % 1000 != 0 => return Some(Quantity(format!("{amount}m"))),
        _ if quantity.0.ends_with('i') && amount % 1_024_000 == 0 => (1024, &BINARY[..]),
        _ => (1000, &DECIMAL[1..]),
    };
    let (mut count, mut suffix) = (amount / 1000, "");
    for larger in suffixes {
        if count % base != 0 {
            break;
        }
        (count, suffix) = (count / base, larger);
    }
    Some(Quantity(format!("{count}{suffix}")))
}
