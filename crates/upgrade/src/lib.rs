//! The state machine that upgrades GPU drivers node by node. No I/O, no clock.
//!
//! [`plan`] takes one driver's nodes, its policy and the time. It gives the next writes for each node,
//! the reason for every wait, and when to ask again. All progress is kept on the nodes, so any step may
//! be lost or repeated, and the caller may crash after any of them.
//!
//! ```
//! use gpu_driver_api::{Reason, UpgradePolicy};
//! use gpu_driver_model::Node;
//! use gpu_driver_upgrade::{Fleet, Member, Need, Policy, Standing, plan};
//!
//! let nodes = ["gpu-1", "gpu-2"].map(|name| {
//!     let mut node = Node::default();
//!     node.name = name.into();
//!     (Standing::of(&node), node)
//! });
//! let members = nodes.each_ref().map(|(standing, node)| Member::new(node, standing, &[], Need::Reinstall));
//! let policy = Policy::new(&UpgradePolicy::default())?;
//!
//! // By default one node upgrades at a time.
//! let plan = plan(&Fleet::new(&members), &policy, "2026-01-01T00:00:00Z".parse()?);
//! assert_eq!(plan.steps.iter().filter(|step| step.takes_slot).count(), 1);
//! assert!(plan.waits.iter().any(|wait| wait.member == 1 && wait.reason == Reason::WaitingForSlot));
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! The driver is NVIDIA's GPU driver unless a [`Profile`] describes another. `examples/network_driver` upgrades
//! a network card's.
//!
//! # Words
//!
//! | Word | Meaning |
//! |---|---|
//! | fleet, member | The nodes of one driver, and one of them |
//! | slot | Permission for one node to upgrade. The policy's limits decide how many there are |
//! | admitted | Of a node: given a slot and cordoned, and not yet back in service |
//! | group | The nodes that share a value of `together.key` |
//! | batch | Queued nodes that should start at once, because they share a job or a group |
//! | fence | Proof that the list of a node's pods is complete: [`Action::Fence`] |
//!
//! # Where each decision is made
//!
//! A new rule belongs in the function that answers its question.
//!
//! | Question | File in `src/` | Function |
//! |---|---|---|
//! | May a node join the queue? | `queue.rs` | `why_ineligible` |
//! | In which order do nodes go? | `queue/order.rs` | `sort` |
//! | Which nodes start at once, and when? | `queue/batches.rs`, `queue/batch_admission.rs` | `add_job`, `decide_batch` |
//! | When are new pods steered away from queued nodes? | `queue/labels.rs` | `steers_jobs` |
//! | What does a node wait for from the rest of its `together` group? | `node/in_step.rs` | `keep_in_step` |
//! | Why does a queued node wait? | `queue/admission.rs` | `decide` |
//! | Why does it wait for a slot? | `budget.rs` | `take_slot` |
//! | Is the rollout paused, or outside its windows? | `rollout.rs` | `update` |
//! | Which of a person's annotations are in force? | `rollout/requests.rs` | `update` |
//! | Which nodes are canaries, and have they passed? | `rollout/canary.rs` | `choose`, `advance` |
//! | What starts a rollback, or halts a rollout? | `rollout/failure.rs` | `why_roll_back`, `why_halt` |
//! | Is a new driver proven? | `proven.rs` | `is_proven` |
//! | Has a first install failed? | `queue/first_install.rs` | `failure` |
//! | What does an upgrading node do next? | `node.rs` | `next_step` |
//! | What is put on a node while it upgrades? | `cordon.rs` | `hold`, `release` |
//! | Which of the user's labels and annotations are? | `marks.rs` | `put`, `restore` |
//! | Which pods are evicted, and when? | `node/eviction.rs` | `remove_jobs` |
//! | When may the driver pod be deleted? | `node/replacement.rs` | `empty_and_replace` |
//! | Which validator pods count? | `node/validators.rs` | `unmet_validation` |
//! | Are a node's GPUs all back? | `node/gpus.rs` | `unmet_gpu_count` |
//! | Which test runs, and has it passed? | `node/testing.rs` | `next_test`, `follow_test` |
//! | Does a node condition count against the new driver? | `node/health.rs` | `unmet_health`, `fail_unhealthy_canary` |
//! | When does a node return to service? | `node/validation.rs` | `await_working_driver` |

// Each group imports only from itself and the groups above it.

// Which driver it is, and what is stored on its nodes.
mod asked;
mod cordon;
mod keys;
mod marks;
mod profile;
mod progress;
mod read;
mod standing;

// What the planner is given, and what it answers.
mod checks;
mod context;
mod fleet;
mod outcome;
mod policy;
mod verdict;
mod window;

// Limits that apply in several stages.
mod budget;
mod estimate;
mod mode;
mod proven;
mod together;
mod trail;

// The stages: nodes that have started, and the rollout as a whole.
mod node;
mod rollout;

// The nodes that have yet to start.
mod queue;

// Running the stages and collecting their verdicts.
mod draft;
mod plan;

pub use cordon::forget;
pub use fleet::{Fleet, Hold, Member, Need, Pull, Release};
pub use keys::Keys;
pub use outcome::{Action, Plan, Step, Tally, TestPod, Transition, Wait};
pub use plan::plan;
pub use policy::{Mode, Policy};
pub use profile::Profile;
pub use standing::Standing;
pub use trail::LastUpgrade;
