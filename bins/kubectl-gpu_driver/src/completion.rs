//! Completions, for shells and for kubectl.

use clap::{Arg, CommandFactory};

use crate::arguments::Arguments;

/// kubectl completes `kubectl gpu-driver` by running a program of this name, which can be a link to this one.
pub(crate) const KUBECTL_HELPER: &str = "kubectl_complete-gpu_driver";

pub(crate) fn script(shell: clap_complete::Shell) -> String {
    let mut script = Vec::new();
    // The generator for bash takes a name with a space or a dash for a subcommand.
    let name = env!("CARGO_BIN_NAME");
    clap_complete::generate(shell, &mut Arguments::command().bin_name(name), name, &mut script);
    String::from_utf8_lossy(&script).into()
}

/// The candidates for the last of `words`, one a line, then whether file names will do.
pub(crate) fn for_kubectl(words: &[String]) -> String {
    const FILES: u8 = 0;
    const NO_FILES: u8 = 4;
    let mut root = Arguments::command();
    root.build();
    let (word, earlier) =
        words.split_last().map_or(("", &[][..]), |(last, earlier)| (last.as_str(), earlier));
    let command = earlier.iter().find_map(|word| root.find_subcommand(word)).unwrap_or(&root);
    let spellings = |arg: &Arg| {
        arg.get_long()
            .map(|long| format!("--{long}"))
            .into_iter()
            .chain(arg.get_short().map(|short| format!("-{short}")))
    };
    let values = |arg: &Arg| arg.get_possible_values().into_iter().map(|value| value.get_name().to_owned());
    let open_option = command.get_arguments().find(|arg| {
        arg.get_action().takes_values() && spellings(arg).any(|flag| Some(&flag) == earlier.last())
    });
    let candidates: Vec<_> = match open_option {
        Some(option) => values(option).collect(),
        None if word.starts_with('-') => command.get_arguments().flat_map(spellings).collect(),
        None => {
            let subcommands = command
                .get_subcommands()
                .filter(|it| !it.is_hide_set())
                .map(|subcommand| subcommand.get_name().to_owned());
            subcommands.chain(command.get_positionals().flat_map(values)).collect()
        }
    };
    let completed =
        open_option.or_else(|| command.get_positionals().next().filter(|_| !word.starts_with('-')));
    let wants_file = completed.is_some_and(|option| option.get_value_hint() == clap::ValueHint::AnyPath);
    let lines: String =
        candidates.iter().filter(|each| each.starts_with(word)).map(|each| format!("{each}\n")).collect();
    format!("{lines}:{}\n", if wants_file { FILES } else { NO_FILES })
}
