//! What a policy asks of a new driver besides its validator pods, checked and with its defaults filled in.

use gpu_driver_api::{FieldError, Validation, ValidationTest};
use gpu_driver_model::{Node, NodeCondition, Second, syntax};
use jiff::SignedDuration;

const LONGEST_NAME: usize = 30;
const DEFAULT_TIMEOUT: i64 = 600;

#[derive(Clone, Debug, Default)]
pub(crate) struct Checks {
    pub(crate) skips_gpu_count: bool,
    pub(crate) tests: Vec<Test>,
    /// Each type, with the status that means a fault.
    unhealthy_conditions: Vec<(String, bool)>,
}

#[derive(Clone, Debug)]
pub(crate) struct Test {
    pub(crate) name: String,
    /// Changes with any of its fields, so that a corrected test runs again.
    pub(crate) id: String,
    pub(crate) timeout: Option<SignedDuration>,
    pub(crate) given: ValidationTest,
}

impl Checks {
    /// An error's field is relative to `validation`.
    pub(crate) fn read(given: &Validation) -> Result<Self, FieldError> {
        let mut tests = Vec::new();
        for (index, test) in given.tests.iter().flatten().enumerate() {
            let test = Test::read(test, &tests).map_err(|error| error.under(&format!("tests[{index}]")))?;
            tests.push(test);
        }
        let conditions = given.unhealthy_conditions.iter().flatten();
        let unhealthy_conditions = conditions.map(|text| read_condition(text)).collect::<Result<_, _>>()?;
        Ok(Self { skips_gpu_count: given.gpu_count == Some(false), tests, unhealthy_conditions })
    }

    pub(crate) fn watches_conditions(&self) -> bool {
        !self.unhealthy_conditions.is_empty()
    }

    /// One of `unhealthyConditions` that has shown a fault since `from` or later, or does not say since when.
    pub(crate) fn raised_since<'a>(&self, node: &'a Node, from: Option<Second>) -> Option<&'a NodeCondition> {
        node.conditions.iter().find(|it| {
            self.unhealthy_conditions.iter().any(|(name, fault)| **name == *it.name && *fault == it.holds)
                && (it.since.is_none() || it.since >= from)
        })
    }
}

/// Without a status, the name tells: EKS's `AcceleratedHardwareReady` is `False` on a faulty node.
fn read_condition(text: &str) -> Result<(String, bool), FieldError> {
    let (name, status) = text.split_once('=').map_or((text, None), |(name, status)| (name, Some(status)));
    let name = name.trim();
    let promises_health = ["Ready", "Healthy"]
        .iter()
        .any(|end| name.strip_suffix(end).is_some_and(|rest| !rest.ends_with("Not")));
    let fault = status.map_or(Some(!promises_health), |status| status.trim().to_lowercase().parse().ok());
    fault.filter(|_| name != "Ready" && syntax::is_label_key(name)).map(|fault| (name.into(), fault)).ok_or_else(|| {
        let problem = format!(
            "{text:?} is not a condition of a faulty node; write one such as GpuXidError, or GpuWorks=False"
        );
        FieldError::new("unhealthyConditions", problem)
    })
}

pub(crate) fn describe(condition: &NodeCondition) -> String {
    format!("its condition {} has turned {}", condition.name, if condition.holds { "True" } else { "False" })
}

impl Test {
    fn read(given: &ValidationTest, earlier: &[Self]) -> Result<Self, FieldError> {
        let name = given.name.clone().unwrap_or_default();
        if !syntax::is_object_name(&name) || name.contains('.') || name.len() > LONGEST_NAME {
            let problem = format!(
                "{name:?} is not a name; write at most {LONGEST_NAME} lower-case letters, digits and dashes, such as dcgm-diag"
            );
            return Err(FieldError::new("name", problem));
        }
        if earlier.iter().any(|test| test.name == name) {
            return Err(FieldError::new("name", format!("{name:?} is used twice; give each test its own")));
        }
        let image = given.image.as_deref().unwrap_or_default();
        if image.is_empty() || !image.chars().all(|c| c.is_ascii_graphic()) {
            let problem =
                format!("{image:?} is not an image; write one such as registry.example/burn-in:1.0");
            return Err(FieldError::new("image", problem));
        }
        let is_variable =
            |name: &str| !name.is_empty() && name.chars().all(|c| c.is_ascii_graphic() && c != '=');
        if let Some(variable) = given.env.iter().flatten().find(|it| !is_variable(&it.name)) {
            let problem =
                format!("{:?} is not the name of a variable; write one such as NCCL_DEBUG", variable.name);
            return Err(FieldError::new("env", problem));
        }
        let resources = given.resources.iter().flat_map(|it| it.limits.iter().chain(&it.requests)).flatten();
        for (resource, amount) in resources {
            if !syntax::is_label_key(resource) || !is_amount(&amount.0) {
                let problem = format!(
                    "{resource:?}: {:?} is not a resource and its amount; write one such as memory: 8Gi",
                    amount.0
                );
                return Err(FieldError::new("resources", problem));
            }
        }
        let (requests, limits) = given.resources.as_ref().map(|it| (&it.requests, &it.limits)).unzip();
        let limit_of = |name| limits?.as_ref()?.get(name);
        let mut requests = requests.into_iter().flatten().flatten();
        if let Some((name, _)) =
            requests.find(|(name, it)| name.contains('/') && limit_of(*name) != Some(*it))
        {
            let problem =
                format!("the request for {name} needs a limit of the same amount; write it under limits");
            return Err(FieldError::new("resources", problem));
        }
        let seconds = given.timeout_seconds.unwrap_or(DEFAULT_TIMEOUT);
        if seconds < 0 {
            return Err(FieldError::new("timeoutSeconds", "must not be negative"));
        }
        let id = format!("{name}-{}", short_hash(&serde_json::to_string(given).unwrap_or_default()));
        let timeout = (seconds > 0).then(|| SignedDuration::from_secs(seconds));
        Ok(Self { name, id, timeout, given: given.clone() })
    }
}

/// Whether Kubernetes reads `text` as a quantity that is not negative.
fn is_amount(text: &str) -> bool {
    const SUFFIXES: [&str; 15] =
        ["Ki", "Mi", "Gi", "Ti", "Pi", "Ei", "n", "u", "m", "k", "M", "G", "T", "P", "E"];
    let number = SUFFIXES.iter().find_map(|suffix| text.strip_suffix(suffix)).unwrap_or(text);
    number.parse::<f64>().is_ok_and(|number| number.is_finite() && number.is_sign_positive())
}

/// FNV-1a, which unlike the standard library's hash is the same in every release.
pub(crate) fn short_hash(text: &str) -> String {
    let step = |hash: u64, byte: u8| (hash ^ u64::from(byte)).wrapping_mul(0x0100_0000_01b3);
    format!("{:016x}", text.bytes().fold(0xcbf2_9ce4_8422_2325, step))
}
