//! The choice of a route, from the first path in the list to the last.

use std::hint::black_box;
use std::time::Duration;

use criterion::Criterion;

use crate::route::{self, Allowed, CostModel, Facts, Failures, Link, Path, Side};

const MODEL: CostModel = CostModel {
    gpu_switch: Duration::from_micros(140),
    staging_rate: 30 << 30,
    max_chunk: 2 << 20,
    gdr_min: 8 << 10,
    eager_limit: 64 << 10,
};

fn facts(link: Link, on_device: bool, time_sliced: bool) -> Facts {
    let side = Side { on_device, exportable: on_device, owns_gpu: false, has_layout: false };
    let (allowed, failures) = (Allowed::all(), Failures::default());
    Facts {
        len: 1 << 20,
        backlog: 0,
        link,
        allowed,
        source: side,
        target: side,
        time_sliced,
        is_bounced: false,
        may_push: true,
        is_unmatched: false,
        has_address: false,
        in_place: false,
        failures,
    }
}

pub fn choose(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("route");
    for (path, facts) in [
        (Path::CudaIpc, facts(Link::Shm, true, false)),
        (Path::Gdr, facts(Link::Rdma, true, false)),
        (Path::Staged, facts(Link::Shm, true, true)),
        (Path::Host, facts(Link::Shm, false, false)),
    ] {
        assert_eq!(route::choose(&facts, &MODEL).map(|route| route.path), Ok(path));
        group.bench_function(path.name(), |bencher| bencher.iter(|| route::choose(black_box(&facts), &MODEL)));
    }
}
