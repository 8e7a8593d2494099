//! A program's subcommands, flags and their variables, as its help shows them.

use std::path::Path;
use std::process::Command;

use anyhow::Result;

use super::checkout::output_of;

/// `words` are the name of a program in `folder`, and any subcommands.
pub(super) fn of_program(folder: &Path, words: &[&str]) -> Result<Vec<String>> {
    let help = output_of(Command::new(folder.join(words[0])).args(&words[1..]).arg("-h"))?;
    let help = String::from_utf8(help)?;
    let mut facts = of_help(&words.join(" "), &help);
    for subcommand in subcommands(&help) {
        facts.extend(of_program(folder, &[words, &[subcommand]].concat())?);
    }
    Ok(facts)
}

fn section<'a>(help: &'a str, title: &'a str) -> impl Iterator<Item = &'a str> {
    let from_title = help.lines().skip_while(move |line| *line != title);
    from_title.skip(1).take_while(|line| !line.is_empty())
}

fn subcommands(help: &str) -> impl Iterator<Item = &str> {
    let names = section(help, "Commands:").filter_map(|line| line.split_whitespace().next());
    names.filter(|name| *name != "help")
}

fn of_help(command: &str, help: &str) -> Vec<String> {
    let mut facts = vec![format!("command {command}")];
    // A flag's description is on its own line or on the next.
    let mut flag = "";
    for line in section(help, "Options:") {
        for word in line.split_whitespace().take_while(|word| word.starts_with('-')) {
            flag = word.split([',', '[', '=']).next().unwrap_or(word);
            facts.push(format!("flag {command} {flag}"));
        }
        for alias in notes(line, "[alias: ").chain(notes(line, "[aliases: ")) {
            facts.push(format!("flag {command} {alias}"));
        }
        for value in notes(line, "[possible values: ") {
            facts.push(format!("flag {command} {flag} = {value}"));
        }
        // The help shows the variable's present value after its name.
        let variable = notes(line, "[env: ").next().and_then(|note| note.split('=').next());
        facts.extend(variable.map(|name| format!("variable {name} of {command}")));
    }
    facts
}

/// The entries of a note such as `[possible values: json, yaml]`.
fn notes<'a>(line: &'a str, opening: &str) -> impl Iterator<Item = &'a str> + use<'a> {
    let note = line.split_once(opening).and_then(|(_, rest)| rest.split(']').next());
    note.into_iter().flat_map(|entries| entries.split(", "))
}

#[cfg(test)]
mod tests {
    use clap::{Arg, Command};

    use super::*;
    use crate::compat::surface::gone;

    fn facts(flag: Arg) -> Vec<String> {
        of_help("program", &Command::new("program").arg(flag).render_help().to_string())
    }

    #[test]
    fn a_flag_may_not_lose_a_name_a_value_or_its_variable() {
        let output =
            || Arg::new("output").short('o').long("output").env("OUTPUT").value_parser(["json", "yaml"]);
        for (current, lost) in [
            (output().short('f'), "flag program -o"),
            (output().value_parser(["json"]), "flag program --output = yaml"),
            (output().env("FORMAT"), "variable OUTPUT of program"),
        ] {
            assert_eq!(gone(facts(output()), facts(current)), [lost]);
        }
    }

    #[test]
    fn a_renamed_flag_needs_an_alias() {
        let named = |name| Arg::new("flag").long(name);
        assert_eq!(gone(facts(named("old")), facts(named("new"))), ["flag program --old"]);
        assert_eq!(gone(facts(named("old")), facts(named("new").visible_alias("old"))), [""; 0]);
    }

    #[test]
    fn subcommands_are_found() {
        let mut program = Command::new("program").subcommand(Command::new("cleanup").about("Clean up"));
        assert_eq!(subcommands(&program.render_help().to_string()).collect::<Vec<_>>(), ["cleanup"]);
    }
}
