//! One allocation: choose a server, wait for its write, and choose again if it was taken meanwhile.

use std::sync::Arc;

use allocgate_api::{Failure, pb};
use tokio::{
    sync::oneshot,
    time::{Instant, timeout_at},
};

use crate::{
    Agent,
    request::Allocation,
    running::Running,
    view::{Chosen, Tries, Verdict},
};

/// A server that cannot be written, perhaps because of an admission webhook, may be the first
/// choice of every call. So a call goes on to others, up to this many in all.
const MAX_REFUSED_SERVERS: usize = 3;

/// An allocation that is under way. Its write shares it, and may outlive its caller.
pub struct Call {
    pub allocation: Allocation,
    /// No write begins for it after this.
    pub expires: Instant,
    _running: Running,
}

impl Agent {
    pub(crate) async fn allocate(
        self: &Arc<Self>,
        allocation: Allocation,
        expires: Instant,
    ) -> Result<pb::AllocationResponse, Failure> {
        let receipts = allocation.parts.iter().map(|part| part.receipt).collect();
        let running = timeout_at(expires, self.running.begin(receipts)).await;
        let call = Arc::new(Call {
            _running: running
                .map_err(|_| Failure::Deadline("this attempt is still being written"))?,
            allocation,
            expires,
        });
        let (mut tries, mut refusal, mut is_view_confirmed) = (Tries::default(), None, false);
        while Instant::now() < expires {
            match self.view.choose(&call, &tries)? {
                Chosen::AppliedBefore(answer) => return Ok(*answer),
                Chosen::Queued {
                    server,
                    needs_writer,
                    verdict,
                } => {
                    if needs_writer {
                        self.tasks.spawn(self.clone().write_queue(server.clone()));
                    }
                    is_view_confirmed = false;
                    match self.await_verdict(&call, &server, verdict).await {
                        Verdict::Allocated(answer) => return Ok(answer),
                        Verdict::Failed(failure) => return Err(failure),
                        Verdict::Taken => tries.lost_races += 1,
                        Verdict::Refused(failure) => {
                            tries.refused.push(server);
                            if tries.refused.len() == MAX_REFUSED_SERVERS {
                                return Err(failure);
                            }
                            refusal = Some(failure);
                        }
                    }
                }
                Chosen::PromisedToOthers(writes) => {
                    for mut write in writes {
                        let _ = timeout_at(expires, write.changed()).await;
                    }
                }
                Chosen::Nothing if is_view_confirmed || refusal.is_some() => {
                    return Err(refusal.unwrap_or(Failure::NoServer));
                }
                Chosen::Nothing => {
                    let confirmed = timeout_at(expires, self.confirm_view(&call.allocation)).await;
                    confirmed.unwrap_or(Err(Failure::Contention))?;
                    is_view_confirmed = true;
                }
            }
        }
        Err(Failure::Contention)
    }

    /// A call that expires leaves the queue, but one whose write has begun must see it to its end.
    async fn await_verdict(
        &self,
        call: &Arc<Call>,
        server: &str,
        mut verdict: oneshot::Receiver<Verdict>,
    ) -> Verdict {
        let told = match timeout_at(call.expires, &mut verdict).await {
            Ok(told) => told,
            Err(_) => {
                self.view.withdraw(server, call);
                verdict.await
            }
        };
        told.unwrap_or(Verdict::Failed(crate::write::IN_DOUBT))
    }

    /// Makes sure that the view lacks no server which this allocation could have.
    async fn confirm_view(self: &Arc<Self>, allocation: &Allocation) -> Result<(), Failure> {
        match allocation.wanted() {
            Some(wanted) => self.locate(&allocation.namespace, &wanted).await.map(drop),
            None => self.catch_up(&allocation.namespace).await,
        }
    }
}
