//! What it costs to match a message and to choose its route: `cargo bench -p gdr-transport-benches`.
//!
//! The two modules are private to the library and depend on nothing else in it, so they are compiled in here.

#[allow(unused)]
#[path = "../../gdr-transport/src/protocol/mod.rs"]
mod protocol;
#[allow(unused)]
#[path = "../../gdr-transport/src/route/mod.rs"]
mod route;

mod matching;
mod routing;

criterion::criterion_group!(decisions, matching::posted, matching::unexpected, routing::choose);
criterion::criterion_main!(decisions);
