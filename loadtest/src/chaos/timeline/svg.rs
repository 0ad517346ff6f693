//! The timeline as an SVG file. Its parts are drawn from the top down, over one axis of time.

use std::collections::BTreeSet;

use anyhow::Result;
use plotters::coord::Shift;
use plotters::prelude::*;
use plotters::style::text_anchor::{HPos, Pos, VPos};

use super::{Incident, Timeline, Window, spans_ms};
use crate::chaos::clients::ClientLog;

const WIDTH: i32 = 1000;
const LEFT: i32 = 116;
const RIGHT: i32 = WIDTH - 36;
const MARGIN: i32 = 12;
const LINE: i32 = 18;
const DECADE: i32 = 26;
const FONT_SIZE: i32 = 15;
/// The mean width of a character in the widest common sans-serif font, rounded up.
const CHARACTER: i32 = 7;
const PROBLEMS_SHOWN: usize = 4;

/// Neighbouring replies take turns.
const TOKENS: [RGBColor; 2] = [RGBColor(31, 111, 235), RGBColor(110, 168, 254)];
const UNSTREAMED: [RGBColor; 2] = [RGBColor(176, 196, 222), RGBColor(208, 220, 236)];
const STALL: RGBColor = RGBColor(240, 150, 40);
const CONTROL: RGBColor = RGBColor(140, 149, 159);
const RULE: RGBColor = RGBColor(225, 229, 233);
const INK: RGBColor = RGBColor(45, 51, 59);
const GOOD: RGBColor = RGBColor(26, 127, 55);
const BAD: RGBColor = RGBColor(207, 34, 46);

/// The height of the whole is known only at the end, so the shapes are collected first.
enum Shape {
    Box([i32; 2], [i32; 2], RGBColor),
    Text(String, (i32, i32), HPos, RGBColor),
}

struct Canvas<'a> {
    timeline: &'a Timeline,
    shapes: Vec<Shape>,
    /// Where the next part begins.
    top: i32,
}

impl Timeline {
    pub fn svg(&self) -> Result<String> {
        let mut sheet = Canvas { timeline: self, shapes: Vec::new(), top: 0 };
        sheet.verdict();
        let has_labels = sheet.fault_labels();
        if !has_labels {
            sheet.fault_rows();
        }
        let lanes_top = sheet.top;
        self.logs.iter().zip(self.titles()).enumerate().for_each(|(index, (log, title))| {
            sheet.log(log, index, title);
        });
        for (_, time_ms) in self.faults().filter(|_| has_labels) {
            let x = sheet.x(time_ms);
            sheet.fill([x, x + 1], [lanes_top - 4, sheet.top], INK);
        }
        sheet.stalls();
        sheet.axis();
        sheet.legend();

        let mut svg = String::new();
        let canvas = SVGBackend::with_string(&mut svg, (WIDTH as u32, sheet.top as u32)).into_drawing_area();
        canvas.fill(&WHITE)?;
        sheet.shapes.iter().try_for_each(|shape| shape.draw(&canvas))?;
        canvas.present()?;
        drop(canvas);
        Ok(svg)
    }
}

impl Canvas<'_> {
    fn verdict(&mut self) {
        let Timeline { problems, .. } = self.timeline;
        let lines = Vec::from_iter(problems.iter().filter(|line| !line.starts_with("also ")).take(PROBLEMS_SHOWN));
        let bottom = (1 + lines.len() as i32) * LINE + MARGIN;
        if !problems.is_empty() {
            self.fill([0, WIDTH], [0, bottom], BAD);
        }
        self.top = MARGIN / 2;
        for line in [&self.timeline.verdict()].into_iter().chain(lines) {
            let room = ((WIDTH - 2 * MARGIN) / CHARACTER) as usize;
            // XML has no place for control characters, even escaped.
            let mut shown = String::from_iter(line.chars().filter(|c| !c.is_control() && *c < '\u{fffe}').take(room));
            shown.extend((line.chars().count() > room).then_some('…'));
            self.write(shown, MARGIN, HPos::Left, if problems.is_empty() { GOOD } else { WHITE });
            self.top += LINE;
        }
        self.top = bottom + 6;
    }

    /// Names each round above its line, a word in each row. Says whether there was room for that.
    fn fault_labels(&mut self) -> bool {
        let labels = Vec::from_iter(self.rounds().map(|round| {
            let name = round.name().replace("+ ", "+\u{a0}");
            (self.x(round.from_ms), Vec::from_iter(name.split(' ').map(String::from)))
        }));
        let widths = labels.iter().map(|(x, words)| (*x, words.iter().map(|word| width(word)).max().unwrap_or(0)));
        if !have_room(widths) {
            return false;
        }
        let (top, rows) = (self.top, labels.iter().map(|(_, words)| words.len()).max().unwrap_or(0) as i32);
        for (x, words) in labels {
            for (word, row) in words.into_iter().rev().zip(1..) {
                self.top = top + (rows - row) * (LINE - 3);
                self.write(word, x, HPos::Center, INK);
            }
        }
        self.top = top + rows * (LINE - 3) + 10;
        true
    }

    /// A row of ticks for each kind, which has room for any number.
    fn fault_rows(&mut self) {
        for kind in BTreeSet::from_iter(self.timeline.faults().map(|(fault, _)| fault)) {
            self.write(kind.names().0.into(), LEFT - 8, HPos::Right, INK);
            self.fill([LEFT, RIGHT], [self.top + LINE / 2, self.top + LINE / 2 + 1], RULE);
            let times_ms = self.timeline.faults().filter(|&(fault, _)| fault == kind).map(|(_, time_ms)| time_ms);
            let columns = times_ms.map(|time_ms| self.x(time_ms)).collect();
            self.fill_columns(columns, 4, INK);
            self.top += LINE - 2;
        }
        self.top += 8;
    }

    fn log(&mut self, log: &ClientLog, index: usize, title: String) {
        self.write(title, LEFT - 8, HPos::Right, INK);
        let (length_ms, mut columns) = (self.timeline.length_ms(), [BTreeSet::new(), BTreeSet::new()]);
        // Where replies are too short to tell apart, two colours would be mere noise.
        let shades = if log.replies.len() as i32 * 8 < RIGHT - LEFT { 2 } else { 1 };
        for (number, reply) in log.replies.iter().enumerate() {
            let spans = spans_ms(log, reply).filter(|&(from_ms, _)| from_ms < length_ms);
            columns[number % shades].extend(spans.flat_map(|(from_ms, to_ms)| self.x(from_ms)..=self.x(to_ms)));
        }
        for (columns, colour) in columns.into_iter().zip(if log.is_streamed { TOKENS } else { UNSTREAMED }) {
            self.fill_columns(columns, 2, colour);
        }
        let stalls = self.rounds().filter_map(|round| round.stalls.get(index));
        let columns = stalls.flat_map(|stall| self.x(stall.from_ms)..self.x(stall.from_ms + stall.length_ms));
        self.fill_columns(columns.collect(), 2, STALL);
        for marks in Incident::all(log).chunk_by(|a, b| a.0 == b.0) {
            let columns = marks.iter().flat_map(|&(_, time_ms)| self.x(time_ms) - 1..=self.x(time_ms) + 1);
            self.fill_columns(columns.collect(), 0, colour(marks[0].0));
        }
        self.top += LINE + 2;
    }

    /// A dot for each window, on a scale of powers of ten, with its figure if all have room.
    fn stalls(&mut self) {
        let windows = &self.timeline.windows;
        let decades = windows.iter().map(Window::longest_ms).fold(100.0, f64::max).log10().ceil() as i32;
        self.top += 8;
        self.write("Longest wait of any one stream for a token, in ms".into(), LEFT, HPos::Left, INK);
        let bottom = self.top + 2 * LINE + decades * DECADE;
        let y = |time_ms: f64| bottom - (time_ms.max(1.0).log10() * f64::from(DECADE)) as i32;
        for power in 0..=decades {
            let (time_ms, y) = (10_f64.powi(power), bottom - power * DECADE);
            self.top = y - LINE / 2;
            self.write(time_ms.to_string(), LEFT - 8, HPos::Right, INK);
            self.fill([LEFT, RIGHT], [y, y + 1], RULE);
        }
        let dots = Vec::from_iter(windows.iter().map(|window| {
            let (time_ms, colour) = match window.faults.is_empty() {
                true => ((window.from_ms + window.to_ms) / 2.0, CONTROL),
                false => (window.from_ms, STALL),
            };
            (self.x(time_ms), y(window.longest_ms()), format!("{:.0}", window.longest_ms()), colour)
        }));
        let has_figures = have_room(dots.iter().map(|(x, _, figure, _)| (*x, width(figure))));
        let radius = if has_figures { 3 } else { 1 };
        for (x, y, figure, colour) in dots {
            self.fill([x - radius, x + radius + 1], [y - radius, y + radius + 1], colour);
            if has_figures {
                self.top = y - LINE - 3;
                self.write(figure, x, HPos::Center, INK);
            }
        }
        self.top = bottom + 8;
    }

    fn axis(&mut self) {
        let top = self.top;
        self.fill([LEFT, RIGHT + 1], [top, top + 1], INK);
        self.top += 5;
        for (time_ms, label) in self.timeline.ticks(12) {
            let x = self.x(time_ms);
            self.fill([x, x + 1], [top, top + 5], INK);
            self.write(label, x, HPos::Center, INK);
        }
        self.top += LINE + 8;
    }

    fn legend(&mut self) {
        let mishaps =
            BTreeSet::from_iter(self.timeline.logs.iter().flat_map(Incident::all).map(|(incident, _)| incident));
        let keys = [
            ("tokens", TOKENS[0]),
            ("waiting for a whole reply", UNSTREAMED[0]),
            ("longest wait after a fault", STALL),
            ("the same with no fault", CONTROL),
        ];
        let mut x = LEFT;
        for (name, colour) in keys.into_iter().chain(mishaps.into_iter().map(|kind| (kind.names().0, colour(kind)))) {
            if x + 18 + width(name) > WIDTH {
                (x, self.top) = (LEFT, self.top + LINE);
            }
            self.fill([x, x + 12], [self.top + 3, self.top + 15], colour);
            self.write(name.into(), x + 18, HPos::Left, INK);
            x += 32 + width(name);
        }
        self.top += LINE + MARGIN;
    }

    fn rounds(&self) -> impl Iterator<Item = &Window> {
        self.timeline.windows.iter().filter(|window| !window.faults.is_empty())
    }

    fn x(&self, time_ms: f64) -> i32 {
        LEFT + ((time_ms / self.timeline.length_ms()).min(1.0) * f64::from(RIGHT - LEFT)) as i32
    }

    fn fill(&mut self, across: [i32; 2], down: [i32; 2], colour: RGBColor) {
        self.shapes.push(Shape::Box(across, down, colour));
    }

    /// In the present row.
    fn fill_columns(&mut self, columns: BTreeSet<i32>, inset: i32, colour: RGBColor) {
        for run in Vec::from_iter(columns).chunk_by(|left, right| left + 1 == *right) {
            self.fill([run[0], run[0] + run.len() as i32], [self.top + inset, self.top + LINE - inset], colour);
        }
    }

    /// In the present row.
    fn write(&mut self, text: String, x: i32, side: HPos, colour: RGBColor) {
        self.shapes.push(Shape::Text(text, (x, self.top + LINE / 2), side, colour));
    }
}

impl Shape {
    fn draw(&self, canvas: &DrawingArea<SVGBackend, Shift>) -> Result<()> {
        match self {
            Self::Box([left, right], [top, bottom], colour) => {
                canvas.draw(&Rectangle::new([(*left, *top), (*right, *bottom)], colour.filled()))?;
            }
            Self::Text(text, at, side, colour) => {
                let font = ("sans-serif", FONT_SIZE).into_font().color(colour);
                canvas.draw_text(text, &font.pos(Pos::new(*side, VPos::Center)), *at)?;
            }
        }
        Ok(())
    }
}

fn colour(incident: Incident) -> RGBColor {
    match incident {
        Incident::Drained => RGBColor(130, 80, 223),
        Incident::Failed => BLACK,
        Incident::Wrong => BAD,
    }
}

fn width(text: &str) -> i32 {
    text.chars().count() as i32 * CHARACTER
}

/// Whether labels with these middles and widths, from left to right, stay apart and on the canvas.
fn have_room(labels: impl Iterator<Item = (i32, i32)>) -> bool {
    let mut edge = 0;
    for (x, width) in labels {
        if x - width / 2 < edge + 6 {
            return false;
        }
        edge = x + width / 2;
    }
    edge <= WIDTH
}
