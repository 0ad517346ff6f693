//! Draws plots as SVG. No name from outside goes into one: the page writes the legends, and escapes them.

use anyhow::Result;
use plotters::prelude::*;

/// Okabe and Ito's, which stay distinct for colour-blind readers.
pub const COLOURS: [RGBColor; 7] = [
    RGBColor(0, 114, 178),
    RGBColor(213, 94, 0),
    RGBColor(0, 158, 115),
    RGBColor(204, 121, 167),
    RGBColor(230, 159, 0),
    RGBColor(86, 180, 233),
    RGBColor(0, 0, 0),
];

pub struct Plot {
    pub title: &'static str,
    /// The axes' labels, across and up.
    pub axes: [&'static str; 2],
    pub is_scatter: bool,
    pub series: Vec<Series>,
}

pub struct Series {
    pub name: String,
    pub points: Vec<(f64, f64)>,
}

impl Plot {
    pub fn svg(&self) -> Result<String> {
        let points = || self.series.iter().flat_map(|series| &series.points);
        // An axis needs some length, even if every value is 0.
        let across = points().map(|point| point.0).fold(1e-3, f64::max);
        let up = points().map(|point| point.1).fold(1e-3, f64::max);

        let mut svg = String::new();
        {
            let area = SVGBackend::with_string(&mut svg, (540, 300)).into_drawing_area();
            let mut chart = ChartBuilder::on(&area)
                .margin(12)
                .margin_right(24)
                .x_label_area_size(40)
                .y_label_area_size(64)
                .build_cartesian_2d(0.0..across * 1.01, 0.0..up * 1.05)?;
            let label = |value: &f64| ((value * 1e6).round() / 1e6).to_string();
            let mut mesh = chart.configure_mesh();
            mesh.x_desc(self.axes[0]).x_labels(8).x_label_formatter(&label);
            mesh.y_desc(self.axes[1]).y_labels(7).y_label_formatter(&label);
            mesh.label_style(("sans-serif", 15)).max_light_lines(0).bold_line_style(BLACK.mix(0.1)).draw()?;
            for (series, colour) in self.series.iter().zip(COLOURS.iter().cycle()) {
                let points = series.points.iter().copied();
                if self.is_scatter {
                    chart.draw_series(points.map(|point| Circle::new(point, 2, colour.mix(0.7).filled())))?;
                } else {
                    chart.draw_series(LineSeries::new(points, colour.stroke_width(2)))?;
                }
            }
            area.present()?;
        }
        Ok(svg)
    }
}
