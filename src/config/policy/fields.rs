//! Typed reading of a document's fields.
//!
//! A method that returns `None` for a field that is there has reported why, so a reader carries
//! on and one run shows every mistake. A null counts as absent, as in Kubernetes.

use std::cell::{Cell, RefCell};
use std::fmt::Display;
use std::ops::RangeInclusive;

use aws_lc_rs::digest::{SHA256, digest};

use super::document::{Node, Value};
use super::findings::{Findings, closest, quote};

const MAX_NAME_BYTES: usize = 253;

/// Collects the findings for one file or object.
pub struct Report<'a> {
    source: &'a str,
    findings: RefCell<Findings>,
    generated_names: Cell<usize>,
}

impl<'a> Report<'a> {
    pub fn new(source: &'a str) -> Self {
        Report {
            source,
            findings: RefCell::default(),
            generated_names: Cell::new(0),
        }
    }

    pub fn root(&'a self, node: &'a Node) -> Field<'a> {
        Field {
            report: self,
            parent: None,
            step: Step::Root,
            line: node.line,
            node,
        }
    }

    pub fn place(&self, line: usize) -> String {
        match line {
            0 => self.source.to_owned(),
            _ => format!("{}:{line}", self.source),
        }
    }

    pub fn error(&self, line: usize, message: impl Display) {
        self.findings
            .borrow_mut()
            .errors
            .push(format!("{}: {message}", self.place(line)));
    }

    pub fn error_count(&self) -> usize {
        self.findings.borrow().errors.len()
    }

    pub fn finish(self) -> Findings {
        self.findings.into_inner()
    }
}

#[derive(Clone, Copy)]
pub struct Field<'a> {
    pub report: &'a Report<'a>,
    pub node: &'a Node,
    parent: Option<&'a Field<'a>>,
    step: Step<'a>,
    line: usize,
}

#[derive(Clone, Copy)]
enum Step<'a> {
    Root,
    Key(&'a str),
    Index(usize),
}

impl<'a> Field<'a> {
    pub fn place(&self) -> String {
        self.report.place(self.line)
    }

    /// For `metadata`: `name` or, without one, a name from `generateName`. Unlike Kubernetes's,
    /// the suffix is the same each time the file is read, so that a reload renames nothing.
    pub fn object_name(
        &self,
        example: &str,
        check: impl Fn(Field<'_>, &str) -> Option<String>,
    ) -> Option<String> {
        let filled = |key| self.get(key).filter(|it| it.node.text() != Some(""));
        let (None, Some(field)) = (filled("name"), filled("generateName")) else {
            let field = self.require("name", example)?;
            return check(field, field.name()?);
        };
        let (source, count) = (self.report.source, &self.report.generated_names);
        let seed = format!("{source} {}", count.replace(count.get() + 1));
        let suffix = hex::encode(&digest(&SHA256, seed.as_bytes()).as_ref()[..4]);
        // A fleet's name is a label's value, of up to 63 characters.
        let prefix: String = field.name()?.chars().take(63 - suffix.len()).collect();
        let name = prefix + &suffix;
        field.note(format_args!("the object is named {}", quote(&name)));
        check(field, &name)
    }

    pub fn key(&self) -> &'a str {
        match self.step {
            Step::Key(key) => key,
            _ => "",
        }
    }

    fn path(&self) -> String {
        let parent = self.parent.map(Field::path).unwrap_or_default();
        match self.step {
            Step::Root => parent,
            Step::Index(index) => format!("{parent}[{index}]"),
            Step::Key(key)
                if key.len() > 40 || !key.bytes().all(|byte| byte.is_ascii_alphanumeric()) =>
            {
                format!("{parent}[{}]", quote(key))
            }
            Step::Key(key) if parent.is_empty() => key.to_owned(),
            Step::Key(key) => format!("{parent}.{key}"),
        }
    }

    fn say(&self, message: impl Display) -> String {
        match self.step {
            Step::Root => format!("{}: {message}", self.place()),
            _ => format!("{}: {}: {message}", self.place(), self.path()),
        }
    }

    pub fn error(&self, message: impl Display) {
        self.report
            .findings
            .borrow_mut()
            .errors
            .push(self.say(message));
    }

    pub fn warn(&self, message: impl Display) {
        self.report
            .findings
            .borrow_mut()
            .warnings
            .push(self.say(message));
    }

    pub fn note(&self, message: impl Display) {
        self.report
            .findings
            .borrow_mut()
            .notes
            .push(self.say(message));
    }

    pub fn refuse<T>(&self, message: impl Display) -> Option<T> {
        self.error(message);
        None
    }

    /// Every member of a map, null ones too.
    pub fn members(&self) -> impl Iterator<Item = Field<'_>> {
        self.node.entries().iter().map(|entry| Field {
            report: self.report,
            node: &entry.node,
            parent: Some(self),
            step: Step::Key(&entry.key),
            line: entry.line,
        })
    }

    pub fn get(&self, key: &str) -> Option<Field<'_>> {
        self.members()
            .find(|member| member.key() == key && !member.node.is_null())
    }

    /// Reports the key if it is missing, unless a misspelling of it is there, which has its own and
    /// better message.
    pub fn require(&self, key: &str, example: &str) -> Option<Field<'_>> {
        let found = self.get(key);
        let misspelt = || {
            self.members()
                .any(|member| member.key() != key && closest(member.key(), &[key]).is_some())
        };
        if found.is_none() && !(self.report.error_count() > 0 && misspelt()) {
            let missing = Field {
                parent: Some(self),
                step: Step::Key(key),
                ..*self
            };
            missing.error(format_args!("missing; add it, as in {key}: {example}"));
        }
        found
    }

    pub fn map(self) -> Option<Self> {
        match self.node.value {
            Value::Map(_) => Some(self),
            _ => self.refuse("must be a map of key: value lines; check the indentation and the space after each colon"),
        }
    }

    /// A map with no key but these. `homes` names the right parent for keys that belong elsewhere.
    pub fn map_of(self, known: &[&str], homes: &[(&str, &[&str])]) -> Option<Self> {
        self.map()?;
        for member in self
            .members()
            .filter(|member| !known.contains(&member.key()))
        {
            let advice = advise(member.key(), known, homes)
                .unwrap_or_else(|| format!("the keys here are {}", known.join(", ")));
            member.error(format_args!("unknown key; {advice}"));
        }
        Some(self)
    }

    pub fn items(&self) -> Option<impl Iterator<Item = Field<'_>>> {
        let Value::List(items) = &self.node.value else {
            return self.refuse("must be a list; put the value in square brackets");
        };
        Some(items.iter().enumerate().map(|(index, node)| Field {
            report: self.report,
            node,
            parent: Some(self),
            step: Step::Index(index),
            line: node.line,
        }))
    }

    pub fn text(&self) -> Option<&'a str> {
        match &self.node.value {
            Value::Null => Some(""),
            Value::Scalar { text, .. } if text.contains(char::REPLACEMENT_CHARACTER) => {
                self.refuse("holds bytes that are not text; save the file as UTF-8")
            }
            Value::Scalar { text, .. } => Some(text),
            _ => self.refuse("must be text; put the value in quotes"),
        }
    }

    /// Trimmed text that is fit for a log line, a header and a metric label. It may be blank.
    pub fn short_text(&self) -> Option<&'a str> {
        let text = self.text()?.trim();
        let is_invisible = |c: char| {
            c.is_control()
                || matches!(c, '\u{200b}'..='\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2060}' | '\u{feff}')
        };
        if text.len() > MAX_NAME_BYTES {
            self.refuse(format_args!(
                "too long; the limit is {MAX_NAME_BYTES} bytes"
            ))
        } else if text.contains(is_invisible) {
            self.refuse(format_args!(
                "{} holds an invisible character; type it again",
                quote(text)
            ))
        } else if text.contains(['\u{2018}', '\u{2019}', '\u{201c}', '\u{201d}']) {
            self.refuse(format_args!(
                "{} holds curly quotes; use straight ones",
                quote(text)
            ))
        } else {
            Some(text)
        }
    }

    pub fn name(&self) -> Option<&'a str> {
        match self.short_text()? {
            "" => self.refuse("must not be blank"),
            name => Some(name),
        }
    }

    /// Quoted numbers and `100.0` are fine.
    pub fn whole_number(&self, range: RangeInclusive<u32>) -> Option<u32> {
        let text = self.node.text().unwrap_or_default().trim();
        let digits = text
            .strip_suffix(".0")
            .or(text.strip_suffix(".00"))
            .unwrap_or(text);
        match digits.parse::<u32>() {
            Ok(number) if number > 7 && digits.starts_with('0') => self.refuse(format_args!(
                "{} is ambiguous, as kubectl reads a leading zero as octal; write {number}",
                quote(text)
            )),
            Ok(number) if range.contains(&number) => Some(number),
            _ => self.refuse(format_args!(
                "{} is not a whole number from {} to {}",
                quote(text),
                range.start(),
                range.end()
            )),
        }
    }

    pub fn boolean(&self) -> Option<bool> {
        match self.text()?.trim().to_ascii_lowercase().as_str() {
            "true" | "yes" | "on" | "1" => Some(true),
            "false" | "no" | "off" | "0" => Some(false),
            other => self.refuse(format_args!(
                "{} is neither \"true\" nor \"false\"",
                quote(other)
            )),
        }
    }
}

/// What the writer of an unknown key probably meant.
pub fn advise(key: &str, known: &[&str], homes: &[(&str, &[&str])]) -> Option<String> {
    if let Some(meant) = closest(key, known) {
        return Some(format!("did you mean {meant}?"));
    }
    homes.iter().find_map(|(home, keys)| {
        closest(key, keys).map(|meant| format!("{meant} belongs under {home}"))
    })
}
