//! The command line. It is that of NVIDIA's manager, whose flags take one dash or two.

use std::ffi::OsString;

use clap::{Arg, ArgAction, ArgMatches, Command, value_parser};
use gpu_driver_manager::{Setting, SettingError, Settings};

pub(crate) const UNINSTALL: &str = "uninstall_driver";
const PREFLIGHT: &str = "preflight_check";
const KUBECONFIG: &str = "kubeconfig";

pub(crate) struct Arguments(ArgMatches);

impl Arguments {
    pub(crate) fn parse(words: impl IntoIterator<Item = OsString>) -> Result<Self, clap::Error> {
        command().try_get_matches_from(words.into_iter().map(with_two_dashes)).map(Self)
    }

    pub(crate) fn subcommand(&self) -> Option<&str> {
        self.0.subcommand_name()
    }

    pub(crate) fn kubeconfig(&self) -> Option<OsString> {
        self.0.get_one::<OsString>(KUBECONFIG).filter(|path| !path.is_empty()).cloned()
    }

    /// A flag wins over its variable.
    pub(crate) fn settings(&self) -> Result<Settings, SettingError> {
        Settings::read(|variable| {
            let flag = self.0.try_get_one::<OsString>(variable).ok().flatten().cloned();
            flag.or_else(|| std::env::var_os(variable)).map(|value| value.to_string_lossy().into_owned())
        })
    }
}

fn command() -> Command {
    let kubeconfig = option(KUBECONFIG, KUBECONFIG.into(), "KUBECONFIG")
        .value_name("FILE")
        .help("A kubeconfig file to use in place of the pod's ServiceAccount");
    Command::new("driver-manager")
        .about("Prepares a Kubernetes node for an NVIDIA driver container")
        .version(env!("CARGO_PKG_VERSION"))
        .disable_version_flag(true)
        .arg(Arg::new("version").long("version").short('v').action(ArgAction::Version).help("Print version"))
        .args_override_self(true)
        .subcommand_required(true)
        .subcommand(Command::new(UNINSTALL).about("Free the GPUs and unload the old driver"))
        .subcommand(Command::new(PREFLIGHT).about("Check permissions, mounts and modules; change nothing"))
        .args(Setting::ALL.iter().map(flag))
        .arg(kubeconfig)
}

fn flag(setting: &Setting) -> Arg {
    let default =
        if setting.default.is_empty() { String::new() } else { format!(" [default: {}]", setting.default) };
    let flag =
        option(setting.variable, setting.flag(), setting.variable).help(format!("{}{default}", setting.help));
    if setting.is_switch() {
        flag.value_name("BOOL").num_args(0..=1).require_equals(true).default_missing_value("true")
    } else {
        flag.value_name("VALUE")
    }
}

fn option(id: &'static str, flag: String, variable: &'static str) -> Arg {
    // clap wants names that live as long as the process, and these few do.
    let flag: &'static str = flag.leak();
    Arg::new(id)
        .long(flag)
        .env(variable)
        .hide_env_values(true)
        .global(true)
        .value_parser(value_parser!(OsString))
}

fn with_two_dashes(word: OsString) -> OsString {
    let is_flag = |name: &str| {
        matches!(name, KUBECONFIG | "help" | "version")
            || Setting::ALL.iter().any(|setting| setting.flag() == name)
    };
    match word.to_str().and_then(|text| text.strip_prefix('-')) {
        Some(rest) if rest.split('=').next().is_some_and(is_flag) => format!("--{rest}").into(),
        _ => word,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn flags_take_every_form_that_the_go_program_takes() {
        let line = "driver-manager -node-name old --node-name=gpu-1 --enable-auto-drain=false \
                    -drain-timeout-seconds=5m --force-reinstall uninstall_driver";
        let arguments = Arguments::parse(line.split(' ').map(Into::into)).unwrap();
        let settings = arguments.settings().unwrap();
        assert_eq!(arguments.subcommand(), Some(UNINSTALL));
        assert_eq!((settings.node_name.as_str(), settings.drain_timeout.as_secs()), ("gpu-1", 300));
        assert!(settings.force_reinstall && !settings.auto_drain);
    }
}
