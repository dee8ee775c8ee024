//! Where the reader is in a body. It lives on the stack and becomes text only for a report.

use std::fmt;

const MAX_KEY_CHARS: usize = 64;

#[derive(Clone, Copy)]
pub enum Path<'a> {
    Body,
    Field(&'a Path<'a>, &'a str),
    Item(&'a Path<'a>, usize),
    /// A map's value. Its key is the caller's data and is shown as `*`.
    Entry(&'a Path<'a>),
}

impl fmt::Display for Path<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Path::Body => f.write_str("the body"),
            Path::Field(Path::Body, name) => write!(f, "{name:.MAX_KEY_CHARS$}"),
            Path::Field(parent, name) => write!(f, "{parent}.{name:.MAX_KEY_CHARS$}"),
            Path::Item(parent, index) => write!(f, "{parent}[{index}]"),
            Path::Entry(parent) => write!(f, "{parent}.*"),
        }
    }
}
