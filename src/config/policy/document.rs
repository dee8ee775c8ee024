//! A YAML or JSON document as a tree that remembers its lines.
//!
//! A scalar keeps the text that was written, so the label `version: 1.10` stays `1.10`. Cloning a
//! node is cheap, which is how an alias shares its anchor's tree.

use std::rc::Rc;

use serde_json::Value as Json;

#[derive(Clone, Debug)]
pub struct Node {
    /// Counted from 1; 0 when the document did not come from a file.
    pub line: usize,
    pub value: Value,
}

#[derive(Clone, Debug)]
pub enum Value {
    Null,
    Scalar {
        text: Rc<str>,
        quoted: bool,
    },
    List(Rc<[Node]>),
    /// Keys are unique, and merge keys are already applied.
    Map(Rc<[Entry]>),
}

#[derive(Clone, Debug)]
pub struct Entry {
    pub key: Rc<str>,
    /// The key's line: a nested value starts on a later one.
    pub line: usize,
    pub node: Node,
}

impl Node {
    pub fn get(&self, key: &str) -> Option<&Node> {
        self.entries()
            .iter()
            .find(|entry| &*entry.key == key)
            .map(|entry| &entry.node)
    }

    pub fn entries(&self) -> &[Entry] {
        match &self.value {
            Value::Map(entries) => entries,
            _ => &[],
        }
    }

    pub fn text(&self) -> Option<&str> {
        match &self.value {
            Value::Scalar { text, .. } => Some(text),
            _ => None,
        }
    }

    pub fn is_null(&self) -> bool {
        matches!(self.value, Value::Null)
    }

    pub fn kind(&self) -> Option<&str> {
        self.get("kind")?.text()
    }

    pub fn from_json(json: &Json) -> Node {
        let value = match json {
            Json::Null => Value::Null,
            Json::String(text) => Value::Scalar {
                text: text.as_str().into(),
                quoted: true,
            },
            Json::Bool(_) | Json::Number(_) => Value::Scalar {
                text: json.to_string().into(),
                quoted: false,
            },
            Json::Array(items) => Value::List(items.iter().map(Node::from_json).collect()),
            Json::Object(members) => {
                let entry = |(key, json): (&String, &Json)| Entry {
                    key: key.as_str().into(),
                    line: 0,
                    node: Node::from_json(json),
                };
                Value::Map(members.iter().map(entry).collect())
            }
        };
        Node { line: 0, value }
    }

    /// An unquoted scalar becomes a number or a boolean only where that loses none of its text.
    pub fn to_json(&self) -> Json {
        match &self.value {
            Value::Null => Json::Null,
            Value::Scalar { text, quoted } => match (quoted, text.parse::<Json>()) {
                (false, Ok(json @ (Json::Bool(_) | Json::Number(_))))
                    if json.to_string().as_str() == &**text =>
                {
                    json
                }
                _ => Json::String(text.to_string()),
            },
            Value::List(items) => items.iter().map(Node::to_json).collect(),
            Value::Map(entries) => entries
                .iter()
                .map(|entry| (entry.key.to_string(), entry.node.to_json()))
                .collect(),
        }
    }
}

/// The Kubernetes objects in these documents: lists are unwrapped and empty documents dropped.
pub fn objects(documents: &[Node]) -> Vec<&Node> {
    let mut found = Vec::new();
    for document in documents {
        let is_list = document.kind().is_some_and(|kind| kind.ends_with("List"));
        let content = document
            .get("items")
            .filter(|_| is_list)
            .unwrap_or(document);
        match &content.value {
            Value::Null => {}
            Value::List(items) => found.extend(objects(items)),
            _ => found.push(document),
        }
    }
    found
}
