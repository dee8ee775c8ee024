//! A bar chart, for a terminal and as SVG. Bars start at zero.

use std::fmt;

const TEXT_BAR: f64 = 48.0;
const SVG_LABELS: f64 = 200.0;
const SVG_BAR: f64 = 420.0;
const SVG_ROW: usize = 28;

/// Titles and labels are this crate's own text and hold no markup.
pub struct Chart {
    pub title: &'static str,
    pub bars: Vec<Bar>,
}

pub struct Bar {
    pub label: String,
    pub value: f64,
    /// Drawn in colour, not grey.
    pub ours: bool,
}

impl Chart {
    fn fraction(&self, bar: &Bar) -> f64 {
        let values = self.bars.iter().map(|bar| bar.value);
        bar.value / values.fold(f64::MIN_POSITIVE, f64::max)
    }

    pub fn svg(&self) -> String {
        let (title, height) = (self.title, 52 + SVG_ROW * self.bars.len());
        let row = |(index, bar): (usize, &Bar)| {
            let (Bar { label, value, .. }, top) = (bar, 44 + SVG_ROW * index);
            let width = SVG_BAR * self.fraction(bar);
            let fill = if bar.ours { "#0969da" } else { "#8c959f" };
            let (line, label_end, end) = (top + 15, SVG_LABELS - 8.0, SVG_LABELS + width + 6.0);
            format!(
                r#"<text x="{label_end}" y="{line}" text-anchor="end">{label}</text>
<rect x="{SVG_LABELS}" y="{top}" width="{width:.1}" height="20" fill="{fill}"/>
<text x="{end:.1}" y="{line}">{value:.1}</text>
"#
            )
        };
        let rows: String = self.bars.iter().enumerate().map(row).collect();
        format!(
            r##"<svg xmlns="http://www.w3.org/2000/svg" role="img" width="690" height="{height}" font-family="sans-serif" font-size="14" fill="#1f2328">
<title>{title}</title>
<rect width="100%" height="100%" fill="#ffffff"/>
<text x="12" y="26" font-weight="bold">{title}</text>
{rows}</svg>
"##
        )
    }
}

impl fmt::Display for Chart {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{}", self.title)?;
        let labels = self.bars.iter().map(|bar| bar.label.chars().count());
        let width = labels.max().unwrap_or(0);
        for bar in &self.bars {
            let blocks = "█".repeat((TEXT_BAR * self.fraction(bar)).round() as usize);
            writeln!(f, "{:>width$} {blocks} {:.1}", bar.label, bar.value)?;
        }
        Ok(())
    }
}
