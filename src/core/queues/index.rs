//! Finds the first queue that a call matches, without going through the others.
//!
//! Each namespace, client and label that some queue asks for is a *term*, and has a number. A
//! queue's terms, sorted, are a path in a tree. A search follows only the paths whose terms the
//! call has.

use std::collections::BTreeMap;

use foldhash::HashMap;
use smallvec::SmallVec;

use super::Matcher;

type Term = u32;
type ByText<T> = HashMap<Box<[u8]>, T>;

#[derive(Default)]
pub struct Index {
    namespaces: ByText<Term>,
    clients: ByText<Term>,
    /// By key, and then by value.
    labels: ByText<ByText<Term>>,
    terms: Term,
    root: Node,
}

#[derive(Default)]
struct Node {
    /// The position of the first queue whose path ends here.
    queue: Option<usize>,
    children: BTreeMap<Term, Node>,
}

impl Index {
    /// Queues are added in their order.
    pub fn add(&mut self, matcher: &Matcher, position: usize) {
        let mut path = Vec::new();
        let mut add_term = |known: &mut ByText<Term>, text: &String| {
            path.push(*known.entry(text.as_bytes().into()).or_insert_with(|| {
                self.terms += 1;
                self.terms
            }));
        };
        (matcher.namespace.iter()).for_each(|name| add_term(&mut self.namespaces, name));
        (matcher.client.iter()).for_each(|name| add_term(&mut self.clients, name));
        for (key, value) in &matcher.selects {
            add_term(self.labels.entry(key.as_bytes().into()).or_default(), value);
        }
        path.sort_unstable();
        let end = (path.into_iter()).fold(&mut self.root, |node, term| {
            node.children.entry(term).or_default()
        });
        end.queue.get_or_insert(position);
    }

    /// The first queue that asks for nothing but these.
    pub fn first_match<'l>(
        &self,
        namespace: Option<&str>,
        client: Option<&str>,
        labels: impl Iterator<Item = (&'l [u8], &'l [u8])>,
    ) -> Option<usize> {
        let mut terms = SmallVec::<[Term; 8]>::new();
        terms.extend(namespace.and_then(|name| self.namespaces.get(name.as_bytes()).copied()));
        terms.extend(client.and_then(|name| self.clients.get(name.as_bytes()).copied()));
        terms.extend(labels.filter_map(|(key, value)| self.labels.get(key)?.get(value).copied()));
        terms.sort_unstable();
        terms.dedup();
        self.root.first_match(&terms)
    }
}

impl Node {
    fn first_match(&self, terms: &[Term]) -> Option<usize> {
        // Going through the shorter of the two lists keeps a selector of many labels quick.
        let below = if terms.len() <= self.children.len() {
            let follow = |(at, term)| self.children.get(term)?.first_match(&terms[at + 1..]);
            terms.iter().enumerate().filter_map(follow).min()
        } else {
            let follow = |(term, child): (_, &Self)| {
                child.first_match(&terms[terms.binary_search(term).ok()? + 1..])
            };
            self.children.iter().filter_map(follow).min()
        };
        below.into_iter().chain(self.queue).min()
    }
}
