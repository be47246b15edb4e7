//! The sender's state machine.
//!
//! ```text
//! Eager ------------------------------------------------------------> Draining
//! Queued -> Announced -> (Cancelling) -> (Matched) -> Accepted -> Moving -> Draining
//!               |                          |   ^--------- Decline ---'
//!               '--------> Following <-----'   (short, and no receive in sight)
//! ```

use std::mem;

use super::{Bid, Ending, Frame, MessageId, Port, Verdict, Violation};
use crate::route::Reason;

#[derive(Debug)]
#[repr(u64)]
pub(crate) enum SendState<E> {
    /// The whole message waits for its turn on the link.
    Eager,
    /// The envelope waits for its turn on the link.
    Queued {
        id: MessageId,
        short: Short,
    },
    Announced {
        id: MessageId,
        short: Short,
    },
    /// `Withdraw` has been sent over a network. The send ends with `error` unless the receiver has matched it.
    Cancelling {
        id: MessageId,
        short: Short,
        error: E,
    },
    /// The message has its receive, which has yet to choose a route.
    Matched {
        id: MessageId,
        short: Short,
    },
    /// The route is chosen, and the buffer is not ready.
    Accepted {
        id: MessageId,
    },
    Moving {
        id: MessageId,
    },
    /// The bytes follow the envelope unasked, in a `Body`.
    Following {
        id: MessageId,
    },
    Draining(Verdict<E>),
}

/// Whether an announced send may complete without its receive, and how near it is to doing so.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Short {
    No,
    Yes,
    /// It was unanswered at the last check for silence.
    Unanswered,
    /// It was unanswered at the check after that too.
    Overdue,
    /// The receiver has no receive for it, and will not use a buffer that was exposed with the envelope.
    Unmatched,
}

impl<E> SendState<E> {
    /// The message, while the receiver may have something to say about it.
    pub fn id(&self) -> Option<MessageId> {
        match *self {
            Self::Eager => None,
            Self::Queued { id, .. } | Self::Announced { id, .. } | Self::Cancelling { id, .. } => Some(id),
            Self::Matched { id, .. } | Self::Accepted { id } | Self::Moving { id } | Self::Following { id } => Some(id),
            Self::Draining(Verdict { unreported, .. }) => unreported,
        }
    }

    pub fn is_queued(&self) -> bool {
        matches!(self, Self::Eager | Self::Queued { .. })
    }

    pub fn is_cancelling(&self) -> bool {
        matches!(self, Self::Cancelling { .. })
    }

    /// Whether the bytes are to follow the envelope as soon as the buffer is ready.
    pub fn wants_to_follow(&self) -> bool {
        let (Self::Announced { short, .. } | Self::Matched { short, .. }) = self else { return false };
        matches!(short, Short::Overdue | Short::Unmatched)
    }

    /// The envelope has been put on the link.
    pub fn on_announced(&mut self) {
        if let Self::Queued { id, short } = *self {
            *self = Self::Announced { id, short };
        }
    }

    /// Ends the send with `error`, unless it has matched.
    pub fn cancel(&mut self, error: E, port: &mut impl Port<E>) {
        match *self {
            Self::Eager => self.decide(Err(error)),
            Self::Queued { id, .. } => {
                port.close(id);
                self.decide(Err(error));
            }
            Self::Announced { id, short } if !port.takes_bids() => {
                port.send(Frame::Withdraw { id });
                *self = Self::Cancelling { id, short, error };
            }
            Self::Announced { id, .. } => {
                if port.bid(id, Bid::Withdraw) == Bid::Withdraw {
                    port.send(Frame::Withdraw { id });
                    port.end_exposure();
                    *self = Self::Draining(Verdict { outcome: Err(error), unreported: None });
                } else {
                    // With its bid spent, the send cannot recall its buffer either.
                    *self = Self::Matched { id, short: Short::No };
                }
            }
            _ => {}
        }
    }

    /// Ends a cancellation that the receiver has not answered. No byte has left, so it can still undo a match.
    pub fn give_up(&mut self, port: &mut impl Port<E>) {
        *self = match mem::replace(self, Self::Eager) {
            Self::Cancelling { id, error, .. } => {
                port.send(Frame::Abort { id, ending: Ending::Withdrawn });
                Self::Draining(Verdict { outcome: Err(error), unreported: None })
            }
            other => other,
        };
    }

    /// Counts a check for silence. Returns true if the send needs another.
    pub fn on_silence(&mut self) -> bool {
        let Some(short) = self.short_mut() else { return matches!(self, Self::Queued { short: Short::Yes, .. }) };
        *short = match *short {
            Short::Yes => Short::Unanswered,
            Short::Unanswered => Short::Overdue,
            other => other,
        };
        *short == Short::Unanswered
    }

    pub fn on_unmatched(&mut self, port: &mut impl Port<E>) {
        port.end_exposure();
        if let Some(short) = self.short_mut().filter(|short| **short != Short::No) {
            *short = Short::Unmatched;
        }
    }

    /// Has a send that [wants to follow](Self::wants_to_follow) wait for the receiver after all.
    pub fn wait_for_receiver(&mut self) {
        if let Some(short) = self.short_mut() {
            *short = Short::No;
        }
    }

    /// Credit has come for a short send that was announced for lack of it.
    pub fn on_credit(&mut self) {
        if let Self::Queued { short, .. } | Self::Announced { short, .. } = self {
            *short = Short::Overdue;
        }
    }

    /// Takes the buffer back for a send that wants to follow. Returns false if the receiver has matched it first.
    pub fn follow(&mut self, port: &mut impl Port<E>) -> bool {
        let (Self::Announced { id, short } | Self::Matched { id, short }) = *self else { return false };
        // A receiver that has not said `Unmatched` may be reading the buffer that was exposed with the envelope.
        if short != Short::Unmatched && port.takes_bids() && port.bid(id, Bid::Recall) == Bid::Match {
            *self = Self::Matched { id, short: Short::No };
            return false;
        }
        port.end_exposure();
        *self = Self::Following { id };
        true
    }

    pub fn on_matched(&mut self, port: &mut impl Port<E>) {
        if let Self::Announced { id, short } | Self::Cancelling { id, short, .. } | Self::Matched { id, short } = *self
        {
            port.send(Frame::Confirm { id });
            *self = Self::Matched { id, short };
        }
    }

    /// The receiver has chosen a route, or another. Unless it `keeps_reading`, it has let go of what was exposed to it.
    /// Returns false if the send no longer needs a route.
    pub fn on_accept(&mut self, keeps_reading: bool, port: &mut impl Port<E>) -> Result<bool, Violation> {
        if !keeps_reading {
            port.end_exposure();
        }
        match *self {
            Self::Eager | Self::Queued { .. } => Err(Violation::BAD_ACCEPTANCE),
            Self::Following { .. } | Self::Draining(_) => Ok(false),
            Self::Announced { id, .. }
            | Self::Cancelling { id, .. }
            | Self::Matched { id, .. }
            | Self::Accepted { id }
            | Self::Moving { id } => {
                *self = Self::Accepted { id };
                Ok(true)
            }
        }
    }

    /// The buffer of an accepted send is ready.
    pub fn start(&mut self) {
        if let Self::Accepted { id } = *self {
            *self = Self::Moving { id };
        }
    }

    /// Has the receiver choose another route.
    pub fn decline(&mut self, reason: Reason, port: &mut impl Port<E>) {
        if let Self::Accepted { id } | Self::Moving { id } = *self {
            port.send(Frame::Decline { id, reason });
            *self = Self::Matched { id, short: Short::No };
        }
    }

    pub fn on_closed(&mut self, ending: Ending, port: &mut impl Port<E>) -> Result<(), Violation> {
        if self.is_queued() {
            return Err(Violation("a message was closed before it was announced"));
        }
        port.end_exposure();
        let outcome = match (mem::replace(self, Self::Eager), ending) {
            (Self::Draining(verdict), _) => verdict.outcome,
            (_, Ending::Delivered { .. }) => Ok(()),
            (Self::Cancelling { error, .. }, Ending::Withdrawn) => Err(error),
            _ => Err(port.error(ending)),
        };
        *self = Self::Draining(Verdict { outcome, unreported: None });
        Ok(())
    }

    /// The connection has ended, with `error`.
    pub fn on_peer_end(&mut self, error: E, port: &mut impl Port<E>) {
        // Winning the bid frees a buffer that was exposed with its envelope, without waiting for the peer.
        if let Self::Announced { id, .. } = *self
            && port.takes_bids()
            && port.bid(id, Bid::Withdraw) == Bid::Withdraw
        {
            port.end_exposure();
        }
        if !matches!(self, Self::Draining(_)) {
            self.decide(Err(error));
        }
    }

    /// This side has done its part, or has failed.
    pub fn decide(&mut self, outcome: Result<(), E>) {
        match self {
            Self::Draining(verdict) => verdict.amend(outcome),
            _ => *self = Self::Draining(Verdict { outcome, unreported: self.id().filter(|_| !self.is_queued()) }),
        }
    }

    fn short_mut(&mut self) -> Option<&mut Short> {
        match self {
            Self::Announced { short, .. } | Self::Cancelling { short, .. } | Self::Matched { short, .. } => Some(short),
            _ => None,
        }
    }
}
