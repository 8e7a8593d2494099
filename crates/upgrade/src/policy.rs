//! An upgrade policy, checked and with its defaults filled in.

use gpu_driver_api::{FieldError, OnFailure, Order, UpgradePolicy, keys};
use gpu_driver_model::eviction::Rules;
use gpu_driver_model::{Claims, DriverUsers, Pod, Requirement, Selector, syntax};
use jiff::SignedDuration;
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;

use crate::checks::Checks;
use crate::marks::Marks;
use crate::profile::Profile;
use crate::window::Window;

/// Which outdated driver pods the operator replaces.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Mode {
    /// Every one, after evicting the pods that use the driver.
    Automatic,
    /// Every one, but each only when no pod on its node uses a GPU. Nothing is evicted.
    WhenIdle,
    /// None: a person deletes them. A node that must change to another driver still does, once it is idle.
    #[default]
    Manual,
}

/// How a fleet is upgraded.
///
/// The default lets no node start. Use it to finish the upgrades under way when the user's policy is invalid.
#[derive(Clone, Debug)]
pub struct Policy {
    // Throughout, a limit or timeout of `None` means that there is none.
    pub(crate) profile: Profile,
    pub(crate) mode: Mode,
    /// On a vGPU host, virtual machines hold the GPU under resource names of their own.
    pub(crate) hosts_vms: bool,
    pub(crate) max_parallel: Option<usize>,
    /// Whether a whole job or group counts as one against that.
    pub(crate) counts_batches: bool,
    pub(crate) max_unavailable: Amount,
    /// `waitForCompletion.podSelector`: pods that may finish before anything is evicted.
    pub(crate) jobs: Option<Selector>,
    pub(crate) jobs_timeout: Option<SignedDuration>,
    pub(crate) driver_users: DriverUsers,
    pub(crate) eviction: Rules,
    pub(crate) eviction_timeout: Option<SignedDuration>,
    pub(crate) drain: Option<Drain>,
    pub(crate) restart_timeout: Option<SignedDuration>,
    /// `validation.podSelector`, if the user set it.
    pub(crate) validator: Option<Selector>,
    pub(crate) validation_timeout: Option<SignedDuration>,
    pub(crate) checks: Checks,
    pub(crate) marks: Marks,
    pub(crate) paused: bool,
    pub(crate) windows: Vec<Window>,
    pub(crate) canary: Option<Canary>,
    pub(crate) max_failed: Option<usize>,
    /// `None` if the user has not said.
    pub(crate) on_failure: Option<OnFailure>,
    pub(crate) pre_pull: bool,
    pub(crate) order: Order,
    /// `jobs.labels`.
    pub(crate) job_labels: Vec<String>,
    /// `together.key`.
    pub(crate) together: Option<String>,
    pub(crate) wait_for_idle: Option<SignedDuration>,
    /// A node label, and how many nodes with the same value of it may be unavailable.
    pub(crate) topology: Option<(String, Amount)>,
    pub(crate) drain_on_restart: bool,
    pub(crate) evicts_machines: bool,
    pub(crate) repair: Repair,
    shares_with_kured: bool,
    node_maintenance_namespace: Option<String>,
}

#[derive(Clone, Debug)]
pub(crate) struct Repair {
    pub(crate) is_automatic: bool,
    pub(crate) max_attempts: usize,
    pub(crate) max_unhealthy: Amount,
}

#[derive(Clone, Debug)]
pub(crate) struct Drain {
    pub(crate) selector: Selector,
    pub(crate) rules: Rules,
    pub(crate) timeout: Option<SignedDuration>,
}

#[derive(Clone, Debug)]
pub(crate) struct Canary {
    pub(crate) nodes: Amount,
    pub(crate) selector: Selector,
    pub(crate) soak: Option<SignedDuration>,
    pub(crate) manual: bool,
}

/// A number of nodes, or a share of them that is rounded up.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Amount {
    /// This many.
    Nodes(usize),
    /// This share.
    Percent(usize),
}

impl Amount {
    /// How many that is of `total`.
    pub fn of(self, total: usize) -> usize {
        match self {
            Self::Nodes(count) => count,
            Self::Percent(percent) => total.saturating_mul(percent).div_ceil(100),
        }
    }

    /// Reads a whole number or a percentage.
    pub fn read(field: &str, given: Option<&IntOrString>, default: Self) -> Result<Self, FieldError> {
        let text = match given {
            None => return Ok(default),
            Some(IntOrString::Int(count)) => count.to_string(),
            Some(IntOrString::String(text)) => text.trim().into(),
        };
        let parsed = match text.strip_suffix('%') {
            Some(percent) => percent.trim_end().parse().map(Self::Percent),
            None => text.parse().map(Self::Nodes),
        };
        parsed.map_err(|_| {
            FieldError::new(field, format!("{text:?} is not an amount; write a whole number such as 2, or a percentage such as \"25%\""))
        })
    }
}

fn count(field: &str, given: Option<i64>) -> Result<Option<usize>, FieldError> {
    given.map(usize::try_from).transpose().map_err(|_| FieldError::new(field, "must not be negative"))
}

/// Zero means no limit.
fn seconds(field: &str, given: Option<i64>, default: i64) -> Result<Option<SignedDuration>, FieldError> {
    count(field, given)?;
    Ok(Some(given.unwrap_or(default)).filter(|seconds| *seconds > 0).map(SignedDuration::from_secs))
}

fn selector(field: &str, given: Option<&str>) -> Result<Option<Selector>, FieldError> {
    let parsed: Selector =
        given.unwrap_or_default().parse().map_err(|error| FieldError::new(field, error))?;
    Ok((!parsed.is_empty()).then_some(parsed))
}

fn on(flag: Option<bool>) -> bool {
    flag == Some(true)
}

impl Policy {
    /// No node starts while this many wait for the control plane. It serves about as many in a few seconds, and any
    /// more would only be out of service for longer.
    pub(crate) const MOST_UNSERVED: usize = 100;

    /// Checks a policy. An unset `autoUpgrade` is on. An error's field is relative to `upgradePolicy`.
    pub fn new(given: &UpgradePolicy) -> Result<Self, FieldError> {
        let jobs = given.wait_for_completion.clone().unwrap_or_default();
        let deletion = given.pod_deletion.clone().unwrap_or_default();
        let validation = given.validation.clone().unwrap_or_default();
        let wait_for_idle = seconds("waitForIdleSeconds", given.wait_for_idle_seconds, 0)?;
        if wait_for_idle.is_some() && given.order == Some(Order::Name) {
            return Err(FieldError::new(
                "waitForIdleSeconds",
                "does not go with `order: Name`; remove one of the two",
            ));
        }
        let windows = given.windows.iter().flatten().enumerate();
        let policy = Self {
            counts_batches: given.max_parallel_upgrades.is_none(),
            mode: if given.auto_upgrade == Some(false) { Mode::Manual } else { Mode::Automatic },
            max_parallel: count("maxParallelUpgrades", given.max_parallel_upgrades.or(Some(1)))?
                .filter(|limit| *limit > 0),
            max_unavailable: Amount::read(
                "maxUnavailable",
                given.max_unavailable.as_ref(),
                Amount::Percent(25),
            )?,
            jobs: selector("waitForCompletion.podSelector", jobs.pod_selector.as_deref())?,
            jobs_timeout: seconds("waitForCompletion.timeoutSeconds", jobs.timeout_seconds, 0)?,
            driver_users: DriverUsers::new(&deletion).map_err(|error| error.under("podDeletion"))?,
            eviction: Rules::new(on(deletion.force), on(deletion.delete_empty_dir)),
            eviction_timeout: seconds("podDeletion.timeoutSeconds", deletion.timeout_seconds, 300)?,
            drain: given.drain.as_ref().filter(|drain| on(drain.enable)).map(Drain::read).transpose()?,
            restart_timeout: seconds("restartTimeoutSeconds", given.restart_timeout_seconds, 1800)?,
            validator: selector("validation.podSelector", validation.pod_selector.as_deref())?,
            validation_timeout: seconds("validation.timeoutSeconds", validation.timeout_seconds, 600)?,
            checks: Checks::read(&validation).map_err(|error| error.under("validation"))?,
            marks: Marks::read(&given.while_upgrading.clone().unwrap_or_default())
                .map_err(|error| error.under("whileUpgrading"))?,
            paused: on(given.paused),
            windows: windows
                .map(|(index, window)| {
                    Window::read(window).map_err(|error| error.under(&format!("windows[{index}]")))
                })
                .collect::<Result<_, _>>()?,
            canary: given.canary.as_ref().map(Canary::read).transpose()?,
            max_failed: count("maxFailedNodes", given.max_failed_nodes)?,
            on_failure: given.on_failure,
            pre_pull: on(given.pre_pull),
            order: given.order.unwrap_or(Order::ByJob),
            job_labels: job_labels(given)?,
            together: together(given)?,
            wait_for_idle,
            topology: given.topology.as_ref().map(topology).transpose()?,
            drain_on_restart: given.drain_on_restart != Some(false),
            evicts_machines: on(deletion.virtual_machines),
            repair: given.repair.as_ref().map_or(Ok(Repair::ON_REQUEST), Repair::read)?,
            shares_with_kured: given.share_budget.as_ref().is_none_or(|it| it.kured != Some(false)),
            node_maintenance_namespace: node_maintenance_namespace(given)?,
            hosts_vms: false,
            profile: Profile::default(),
        };
        policy.check_keys_are_steady()?;
        Ok(policy)
    }

    /// A node would change its group or its domain in the middle of its upgrade.
    fn check_keys_are_steady(&self) -> Result<(), FieldError> {
        let topology = self.topology.as_ref().map(|(key, _)| key);
        for (field, key) in [("together.key", self.together.as_ref()), ("topology.key", topology)] {
            if let Some(key) = key.filter(|key| changes_in_upgrade(key) || self.sets_label(key)) {
                return Err(FieldError::new(
                    field,
                    format!("an upgrade changes the label {key}; name one that stays"),
                ));
            }
        }
        Ok(())
    }

    /// Whether `whileUpgrading` sets this node label.
    pub fn sets_label(&self, key: &str) -> bool {
        self.marks.label_keys().any(|own| own == key)
    }

    /// The same policy, which also pre-pulls where `given` does not say. That is not the default of [`Policy::new`],
    /// since it takes a caller that carries out [`Action::PrePull`](crate::Action::PrePull).
    #[must_use]
    pub fn pre_pulling_by_default(self, given: &UpgradePolicy) -> Self {
        Self { pre_pull: given.pre_pull != Some(false), ..self }
    }

    /// The policy for a rollout that [began under earlier defaults](crate::Release::has_earlier_defaults).
    #[must_use]
    pub fn with_earlier_defaults(mut self, given: &UpgradePolicy) -> Self {
        self.counts_batches = false;
        self.on_failure.get_or_insert(OnFailure::Halt);
        self.pre_pull = on(given.pre_pull);
        self.together.take_if(|_| given.together.is_none());
        self.eviction.counts_memory = true;
        self.drain.iter_mut().for_each(|drain| drain.rules.counts_memory = true);
        self
    }

    /// The same policy in another mode.
    #[must_use]
    pub fn with_mode(self, mode: Mode) -> Self {
        Self { mode, ..self }
    }

    /// The same policy for the driver that `profile` describes, in place of NVIDIA's GPU driver.
    #[must_use]
    pub fn with_profile(self, profile: Profile) -> Self {
        Self { profile, ..self }
    }

    /// The same policy for vGPU hosts, where any `nvidia.com/` resource means that a pod holds the GPU.
    #[must_use]
    pub fn for_vgpu_hosts(self) -> Self {
        Self { hosts_vms: true, ..self }
    }

    /// Which outdated pods are replaced.
    pub fn mode(&self) -> Mode {
        self.mode
    }

    /// Whether a driver that fails is replaced by the one that worked before.
    pub fn rolls_back(&self) -> bool {
        self.on_failure != Some(OnFailure::Halt)
    }

    /// Whether images are pulled before a node is cordoned.
    pub fn pre_pulls(&self) -> bool {
        self.pre_pull
    }

    /// Whether a node starts only with kured's lock, where there is one.
    pub fn shares_with_kured(&self) -> bool {
        self.shares_with_kured
    }

    /// Where a node needs a NodeMaintenance to start, if it does.
    pub fn node_maintenance_namespace(&self) -> Option<&str> {
        self.node_maintenance_namespace.as_deref()
    }

    /// Whether its own limit could let more nodes start than the control plane can serve.
    pub(crate) fn is_paced(&self) -> bool {
        self.max_parallel.is_none_or(|most| most > Self::MOST_UNSERVED)
    }

    /// The pods that must be ready on a node before it returns to service.
    pub(crate) fn validator(&self) -> Option<&Selector> {
        self.validator.as_ref().or(self.profile.default_validator())
    }

    /// `validation.tests`, unless they do not apply.
    pub fn tests(&self) -> impl Iterator<Item = &gpu_driver_api::ValidationTest> + Clone {
        self.checks.tests.iter().filter(|_| !self.hosts_vms).map(|test| &test.given)
    }

    /// What `podDeletion` says of the pods that use the driver.
    pub fn driver_users(&self) -> &DriverUsers {
        &self.driver_users
    }

    /// Whether `pod` uses the driver, and so must be gone before the modules can be replaced.
    pub fn holds_gpu(&self, pod: &Pod, claims: &Claims) -> bool {
        let is_vm =
            self.hosts_vms && pod.requests_nvidia_device && pod.occupies_node() && pod.driver.is_none();
        is_vm || self.driver_users.is_gpu_pod(pod, claims)
    }
}

impl Default for Policy {
    fn default() -> Self {
        Self {
            profile: Profile::default(),
            mode: Mode::Manual,
            hosts_vms: false,
            max_parallel: Some(1),
            counts_batches: false,
            max_unavailable: Amount::Nodes(0),
            jobs: None,
            jobs_timeout: None,
            driver_users: DriverUsers::default(),
            eviction: Rules::default(),
            eviction_timeout: None,
            drain: None,
            restart_timeout: None,
            validator: None,
            validation_timeout: None,
            checks: Checks::default(),
            marks: Marks::default(),
            paused: false,
            windows: Vec::new(),
            canary: None,
            max_failed: None,
            on_failure: Some(OnFailure::Halt),
            pre_pull: false,
            order: Order::ByJob,
            job_labels: Vec::new(),
            together: None,
            wait_for_idle: None,
            topology: None,
            drain_on_restart: true,
            evicts_machines: false,
            repair: Repair::ON_REQUEST,
            shares_with_kured: true,
            node_maintenance_namespace: None,
        }
    }
}

impl Drain {
    fn read(given: &gpu_driver_api::Drain) -> Result<Self, FieldError> {
        Ok(Self {
            selector: selector("drain.podSelector", given.pod_selector.as_deref())?.unwrap_or_default(),
            rules: Rules::new(on(given.force), on(given.delete_empty_dir)),
            timeout: seconds("drain.timeoutSeconds", given.timeout_seconds, 300)?,
        })
    }
}

impl Repair {
    const ON_REQUEST: Self =
        Self { is_automatic: false, max_attempts: 3, max_unhealthy: Amount::Percent(20) };

    fn read(given: &gpu_driver_api::Repair) -> Result<Self, FieldError> {
        let Self { max_attempts, max_unhealthy, .. } = Self::ON_REQUEST;
        Ok(Self {
            is_automatic: given.enabled != Some(false),
            max_attempts: count("repair.maxAttempts", given.max_attempts)?.unwrap_or(max_attempts),
            max_unhealthy: Amount::read(
                "repair.maxUnhealthyNodes",
                given.max_unhealthy_nodes.as_ref(),
                max_unhealthy,
            )?,
        })
    }
}

fn node_maintenance_namespace(given: &UpgradePolicy) -> Result<Option<String>, FieldError> {
    let Some(shared) = given.share_budget.as_ref().filter(|it| on(it.node_maintenance)) else {
        return Ok(None);
    };
    match shared.node_maintenance_namespace.as_deref().unwrap_or_default() {
        "" => Ok(Some("default".into())),
        name if syntax::is_object_name(name) && !name.contains('.') => Ok(Some(name.into())),
        name => {
            let problem = format!("{name:?} is not a namespace; write one such as default");
            Err(FieldError::new("shareBudget.nodeMaintenanceNamespace", problem))
        }
    }
}

impl Canary {
    fn read(given: &gpu_driver_api::Canary) -> Result<Self, FieldError> {
        let labels = given.node_selector.iter().flatten().map(|(key, value)| Requirement::equal(key, value));
        Ok(Self {
            selector: labels
                .collect::<Result<_, _>>()
                .map_err(|error| FieldError::new("canary.nodeSelector", error))?,
            nodes: Amount::read("canary.nodes", given.nodes.as_ref(), Amount::Nodes(1))?,
            soak: seconds("canary.soakSeconds", given.soak_seconds, 0)?,
            manual: on(given.manual),
        })
    }
}

fn job_labels(given: &UpgradePolicy) -> Result<Vec<String>, FieldError> {
    let keys = given.jobs.as_ref().and_then(|jobs| jobs.labels.clone()).unwrap_or_default();
    if let Some(key) = keys.iter().find(|key| !syntax::is_label_key(key)) {
        let problem = format!("{key:?} is not a label key; name a pod label such as example.com/experiment");
        return Err(FieldError::new("jobs.labels", problem));
    }
    Ok(keys)
}

/// Whether an upgrade sets this node label, or takes it off for a while.
pub fn changes_in_upgrade(key: &str) -> bool {
    let is_paused = key.starts_with(keys::deploy::PREFIX)
        && ![keys::deploy::DRIVER, keys::deploy::VGPU_MANAGER, keys::deploy::OPERANDS].contains(&key);
    // GPU Feature Discovery's labels of the driver's version.
    let tells_version =
        ["nvidia.com/cuda.driver", "nvidia.com/cuda.runtime"].iter().any(|it| key.starts_with(it));
    is_paused || tells_version || [keys::VERSION, keys::UPGRADE_STATE, keys::MIG_CONFIG_STATE].contains(&key)
}

fn together(given: &UpgradePolicy) -> Result<Option<String>, FieldError> {
    match given.together.as_ref().and_then(|it| it.key.as_deref()).unwrap_or(keys::GPU_CLIQUE) {
        "" => Ok(None),
        key if syntax::is_label_key(key) => Ok(Some(key.into())),
        key => {
            let problem =
                format!("{key:?} is not a label key; name a node label such as {}", keys::GPU_CLIQUE);
            Err(FieldError::new("together.key", problem))
        }
    }
}

fn topology(given: &gpu_driver_api::Topology) -> Result<(String, Amount), FieldError> {
    let key = given.key.clone().unwrap_or_default();
    if !syntax::is_label_key(&key) {
        let problem =
            format!("{key:?} is not a label key; name a node label such as topology.kubernetes.io/zone");
        return Err(FieldError::new("topology.key", problem));
    }
    Ok((key, Amount::read("topology.maxUnavailable", given.max_unavailable.as_ref(), Amount::Nodes(1))?))
}
