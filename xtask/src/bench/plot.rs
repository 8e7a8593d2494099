//! Nodes upgraded over time, as SVG.

use std::time::Duration;

const WIDTH: f64 = 720.0;
const HEIGHT: f64 = 400.0;
const MARGIN: f64 = 60.0;
/// More steps than this cannot be told apart.
const MOST_STEPS: usize = 300;

/// When each node was finished, in order.
pub(super) struct Curves {
    pub(super) operator: Vec<Duration>,
    pub(super) floor: Vec<Duration>,
}

/// Runs from 0 to a round number, in round steps.
struct Axis {
    step: f64,
    steps: u32,
}

impl Axis {
    fn up_to(most: f64) -> Self {
        let magnitude = 10_f64.powf((most / 6.0).log10().floor());
        let mut candidates = [1.0, 2.0, 5.0].into_iter().map(|factor| factor * magnitude);
        let step = candidates.find(|step| most / step <= 6.0).unwrap_or(10.0 * magnitude).max(1.0);
        Self { step, steps: (most / step).ceil() as u32 }
    }

    fn ticks(&self) -> impl Iterator<Item = f64> {
        (0..=self.steps).map(|index| f64::from(index) * self.step)
    }

    fn share(&self, value: f64) -> f64 {
        value / (self.step * f64::from(self.steps))
    }
}

pub(super) fn draw(title: &str, curves: &Curves) -> String {
    let end = |times: &[Duration]| times.last().map_or(0.0, Duration::as_secs_f64);
    let seconds = Axis::up_to(end(&curves.operator).max(end(&curves.floor)));
    let nodes = Axis::up_to(curves.floor.len() as f64);
    let (right, bottom) = (WIDTH - MARGIN / 2.0, HEIGHT - MARGIN);
    let x = |value| MARGIN + seconds.share(value) * (right - MARGIN);
    let y = |value| bottom - nodes.share(value) * (bottom - MARGIN);
    let text = |x: f64, y: f64, anchor: &str, colour: &str, text: &str| {
        format!(r#"<text x="{x:.1}" y="{y:.1}" text-anchor="{anchor}" fill="{colour}">{text}</text>"#)
    };

    let mut parts = vec![
        format!(
            r#"<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {HEIGHT}" font-family="sans-serif" font-size="14">"#
        ),
        format!(r#"<rect width="{WIDTH}" height="{HEIGHT}" fill="white"/>"#),
        text(MARGIN, MARGIN / 2.0, "start", "black", &format!("Nodes upgraded: {title}")),
        text((MARGIN + right) / 2.0, HEIGHT - 14.0, "middle", "dimgray", "seconds"),
    ];
    for tick in nodes.ticks() {
        parts.push(format!(r#"<path d="M{MARGIN} {:.1}H{right}" stroke="gainsboro"/>"#, y(tick)));
        parts.push(text(MARGIN - 8.0, y(tick) + 5.0, "end", "dimgray", &tick.to_string()));
    }
    parts.extend(
        seconds.ticks().map(|tick| text(x(tick), bottom + 20.0, "middle", "dimgray", &tick.to_string())),
    );
    for (name, times, colour, row) in
        [("floor", &curves.floor, "dimgray", 2.0), ("operator", &curves.operator, "#0969da", 1.0)]
    {
        let (mut path, mut count) = (format!("M{MARGIN} {bottom}"), 0);
        for step in times.chunks(times.len().div_ceil(MOST_STEPS).max(1)) {
            count += step.len();
            path += &format!("H{:.1}V{:.1}", x(end(step)), y(count as f64));
        }
        parts.push(format!(r#"<path d="{path}" fill="none" stroke="{colour}" stroke-width="2"/>"#));
        parts.push(text(
            right,
            bottom - 20.0 * row + 8.0,
            "end",
            colour,
            &format!("{name}: {:.1} s", end(times)),
        ));
    }
    parts.join("\n") + "\n</svg>\n"
}
