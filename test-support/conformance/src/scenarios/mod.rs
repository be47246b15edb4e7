//! The scenarios, one topic a file.

mod buffers;
mod cancelling;
mod closing;
mod connecting;
mod dead_peers;
mod faults;
mod flow;
mod guest;
mod huge;
mod layouts;
mod mappings;
mod matching;
mod pairings;
mod partial_failures;
mod requests;
mod routing;
mod secrets;
mod settings;
mod streams;
mod teardown;
mod wakers;

use crate::harness::Scenario;

pub fn all() -> Vec<Scenario> {
    let topics = [
        connecting::scenarios,
        secrets::scenarios,
        settings::scenarios,
        matching::scenarios,
        cancelling::scenarios,
        requests::scenarios,
        wakers::scenarios,
        partial_failures::scenarios,
        flow::scenarios,
        buffers::scenarios,
        pairings::scenarios,
        routing::scenarios,
        layouts::scenarios,
        streams::scenarios,
        mappings::scenarios,
        faults::scenarios,
        guest::scenarios,
        closing::scenarios,
        teardown::scenarios,
        dead_peers::scenarios,
        huge::scenarios,
    ];
    topics.into_iter().flat_map(|topic| topic()).collect()
}
