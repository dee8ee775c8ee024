//! What we believe about how long Agones takes.

use std::time::Duration;

use super::Evidence;

/// An idle allocator answers within one 500 ms batch. A lookup any sooner after an attempt can
/// overtake it.
pub const ANSWER: Duration = Duration::from_millis(600);
/// Two batches. Leaving a cluster any sooner only leaks servers.
pub const PATIENCE: Duration = Duration::from_millis(1100);
/// The slowest answer of a healthy allocator in a burst.
pub const BURST_ANSWER: Duration = Duration::from_millis(1600);
/// About twice that: from here on, silence is the cluster's fault.
pub const OVERDUE: Duration = Duration::from_secs(3);
/// With a slow API server, Agones has allocated 10.6 s after its caller left.
pub const LATEST_ALLOCATION: Duration = Duration::from_secs(15);

impl Evidence {
    /// The pause before each lookup for one attempt's server, in the call and after it. The first
    /// counts from the attempt's sending.
    pub fn lookup_pauses(self) -> &'static [Duration] {
        const fn ms(milliseconds: u64) -> Duration {
            Duration::from_millis(milliseconds)
        }
        match self {
            Self::Server | Self::Silence => {
                const {
                    &[
                        ms(0),
                        ANSWER,
                        ms(900),
                        ms(1500),
                        ms(2000),
                        ms(3000),
                        ms(7000),
                        ms(15_000),
                        ms(30_000),
                        ms(60_000),
                    ]
                }
            }
            Self::Interruption => const { &[ANSWER, ms(2400), ms(12_000)] },
            Self::Error => const { &[ms(0), ANSWER, ms(5000)] },
        }
    }

    /// How long after its sending the attempt can still allocate.
    pub fn allocates_within(self) -> Duration {
        match self {
            Self::Error => ANSWER,
            Self::Server | Self::Silence | Self::Interruption => LATEST_ALLOCATION,
        }
    }
}
