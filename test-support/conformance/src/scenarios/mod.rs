//! The scenarios, one topic a file.

mod bad_bytes;
mod buffers;
mod cancelling;
mod cards;
mod channels;
mod closing;
mod collectives;
mod connecting;
mod copiers;
mod crashes;
mod cuts;
mod dead_peers;
mod device_bounces;
mod dropped_slices;
mod dropping;
mod enqueued;
mod failover;
mod faults;
mod flow;
mod gpudirect;
mod growth;
mod guest;
mod huge;
mod in_place;
mod joint;
mod layouts;
mod leaving;
mod links;
mod mappings;
mod matching;
mod ordered;
mod pairings;
mod partial_failures;
mod persistent;
mod rails;
mod regions;
mod requests;
mod routing;
mod scattered;
mod secrets;
mod services;
mod settings;
mod shared_gpu;
mod short_sends;
mod signals;
mod streams;
mod synchronous_copies;
mod teardown;
mod typed;
mod verbs_faults;
mod wakers;

use crate::harness::Scenario;

pub fn all() -> Vec<Scenario> {
    let topics = [
        connecting::scenarios,
        secrets::scenarios,
        bad_bytes::scenarios,
        settings::scenarios,
        matching::scenarios,
        cancelling::scenarios,
        requests::scenarios,
        dropped_slices::scenarios,
        typed::scenarios,
        dropping::scenarios,
        wakers::scenarios,
        services::scenarios,
        collectives::scenarios,
        partial_failures::scenarios,
        flow::scenarios,
        buffers::scenarios,
        in_place::scenarios,
        pairings::scenarios,
        scattered::scenarios,
        regions::scenarios,
        short_sends::scenarios,
        routing::scenarios,
        shared_gpu::scenarios,
        persistent::scenarios,
        joint::scenarios,
        links::scenarios,
        cards::scenarios,
        rails::scenarios,
        cuts::scenarios,
        failover::scenarios,
        gpudirect::scenarios,
        copiers::scenarios,
        layouts::scenarios,
        streams::scenarios,
        synchronous_copies::scenarios,
        channels::scenarios,
        enqueued::scenarios,
        device_bounces::scenarios,
        mappings::scenarios,
        faults::scenarios,
        verbs_faults::scenarios,
        guest::scenarios,
        signals::scenarios,
        growth::scenarios,
        closing::scenarios,
        leaving::scenarios,
        teardown::scenarios,
        dead_peers::scenarios,
        crashes::scenarios,
        huge::scenarios,
    ];
    topics.into_iter().flat_map(|topic| topic()).collect()
}
