//! Room for a request's head that is large and still arriving. The HTTP libraries keep it where
//! we cannot measure it, so it counts as the most that it can become.

use std::{io, pin::Pin, task::Context};

use tokio::time::{Sleep, sleep};

use super::{BODY_TIMEOUT, Limit, MAX_HEADER_BYTES, room::Reservation, session::Session};

/// A large head counts for this much, because a buffer doubles as it grows and a header map costs
/// more than its text.
const MOST_BYTES: usize = 4 * MAX_HEADER_BYTES;

pub struct LargeHead<'s> {
    session: &'s Session,
    reservation: Reservation<'s>,
    deadline: Option<Pin<Box<Sleep>>>,
}

impl<'s> LargeHead<'s> {
    pub fn new(session: &'s Session) -> Self {
        Self {
            session,
            reservation: session.reservation(),
            deadline: None,
        }
    }

    /// Fails, which ends the connection, if there is no room or the head has taken too long.
    pub fn keep_waiting(&mut self, cx: &mut Context<'_>) -> io::Result<()> {
        let deadline = self
            .deadline
            .get_or_insert_with(|| Box::pin(sleep(BODY_TIMEOUT)));
        let why = if deadline.as_mut().poll(cx).is_ready() {
            "a request's large headers did not arrive in time"
        } else if !self.reservation.resize(MOST_BYTES) {
            "no room for a request's large headers"
        } else {
            return Ok(());
        };
        self.session.edge.hit(Limit::LargeHeaders, why);
        Err(io::Error::other(why))
    }

    pub fn release(&mut self) {
        if self.deadline.take().is_some() {
            self.reservation.resize(0);
        }
    }
}
