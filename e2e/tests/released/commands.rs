//! The commands and their flags, as `-h` describes them.

use baton_e2e::{baton, run};

use crate::release::{Facts, Release};

const OFFERED_FILE: &str = "commands.txt";
const REQUIRED_FILE: &str = "commands-required.txt";
/// Help does not list them, but init containers run them.
const HIDDEN_COMMANDS: [&str; 2] = ["install", "prepare-folder"];

pub async fn record(release: &Release) {
    let interface = Interface::read().await;
    release.write_facts(OFFERED_FILE, &interface.offered);
    release.write_facts(REQUIRED_FILE, &interface.required);
}

#[tokio::test]
async fn every_command_flag_variable_and_default_is_still_offered() {
    let current = Interface::read().await;
    for release in Release::all() {
        let offered = release.facts(OFFERED_FILE);
        release.assert_all_kept(&offered, &current.offered);

        for requirement in current.required.difference(&release.facts(REQUIRED_FILE)) {
            let (command, _) = requirement.split_once(' ').unwrap();
            assert!(
                !offered.contains(command),
                "{release} did not require `{requirement}`"
            );
        }
    }
}

#[derive(Default)]
struct Interface {
    offered: Facts,
    /// A command, and an argument that it cannot do without.
    required: Facts,
}

impl Interface {
    async fn read() -> Self {
        let overview = help(&[]).await;
        let listed = overview
            .lines()
            .skip_while(|line| *line != "Commands:")
            .skip(1)
            .map_while(|line| line.split_whitespace().next())
            .filter(|command| *command != "help");
        let mut interface = Self::default();
        interface.add_arguments("baton", &overview);
        for command in listed.chain(HIDDEN_COMMANDS) {
            let help = help(&[command]).await;
            interface.offered.insert(command.to_owned());
            interface.add_arguments(command, &help);
            interface.add_requirements(command, &help);
        }
        interface
    }

    fn add_arguments(&mut self, command: &str, help: &str) {
        for entry in argument_entries(help) {
            // Such as `-n, --namespace <NAMESPACE>`, which two spaces part from its description.
            let (syntax, description) = entry.split_once("  ").unwrap_or((&entry, ""));
            let flags: Vec<_> = syntax
                .split([',', ' '])
                .filter(|word| word.starts_with('-'))
                .collect();
            let name = match flags.last() {
                Some(long_flag) => long_flag.trim_end_matches('.'),
                None => syntax.trim_matches(['<', '>', '[', ']', '.']),
            };
            let mut add = |fact: &str| {
                self.offered.insert(format!("{command} {name} {fact}"));
            };
            if flags.is_empty() {
                add("is positional");
            } else if syntax.contains('<') {
                add("takes a value");
            } else {
                add("takes no value");
            }
            if let [short_flag, _] = flags[..] {
                add(&format!("is also {short_flag}"));
            }
            if let Some(setting) = note(description, "env") {
                let variable = setting.split('=').next().unwrap();
                add(&format!("reads {variable}"));
            }
            if let Some(default) = note(description, "default") {
                add(&format!("defaults to {default}"));
            }
            if let Some(values) = note(description, "possible values") {
                for value in values.split(", ") {
                    add(&format!("may be {value}"));
                }
            }
        }
    }

    /// From a line such as `Usage: baton explain [OPTIONS] --trace <FILE> <ID> [ROUTER]`.
    fn add_requirements(&mut self, command: &str, help: &str) {
        let usage = help.lines().find(|line| line.starts_with("Usage:"));
        let mut words = usage.unwrap().split_whitespace();
        while let Some(word) = words.next() {
            if word.starts_with(['-', '<']) {
                self.required.insert(format!("{command} {word}"));
            }
            if word.starts_with('-') {
                let _its_value = words.next();
            }
        }
    }
}

async fn help(command: &[&str]) -> String {
    run(baton().args(command).arg("-h")).await.unwrap()
}

/// Each argument's syntax and description, on one line even if the help has them on several.
fn argument_entries(help: &str) -> Vec<String> {
    const DESCRIPTION_INDENT: &str = "          ";
    let mut entries: Vec<String> = Vec::new();
    for line in help.lines() {
        if line.starts_with(DESCRIPTION_INDENT) {
            entries.last_mut().unwrap().push_str(line);
        } else if line.trim_start().starts_with(['-', '<', '[']) {
            entries.push(line.trim_start().to_owned());
        }
    }
    entries
}

/// What a description says in brackets, as in `[default: 8000]`.
fn note<'a>(description: &'a str, label: &str) -> Option<&'a str> {
    let (_, rest) = description.split_once(&format!("[{label}: "))?;
    let (note, _) = rest.split_once(']')?;
    Some(note)
}
