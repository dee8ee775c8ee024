//! What a caller can ask of the gateway.

/// These are also the names in a client's `operations`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Operation {
    /// A join is an allocation too.
    Allocate,
    Find,
    Release,
    List,
}

impl Operation {
    pub const ALL: [Self; 4] = [Self::Allocate, Self::Find, Self::Release, Self::List];

    pub fn as_str(self) -> &'static str {
        match self {
            Self::Allocate => "allocate",
            Self::Find => "find",
            Self::Release => "release",
            Self::List => "list",
        }
    }
}
