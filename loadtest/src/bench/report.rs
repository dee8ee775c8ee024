//! Results, as Markdown and as JSON.

use std::{collections::BTreeMap, fmt, fs, path::PathBuf, process::ExitCode};

use serde::Serialize;

use super::{chart::Chart, samples::Samples};
use crate::error::{Error, Result};

#[derive(clap::Args)]
pub struct OutputArgs {
    /// Also write the results, with every round's figures, as JSON
    #[arg(long, value_name = "FILE")]
    json: Option<PathBuf>,
    /// Also write the first chart as SVG
    #[arg(long, value_name = "FILE")]
    svg: Option<PathBuf>,
}

#[derive(Serialize)]
pub struct Report {
    setup: Vec<String>,
    sections: Vec<Section>,
}

#[derive(Default, Serialize)]
pub struct Section {
    title: String,
    note: String,
    /// The first row names the columns.
    table: Vec<Vec<String>>,
    samples: BTreeMap<String, Samples>,
    /// Why the section has no figures.
    error: Option<String>,
    #[serde(skip)]
    pub chart: Option<Chart>,
    /// A chart that has no form as text.
    #[serde(skip)]
    pub svg: Option<String>,
}

impl Section {
    pub fn new(title: &str, note: impl Into<String>, columns: &[&str]) -> Self {
        Self {
            title: title.into(),
            note: note.into(),
            table: vec![columns.iter().map(|name| name.to_string()).collect()],
            ..Self::default()
        }
    }

    pub fn failed(title: &str, error: &Error) -> Self {
        Self {
            title: title.into(),
            error: Some(error.to_string()),
            ..Self::default()
        }
    }

    pub fn text_row(&mut self, cells: Vec<String>) {
        self.table.push(cells);
    }

    /// A row of figures, one for each column after the first.
    pub fn row(&mut self, name: &str, cells: &[Cell]) {
        let mut row = vec![name.to_owned()];
        for (cell, column) in cells.iter().zip(&self.table[0][1..]) {
            let (Cell::Spread(samples, _) | Cell::Median(samples, _)) = *cell;
            let key = format!("{name}: {column}");
            self.samples.insert(key, samples.clone());
            row.push(match *cell {
                Cell::Spread(_, decimals) => samples.spread(decimals),
                Cell::Median(_, decimals) => format!("{:.decimals$}", samples.median()),
            });
        }
        self.table.push(row);
    }

    /// Figures for the JSON alone.
    pub fn keep(&mut self, name: &str, samples: Samples) {
        self.samples.insert(name.into(), samples);
    }
}

/// Samples, and how many decimals to show.
#[derive(Clone, Copy)]
pub enum Cell<'a> {
    Spread(&'a Samples, usize),
    Median(&'a Samples, usize),
}

impl Report {
    /// Sections are printed as they come, so an interrupted run keeps what it has.
    pub fn begin(setup: Vec<String>) -> Self {
        for line in &setup {
            println!("- {line}");
        }
        let sections = Vec::new();
        Self { setup, sections }
    }

    pub fn add(&mut self, section: Section) {
        print!("{section}");
        self.sections.push(section);
    }

    pub fn finish(self, output: &OutputArgs) -> Result<ExitCode> {
        if let Some(path) = &output.json {
            let json = serde_json::to_string_pretty(&self).expect("every key is a string");
            fs::write(path, json + "\n").map_err(Error::in_file(path))?;
        }
        if let Some(path) = &output.svg {
            let svg = |section: &Section| {
                section
                    .chart
                    .as_ref()
                    .map(Chart::svg)
                    .or(section.svg.clone())
            };
            match self.sections.iter().find_map(svg) {
                Some(svg) => fs::write(path, svg).map_err(Error::in_file(path))?,
                None => eprintln!("warning: this run has no chart to write as SVG"),
            }
        }
        let broken = self.sections.iter().any(|section| section.error.is_some());
        Ok(u8::from(broken).into())
    }
}

impl fmt::Display for Section {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "\n### {}\n", self.title)?;
        if let Some(error) = &self.error {
            return writeln!(f, "Not measured:\n\n```text\n{error}\n```");
        }
        if !self.note.is_empty() {
            writeln!(f, "{}\n", self.note)?;
        }
        let width = |column: usize| {
            let cells = self.table.iter().filter_map(|row| row.get(column));
            cells.map(|cell| cell.chars().count()).fold(3, usize::max)
        };
        let widths: Vec<_> = (0..self.table[0].len()).map(width).collect();
        let rule: Vec<_> = widths.iter().map(|&width| "-".repeat(width)).collect();
        for row in [&self.table[0], &rule].into_iter().chain(&self.table[1..]) {
            for (cell, &width) in row.iter().zip(&widths) {
                write!(f, "| {cell:width$} ")?;
            }
            writeln!(f, "|")?;
        }
        match &self.chart {
            Some(chart) => writeln!(f, "\n```text\n{chart}```"),
            None => Ok(()),
        }
    }
}
