//! Writing the commands of a migration.

use serde::Serialize;
use serde_json::Value;

use super::task::MigrationTask;
use crate::output::{Page, Tone};
use crate::{Error, harmless};

/// What the commands of a migration must know.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct MigrateOptions {
    /// Where our image is. Without it, the commands take it from the variable `IMAGE_REPOSITORY`.
    pub repository: Option<String>,
    /// The chart to install, as Helm is to be given it: ours on the way in, and NVIDIA's on the way back.
    pub chart: Option<String>,
    /// Its version.
    pub chart_version: Option<String>,
    /// The values that NVIDIA's chart was given, in place of those in Helm's record.
    pub values: Option<Value>,
    /// For the way back: the name that NVIDIA's release had.
    pub release: Option<String>,
    /// For a task: whether the cordons of NVIDIA's operator are to be lifted once their nodes are upgraded.
    pub lifts_cordons: bool,
    /// The kubeconfig file that the cluster was reached with, if one was named.
    pub kubeconfig: Option<String>,
    /// Its context, if one was named.
    pub context: Option<String>,
}

/// One step of a migration.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct MigrationStep {
    /// What it is for.
    pub purpose: String,
    /// For a POSIX shell.
    pub commands: Vec<String>,
}

pub(super) fn step(purpose: impl Into<String>, commands: impl IntoIterator<Item = String>) -> MigrationStep {
    MigrationStep { purpose: purpose.into(), commands: commands.into_iter().collect() }
}

/// One word for a shell. A NUL, which no word can hold, is left out.
pub(super) fn quoted(word: &str) -> String {
    shlex::try_quote(&word.replace('\0', "")).unwrap_or_default().into_owned()
}

/// `command` with a map of values as its input. No line of those can end the here-document: each has a colon, or
/// is indented.
pub(super) fn with_input(command: &str, values: &Value) -> Result<String, Error> {
    // A script has its control characters spelled out, so in a block of text a tab would not stay one.
    let options = serde_saphyr::ser_options! { prefer_block_scalars: !has_hidden_characters(values) };
    let yaml = serde_saphyr::to_string_with_options(values, options)
        .map_err(|error| Error::Format(error.to_string()))?;
    Ok(format!("{command} <<'END'\n{}\nEND", yaml.strip_suffix('\n').unwrap_or(&yaml)))
}

fn has_hidden_characters(value: &Value) -> bool {
    match value {
        Value::String(text) => text.split('\n').any(|line| harmless(line) != line),
        Value::Array(items) => items.iter().any(has_hidden_characters),
        Value::Object(members) => members.values().any(has_hidden_characters),
        _ => false,
    }
}

/// A chart, and the release to make of it.
pub(super) struct Target<'a> {
    pub(super) release: &'a str,
    pub(super) chart: &'a str,
    pub(super) version: Option<&'a str>,
    pub(super) values_file: &'a str,
}

/// Writes commands that reach the cluster which was inspected.
pub(super) struct Shell<'a> {
    pub(super) options: &'a MigrateOptions,
    pub(super) namespace: &'a str,
}

impl Shell<'_> {
    pub(super) fn command(&self, program: &str, words: &[&str], namespace: Option<&str>) -> String {
        let context_flag = if program == "helm" { "--kube-context" } else { "--context" };
        let flags = [
            ("--namespace", namespace),
            ("--kubeconfig", self.options.kubeconfig.as_deref()),
            (context_flag, self.options.context.as_deref()),
        ];
        let flags = flags.into_iter().filter_map(|(flag, value)| Some([flag, value?])).flatten();
        let all = [program].into_iter().chain(words.iter().copied()).chain(flags);
        all.map(quoted).collect::<Vec<_>>().join(" ")
    }

    pub(super) fn kubectl(&self, words: &[&str]) -> String {
        self.command("kubectl", words, Some(self.namespace))
    }

    pub(super) fn task(&self, task: MigrationTask, flags: &[&str]) -> String {
        self.kubectl(&[&["gpu-driver", "migrate", "--task", task.name()], flags].concat())
    }

    pub(super) fn helm(&self, verb: &[&str], target: &Target, flags: &[&str]) -> String {
        let mut words =
            [verb, &[target.release, target.chart, "--values", target.values_file], flags].concat();
        words.extend(target.version.into_iter().flat_map(|version| ["--version", version]));
        self.command("helm", &words, Some(self.namespace))
    }

    /// Prints the objects of the release.
    pub(super) fn render(&self, target: &Target) -> String {
        // NVIDIA's chart refuses a GPUCluster unless it is told that the cluster has DRA.
        self.helm(&["template"], target, &["--no-hooks", "--api-versions", "resource.k8s.io/v1/DeviceClass"])
    }

    /// Installs or upgrades the release. Helm would refuse that after a command of its own was interrupted.
    pub(super) fn install(&self, target: &Target) -> [String; 2] {
        let interrupted =
            format!("owner=helm,name={},status in (pending-install,pending-upgrade)", target.release);
        [
            self.kubectl(&["delete", "secrets", "--selector", &interrupted]) + " > /dev/null",
            self.helm(&["upgrade", "--install"], target, &["--skip-crds", "--reset-values"]),
        ]
    }

    pub(super) fn await_deployment(&self, name: &str) -> String {
        self.kubectl(&["rollout", "status", "deployment", name, "--timeout", "5m"])
    }
}

pub(super) fn script(steps: &[MigrationStep], notes: &[String]) -> String {
    let mut lines = vec!["#!/bin/sh".to_owned(), "set -eu".to_owned(), "umask 077".to_owned()];
    lines.extend(notes.iter().map(|note| format!("# Note: {note}.")));
    for step in steps {
        lines.extend([String::new(), format!("# {}", step.purpose)]);
        lines.extend(step.commands.iter().flat_map(|command| command.lines()).map(String::from));
    }
    lines.iter().map(|line| harmless(line) + "\n").collect()
}

/// Values are left out, since they may hold secrets and a forecast gets shown around.
pub(super) fn write_steps(page: &mut Page, steps: &[MigrationStep], notes: &[String]) {
    for (number, step) in (1..).zip(steps) {
        page.gap();
        page.line(Tone::Heading, format!("# {number}. {}", step.purpose));
        for command in &step.commands {
            match command.split_once(" <<'END'\n") {
                Some((start, _)) => {
                    page.line(Tone::Plain, format!("{start}   # with values that --script shows"))
                }
                None => page.line(Tone::Plain, command),
            }
        }
    }
    page.gap();
    notes.iter().for_each(|note| page.line(Tone::Plain, format!("Note: {note}.")));
}
