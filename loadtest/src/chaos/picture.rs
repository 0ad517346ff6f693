//! The timeline of a run: a lane of tokens for each stream, the faults, and the silence that followed each.

use std::collections::BTreeSet;

use anyhow::Result;
use plotters::prelude::*;
use plotters::style::text_anchor::{HPos, Pos, VPos};

use super::Strike;

const WIDTH: i32 = 1000;
const MARGINS: (i32, i32) = (72, 56);
const LANES_TOP: i32 = 64;
const LANE_HEIGHT: i32 = 20;
/// More faults than this get no labels.
const LABELS_MAX: usize = 24;
/// Neighbouring replies take turns.
const REPLY_COLOURS: [RGBColor; 2] = [RGBColor(31, 111, 235), RGBColor(110, 168, 254)];
const FAULT_COLOUR: RGBColor = RGBColor(207, 34, 46);
const SILENCE_COLOUR: RGBColor = RGBColor(255, 223, 200);
const TEXT_COLOUR: RGBColor = RGBColor(60, 66, 74);

pub struct Picture {
    /// For each stream and each of its replies, when each piece of text came.
    pub(super) lanes: Vec<Vec<Vec<f64>>>,
    pub(super) faults: Vec<Strike>,
    pub(super) length_ms: f64,
}

impl Picture {
    pub fn text(&self, columns: usize) -> String {
        let row = |title: &str, marks: &mut dyn Iterator<Item = (f64, char)>| {
            let mut cells = vec![' '; columns];
            marks
                .filter_map(|(time, mark)| Some((self.column(time, columns)?, mark)))
                .for_each(|(at, mark)| cells[at] = mark);
            format!("{title:10}{}\n", String::from_iter(cells).trim_end())
        };
        let mut text = row("faults", &mut self.faults.iter().map(|strike| (strike.at_ms, strike.fault.names().1)));
        for (replies, number) in self.lanes.iter().zip(1..) {
            text += &row(&format!("stream {number}"), &mut replies.iter().flatten().map(|&time| (time, '━')));
        }
        text + &format!("{:10}0 s{:>width$.1} s\n", "", self.length_ms / 1000.0, width = columns - 5)
    }

    pub fn svg(&self) -> Result<String> {
        let (mut svg, bottom) = (String::new(), LANES_TOP + self.lanes.len() as i32 * LANE_HEIGHT);
        let canvas = SVGBackend::with_string(&mut svg, (WIDTH as u32, bottom as u32 + 56)).into_drawing_area();
        let columns = WIDTH - MARGINS.0 - MARGINS.1;
        let x = |time_ms: f64| MARGINS.0 + (time_ms / self.length_ms * f64::from(columns)) as i32;
        let fill = |from, to, colour: RGBColor| canvas.draw(&Rectangle::new([from, to], colour.filled()));
        let write = |text: &str, at, side, colour: RGBColor| {
            canvas.draw_text(text, &("sans-serif", 15).into_font().color(&colour).pos(Pos::new(side, VPos::Center)), at)
        };
        canvas.fill(&WHITE)?;
        for &Strike { silence_from_ms, silence_ms, .. } in &self.faults {
            fill((x(silence_from_ms), LANES_TOP), (x(silence_from_ms + silence_ms), bottom), SILENCE_COLOUR)?;
        }
        for (replies, lane) in self.lanes.iter().zip(0..) {
            let top = LANES_TOP + lane * LANE_HEIGHT;
            write(&format!("stream {}", lane + 1), (MARGINS.0 - 8, top + LANE_HEIGHT / 2), HPos::Right, TEXT_COLOUR)?;
            for (times, &colour) in replies.iter().zip(REPLY_COLOURS.iter().cycle()) {
                let pixels =
                    BTreeSet::from_iter(times.iter().filter(|&&time| time < self.length_ms).map(|&time| x(time)));
                for run in Vec::from_iter(pixels).chunk_by(|left, right| left + 1 == *right) {
                    fill((run[0], top + 3), (run[0] + run.len() as i32, top + LANE_HEIGHT - 3), colour)?;
                }
            }
        }
        for (strike, index) in self.faults.iter().zip(0..) {
            let (at, label_top) = (x(strike.at_ms), 12 + index % 3 * 16);
            fill((at, label_top + 8), (at + 1, bottom), FAULT_COLOUR)?;
            if self.faults.len() <= LABELS_MAX {
                write(strike.fault.names().0, (at, label_top), HPos::Center, FAULT_COLOUR)?;
                write(&format!("{:.0} ms", strike.silence_ms), (at, bottom + 12), HPos::Center, TEXT_COLOUR)?;
            }
        }
        let caption = format!(
            "{:.1} seconds. Blue marks are tokens. Shading, and its figure, is the longest silence after a fault.",
            self.length_ms / 1000.0
        );
        write(&caption, (MARGINS.0, bottom + 40), HPos::Left, TEXT_COLOUR)?;
        canvas.present()?;
        drop(canvas);
        Ok(svg)
    }

    fn column(&self, time_ms: f64, columns: usize) -> Option<usize> {
        Some((time_ms / self.length_ms * columns as f64) as usize).filter(|&column| column < columns)
    }
}
