//! Introductions through the application's own all-gather.

use std::io;

use zerocopy::IntoBytes;

use super::{Introduction, Launcher, Seat, Ticket, cannot_join};
use crate::bootstrap::Address;
use crate::error::{ErrorKind, Result};

pub(crate) fn introduce_by_callback(
    seat: Seat,
    ours: &Address,
    all_gather: impl FnOnce(&[u8], &mut [u8]) -> io::Result<()>,
) -> Result<Introduction> {
    let mut tickets = vec![Ticket::BLANK; seat.size];
    all_gather(Ticket::new(seat, ours).as_bytes(), tickets.as_mut_bytes()).map_err(|error| {
        let kind = if error.kind() == io::ErrorKind::TimedOut { ErrorKind::Timeout } else { ErrorKind::System };
        cannot_join(kind, format_args!("the all-gather failed: {error}"))
    })?;
    // Every rank checks every ticket, so that all fail alike.
    let redeem = |(rank, ticket): (usize, &Ticket)| ticket.redeem(Seat { rank, ..seat });
    let addresses: Vec<Address> = tickets.iter().enumerate().map(redeem).collect::<Result<_>>()?;
    let neighbours = seat.neighbours().map(|rank| addresses[rank].clone()).collect();
    Ok(Introduction { launcher: Launcher::Callback, seat, neighbours })
}
