//! What must hold for any bytes that ranks and their root tell each other, once they have proved the secret.

use super::*;
use crate::bootstrap::fuzzing::sample;
use crate::fuzzing::{Parser, assert_plain};

pub(in crate::bootstrap) const REQUESTS: Parser =
    Parser { check: check_requests, seeds: || vec![[ticket(2), ticket(1)].as_bytes().into()] };

pub(in crate::bootstrap) const REPLY: Parser = Parser {
    check: check_reply,
    seeds: || vec![Reply { neighbours: [1, 2, 0].map(ticket), ..Reply::new_zeroed() }.as_bytes().into()],
};

const SIZE: usize = 3;

fn ticket(rank: usize) -> Ticket {
    Ticket::new(Seat { rank, size: SIZE }, &sample())
}

fn check_requests(input: &[u8]) -> bool {
    let mut register = Register::new(ticket(0), Duration::ZERO);
    let tickets = input.chunks(size_of::<Ticket>()).filter_map(|bytes| Ticket::read_from_bytes(bytes).ok());
    let ranks: Vec<usize> = tickets.map(|ticket| register.enter(ticket)).collect();
    if register.tickets.iter().any(Option::is_none) {
        register.give_up(None);
    }
    let replies: Vec<Reply> = [0].iter().chain(&ranks).map(|rank| register.reply_to(*rank)).collect();
    let is_complete = replies[0].outcome == Reply::COMPLETE;
    assert!(replies.iter().all(|reply| reply.outcome == replies[0].outcome));
    assert!(!is_complete || ranks == [1, 2] || ranks == [2, 1]);
    check_reply(replies[0].as_bytes())
}

fn check_reply(input: &[u8]) -> bool {
    let Ok((reply, _)) = Reply::read_from_prefix(input) else { return false };
    let Ok(neighbours) = reply.read(Seat { rank: 0, size: SIZE }).map_err(assert_plain) else { return false };
    assert!(reply.outcome == Reply::COMPLETE && neighbours.len() == SIZE - 1);
    assert!(reply.neighbours.iter().take(2).map(|ticket| ticket.seat().rank).eq([1, 2]));
    true
}
