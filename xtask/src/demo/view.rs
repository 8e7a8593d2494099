//! The live view: a table redrawn in place on a terminal, and one line for each change elsewhere.

use std::io::IsTerminal;
use std::time::Duration;

use gpu_driver_api::UpgradeState;
use gpu_driver_lab::Gangs;

use super::fleet::{Fleet, Node};

pub(super) struct View {
    on_terminal: bool,
    coloured: bool,
    shown: Vec<Node>,
    headline: String,
}

impl View {
    pub(super) fn new() -> Self {
        let on_terminal =
            std::io::stdout().is_terminal() && std::env::var("TERM").is_ok_and(|term| term != "dumb");
        let coloured = std::env::var_os("NO_COLOR").is_none_or(|value| value.is_empty());
        Self { on_terminal, coloured, shown: Vec::new(), headline: String::new() }
    }

    pub(super) fn draw(&mut self, fleet: &Fleet, gangs: &Gangs, elapsed: Duration) {
        let time = format!("{:5.1}s", elapsed.as_secs_f64());
        let headline =
            format!("{}; interruptions: {}", fleet.headline(), super::summary::interruptions(gangs));
        let render = if self.on_terminal { Self::table } else { Self::changes };
        print!("{}", render(self, fleet, &headline, &time));
        self.shown.clone_from(&fleet.nodes);
        self.headline = headline;
    }

    fn changes(&self, fleet: &Fleet, headline: &str, time: &str) -> String {
        let rows = fleet.nodes.iter().filter(|node| !self.shown.contains(node)).map(row);
        let headline = (headline != self.headline).then(|| headline.to_owned());
        rows.chain(headline).map(|line| format!("{time}  {line}\n")).collect()
    }

    fn table(&self, fleet: &Fleet, headline: &str, time: &str) -> String {
        let mut lines = vec![format!("{time}  {headline}")];
        lines.push(columns(["NODE", "DRIVER", "POD", "GPUS", "UPGRADE", "CORDON", "JOB"]));
        lines.extend(fleet.nodes.iter().map(|node| match colour(node).filter(|_| self.coloured) {
            Some(code) => format!("\x1b[{code}m{}\x1b[0m", row(node)),
            None => row(node),
        }));
        let back_to_top =
            if self.shown.is_empty() { String::new() } else { format!("\x1b[{}A", self.shown.len() + 2) };
        let body: String = lines.iter().map(|line| format!("\x1b[2K{line}\n")).collect();
        // Wrapping is off while drawing, so that a narrow terminal keeps one line for each node.
        format!("{back_to_top}\x1b[?7l{body}\x1b[?7h")
    }
}

fn row(node: &Node) -> String {
    let state = node.state.map_or("-", UpgradeState::as_str);
    let cordon = if node.cordoned { "cordoned" } else { "-" };
    columns([
        &node.name,
        &node.tag,
        &node.pod,
        &node.gpus.to_string(),
        state,
        cordon,
        node.job.as_deref().unwrap_or("-"),
    ])
}

fn columns([node, driver, pod, gpus, state, cordon, job]: [&str; 7]) -> String {
    format!("{node:9} {driver:23} {pod:17} {gpus:4} {state:22} {cordon:9} {job}")
}

fn colour(node: &Node) -> Option<u8> {
    const RED: u8 = 31;
    const GREEN: u8 = 32;
    const YELLOW: u8 = 33;
    match node.state? {
        UpgradeState::Failed => Some(RED),
        state if state.in_progress() => Some(YELLOW),
        _ => node.runs(super::NEW_VERSION).then_some(GREEN),
    }
}
