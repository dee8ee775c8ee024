//! A fleet's starting servers, which become Ready oldest first and can be deleted by name.

use std::{
    cmp::Reverse,
    collections::{BinaryHeap, VecDeque},
};

use crate::Millis;

pub const SEED: u64 = 1;

pub struct Starting {
    /// When each server will be Ready, oldest first. A deleted one is `None`, and never in front.
    queue: VecDeque<Option<Millis>>,
    /// The servers are numbered as they start. This is the number of the one in front.
    front: u64,
    /// Names and numbers, the first name on top. It may still list servers that have left.
    by_name: BinaryHeap<Reverse<(u32, u64)>>,
    count: u32,
    names: fastrand::Rng,
}

impl Starting {
    pub fn new() -> Self {
        Self {
            queue: VecDeque::new(),
            front: 0,
            by_name: BinaryHeap::new(),
            count: 0,
            names: fastrand::Rng::with_seed(SEED),
        }
    }

    pub fn count(&self) -> u32 {
        self.count
    }

    pub fn next_ready(&self) -> Option<Millis> {
        *self.queue.front()?
    }

    pub fn start(&mut self, ready_at: Millis) {
        if self.by_name.len() > 2 * self.queue.len() + 64 {
            (self.by_name).retain(|Reverse((_, number))| *number >= self.front);
        }
        let number = self.front + self.queue.len() as u64;
        self.by_name.push(Reverse((self.names.u32(..), number)));
        self.queue.push_back(Some(ready_at));
        self.count += 1;
    }

    pub fn remove_oldest(&mut self) {
        self.remove(0);
    }

    /// A server keeps its name, so one that outlives a scale-down is likely to outlive the next.
    pub fn remove_first_by_name(&mut self) {
        while let Some(Reverse((_, number))) = self.by_name.pop() {
            if let Some(index) = number.checked_sub(self.front) {
                return self.remove(index as usize);
            }
        }
    }

    fn remove(&mut self, index: usize) {
        self.queue[index] = None;
        self.count -= 1;
        while self.queue.pop_front_if(|server| server.is_none()).is_some() {
            self.front += 1;
        }
    }
}
