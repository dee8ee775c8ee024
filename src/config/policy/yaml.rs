//! Text to documents. JSON is read as the YAML it also is, so both get line numbers.
//!
//! An alias is charged its full expanded size the moment it is met, so whatever walks the result
//! does work proportional to the file, and an alias bomb is refused without being expanded.

use std::borrow::Cow;
use std::rc::Rc;

use foldhash::{HashMap, HashSet};
use serde::de::IgnoredAny;
use serde_saphyr::granit_parser::{self, Event, Parser, ScalarStyle};

use super::document::{Entry, Node, Value};
use super::findings::quote;

pub const MAX_FILE_BYTES: u64 = 64 << 20;
const MAX_DEPTH: usize = 64;
const MAX_EXPANSION_FACTOR: usize = 256;
const MAX_EXPANDED_BYTES: usize = 128 << 20;
/// Each value counts for this many bytes towards the file's expanded size, besides its text.
const NODE_BYTES: usize = 32;

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("line {line}: {message}")]
pub struct SyntaxError {
    pub line: usize,
    pub message: String,
}

fn refuse<T>(line: usize, message: impl Into<String>) -> Result<T, SyntaxError> {
    Err(SyntaxError {
        line,
        message: message.into(),
    })
}

/// UTF-8, or UTF-16 with a byte order mark. Bytes that are neither become U+FFFD, which is
/// harmless in a comment and refused in a name.
pub fn decode_text(bytes: &[u8]) -> Cow<'_, str> {
    encoding_rs::UTF_8.decode(bytes).0
}

pub fn read_documents(text: &str) -> Result<Vec<Node>, SyntaxError> {
    let mut builder = Builder {
        limit: MAX_EXPANDED_BYTES.min((text.len() + 1).saturating_mul(MAX_EXPANSION_FACTOR)),
        ..Builder::default()
    };
    let mut lines_before = 0;
    for part in json_stream(text).unwrap_or_else(|| vec![text]) {
        let options = granit_parser::options! { emit_comments: false };
        for event in Parser::new_from_str_with_options(part, options) {
            match event {
                Ok((event, span)) => builder.take(event, lines_before + span.start.line())?,
                Err(error) => {
                    let line = error.marker().line();
                    // The parser often notices a slip only on the line after it.
                    let nearby = [1, 2].map(|back| part.lines().nth(line.saturating_sub(back)));
                    let hint = nearby.into_iter().flatten().find_map(hint);
                    let hint = hint.map(|hint| format!("; {hint}")).unwrap_or_default();
                    return refuse(
                        lines_before + line,
                        format!("not valid YAML or JSON: {}{hint}", error.info()),
                    );
                }
            }
        }
        lines_before += part.matches('\n').count();
    }
    Ok(builder.documents)
}

/// JSON objects one after another, as `jq '.items[]'` writes and kubectl reads, are not YAML.
fn json_stream(text: &str) -> Option<Vec<&str>> {
    if !text.trim_start().starts_with('{') {
        return None;
    }
    let mut stream = serde_json::Deserializer::from_str(text).into_iter::<IgnoredAny>();
    let (mut parts, mut start) = (Vec::new(), 0);
    while stream.next().transpose().ok()?.is_some() {
        parts.push(&text[start..stream.byte_offset()]);
        start = stream.byte_offset();
    }
    Some(parts)
}

/// The likely cause, for a line that does not parse as it was meant to.
pub(super) fn hint(line: &str) -> Option<&'static str> {
    let line = line.trim_start_matches(' ');
    let starts = |starts: &[&str]| starts.iter().any(|start| line.starts_with(start));
    Some(if starts(&["<<<<<<<", "======="]) {
        "resolve the merge conflict"
    } else if starts(&["\t"]) {
        "indent with spaces, not tabs"
    } else if starts(&["```"]) {
        "remove the Markdown fence"
    } else if starts(&["//", "/*"]) {
        "a comment starts with #"
    } else if line.contains('\u{a0}') {
        "replace the no-break space with a plain one"
    } else if line.contains("{{") {
        "render the template first"
    } else if line.contains("- [") || line.contains("[[") {
        "put an IPv6 address in quotes"
    } else {
        return None;
    })
}

#[derive(Default)]
struct Builder {
    documents: Vec<Node>,
    open: Vec<Open>,
    anchors: HashMap<usize, Measured>,
    spent: usize,
    limit: usize,
}

/// A collection whose end has not come yet. A map's children alternate between key and value.
struct Open {
    line: usize,
    anchor: usize,
    spent_before: usize,
    height: usize,
    children: Vec<Node>,
}

/// A node with its size and nesting, aliases expanded.
#[derive(Clone)]
struct Measured {
    node: Node,
    size: usize,
    height: usize,
}

impl Builder {
    fn take(&mut self, event: Event<'_>, line: usize) -> Result<(), SyntaxError> {
        match event {
            Event::Scalar {
                value,
                style,
                anchor_id,
                tag,
                ..
            } => {
                let quoted = !matches!(style, ScalarStyle::Plain { .. })
                    || tag.is_some_and(|tag| tag.is_yaml_core_schema_tag("str"));
                let size = NODE_BYTES + value.len();
                self.spend(size, 0, line)?;
                let value = match &*value {
                    "" | "~" | "null" | "Null" | "NULL" if !quoted => Value::Null,
                    text => Value::Scalar {
                        text: text.into(),
                        quoted,
                    },
                };
                self.place(
                    Measured {
                        node: Node { line, value },
                        size,
                        height: 0,
                    },
                    anchor_id,
                );
            }
            Event::Alias { anchor_id, .. } => {
                let Some(target) = self.anchors.get(&anchor_id).cloned() else {
                    return refuse(line, "an alias cannot be used inside its own anchor");
                };
                self.spend(target.size, target.height, line)?;
                self.place(target, 0);
            }
            Event::SequenceStart { anchor_id, .. } | Event::MappingStart { anchor_id, .. } => {
                let spent_before = self.spent;
                self.spend(NODE_BYTES, 1, line)?;
                self.open.push(Open {
                    line,
                    anchor: anchor_id,
                    spent_before,
                    height: 1,
                    children: Vec::new(),
                });
            }
            Event::SequenceEnd { .. } => self.close(|children| Ok(Value::List(children.into())))?,
            Event::MappingEnd { .. } => self.close(|children| into_map(&children))?,
            _ => {}
        }
        Ok(())
    }

    fn spend(&mut self, size: usize, height: usize, line: usize) -> Result<(), SyntaxError> {
        self.spent += size;
        if self.spent > self.limit {
            let mebibytes = MAX_EXPANDED_BYTES >> 20;
            return refuse(
                line,
                format!(
                    "with its aliases expanded the file is too large; the limit is {MAX_EXPANSION_FACTOR} times its size, and {mebibytes} MiB"
                ),
            );
        }
        if self.open.len() + height > MAX_DEPTH {
            return refuse(
                line,
                format!("nested too deeply; the limit is {MAX_DEPTH} levels"),
            );
        }
        Ok(())
    }

    fn close(
        &mut self,
        finish: impl FnOnce(Vec<Node>) -> Result<Value, SyntaxError>,
    ) -> Result<(), SyntaxError> {
        if let Some(open) = self.open.pop() {
            let node = Node {
                line: open.line,
                value: finish(open.children)?,
            };
            self.place(
                Measured {
                    node,
                    size: self.spent - open.spent_before,
                    height: open.height,
                },
                open.anchor,
            );
        }
        Ok(())
    }

    /// Adds a finished node to its parent, and remembers it under its anchor. The parser gives 0
    /// for no anchor.
    fn place(&mut self, measured: Measured, anchor: usize) {
        if anchor != 0 {
            self.anchors.insert(anchor, measured.clone());
        }
        match self.open.last_mut() {
            Some(parent) => {
                parent.height = parent.height.max(measured.height + 1);
                parent.children.push(measured.node);
            }
            None => self.documents.push(measured.node),
        }
    }
}

/// A map's own keys win over merged ones, and an earlier merged map over a later one.
fn into_map(children: &[Node]) -> Result<Value, SyntaxError> {
    let mut entries = Vec::with_capacity(children.len() / 2);
    let mut seen = HashSet::<&str>::default();
    let mut merged = Vec::new();
    for [key, node] in children.as_chunks().0 {
        let Value::Scalar { text, quoted } = &key.value else {
            return refuse(
                key.line,
                "a key must be text; if this is a template, render it first",
            );
        };
        if &**text == "<<" && !quoted {
            match &node.value {
                Value::List(maps) => merged.extend(maps.iter().map(|map| (key.line, map))),
                _ => merged.push((key.line, node)),
            }
        } else if seen.insert(text) {
            entries.push(Entry {
                key: Rc::clone(text),
                line: key.line,
                node: node.clone(),
            });
        } else {
            let hint = match &**text {
                "apiVersion" | "kind" => "put a line of --- between two objects",
                _ => "remove one",
            };
            return refuse(
                key.line,
                format!("the key {} appears twice; {hint}", quote(text)),
            );
        }
    }
    for (line, map) in merged {
        let Value::Map(inherited) = &map.value else {
            return refuse(
                line,
                "<< takes a map or a list of maps, as in <<: *defaults",
            );
        };
        entries.extend(
            inherited
                .iter()
                .filter(|entry| seen.insert(&entry.key))
                .cloned(),
        );
    }
    Ok(Value::Map(entries.into()))
}
