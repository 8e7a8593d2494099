//! A picture of what `kubectl gpu-driver status --watch` shows on a terminal.

use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result};

use super::terminal::Terminal;

const COMMAND: &str = "kubectl gpu-driver status --watch";
/// The plugin starts each screen with this escape.
const TO_TOP: &str = "\x1b[H";
/// The plugin's escape for each kind of line, and how the picture draws it.
const STYLES: [(&str, &str); 4] = [
    ("\x1b[1m", r#" font-weight="bold""#),
    ("\x1b[31m", r##" fill="#ff7b72""##),
    ("\x1b[32m", r##" fill="#7ee787""##),
    ("\x1b[33m", r##" fill="#e3b341""##),
];
const OTHER_ESCAPES: [&str; 4] = ["\x1b[0m", "\x1b[K", "\x1b[J", "\x1b[2J"];
/// Longer lines are cut, so that the text stays readable at the width of a page.
const COLUMNS: usize = 120;
const COLUMN_WIDTH: usize = 8;
const LINE_HEIGHT: usize = 18;
const MARGIN: usize = 16;

/// Watches the rollout to its end, and draws the screen from the middle of it.
pub(super) async fn take(terminal: &Terminal<'_>, file: &Path, patience: Duration) -> Result<()> {
    // `script` gives the plugin a terminal, without which it neither colours nor redraws.
    let command = format!("NO_COLOR= TERM=xterm script --quiet --return --command '{COMMAND}' /dev/null");
    let recording = tokio::time::timeout(patience, terminal.run(&command)).await;
    let recording = recording.with_context(|| format!("{COMMAND} did not end"))??;
    let screens: Vec<_> = recording.split(TO_TOP).skip(1).collect();
    let screen = screens.get(screens.len() / 2).with_context(|| format!("{COMMAND} drew nothing"))?;
    std::fs::write(file, draw(&format!("$ {COMMAND}\n{screen}")))
        .with_context(|| format!("writing {}", file.display()))
}

fn draw(screen: &str) -> String {
    let lines: Vec<_> = screen.lines().map(style_and_text).collect();
    let shown = lines.iter().rposition(|(_, text)| !text.is_empty()).map_or(0, |last| last + 1);
    let columns = lines.iter().map(|(_, text)| text.chars().count()).max().unwrap_or_default();
    let (width, height) = (columns * COLUMN_WIDTH + 2 * MARGIN, shown * LINE_HEIGHT + 2 * MARGIN);
    let mut svg = vec![
        format!(
            r#"<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" viewBox="0 0 {width} {height}">"#
        ),
        r##"<rect width="100%" height="100%" rx="8" fill="#161b22"/>"##.into(),
        r##"<g font-family="Menlo, Consolas, 'DejaVu Sans Mono', monospace" font-size="13" fill="#e6edf3">"##
            .into(),
    ];
    for (row, (style, text)) in (1..).zip(&lines).filter(|(_, (_, text))| !text.is_empty()) {
        let text = text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;");
        let y = MARGIN + row * LINE_HEIGHT - LINE_HEIGHT / 4;
        svg.push(format!(r#"<text x="{MARGIN}" y="{y}" xml:space="preserve"{style}>{text}</text>"#));
    }
    svg.join("\n") + "\n</g>\n</svg>\n"
}

/// The plugin colours whole lines only.
fn style_and_text(line: &str) -> (&'static str, String) {
    let style = STYLES.iter().find(|(escape, _)| line.contains(escape)).map_or("", |(_, style)| style);
    let escapes = STYLES.iter().map(|(escape, _)| *escape).chain(OTHER_ESCAPES);
    let text = escapes.fold(line.to_owned(), |text, escape| text.replace(escape, ""));
    let mut characters: Vec<_> = text.chars().filter(|character| !character.is_control()).collect();
    if characters.len() > COLUMNS {
        characters.truncate(COLUMNS - 1);
        characters.push('…');
    }
    (style, characters.into_iter().collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_screen_keeps_its_colours_and_its_text_stays_text() {
        let svg = draw("\x1b[33m  [##>>--] a<b\x1b[0m\x1b[K\r\n\x1b[J");
        assert!(svg.contains(r##"fill="#e3b341">  [##&gt;&gt;--] a&lt;b</text>"##), "{svg}");
        assert_eq!(svg.matches("<text").count(), 1);
    }
}
