//! Bytes that no true peer would send: from strangers, and from peers that have proved the secret.

mod eavesdropping;
mod forger;
mod lies;
mod relay;
mod segments;
mod strangers;

use crate::harness::Scenario;

pub fn scenarios() -> Vec<Scenario> {
    let all = [strangers::scenarios, eavesdropping::scenarios, lies::scenarios];
    all.into_iter().flat_map(|topic| topic()).map(Scenario::on_one_host).collect()
}
