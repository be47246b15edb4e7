use std::time::Duration;

use super::*;

const MODEL: CostModel = CostModel {
    gpu_switch: Duration::from_micros(140),
    staging_rate: 30 << 30,
    max_chunk: 2 << 20,
    gdr_min: 8 << 10,
    eager_limit: 64 << 10,
};
const SHARED: Side = Side { on_device: true, exportable: true, owns_gpu: false, has_layout: false };
const POOL: Side = Side { on_device: true, exportable: false, owns_gpu: false, has_layout: false };
const HOST: Side = Side { on_device: false, exportable: false, owns_gpu: false, has_layout: false };

fn facts(len: usize, source: Side, target: Side) -> Facts {
    let (allowed, failures) = (Allowed::all(), Failures::default());
    Facts {
        len,
        backlog: 0,
        link: Link::Shm,
        allowed,
        source,
        target,
        time_sliced: false,
        may_push: true,
        is_bounced: false,
        is_unmatched: false,
        has_address: false,
        in_place: false,
        failures,
    }
}

fn chosen(facts: Facts) -> (Path, Plan, Option<Reason>) {
    let route = choose(&facts, &MODEL).unwrap();
    (route.path, route.plan, route.reason)
}

#[test]
fn one_exportable_side_is_enough_for_one_copy() {
    assert_eq!(chosen(facts(8, SHARED, POOL)), (Path::CudaIpc, Plan::Pull, None));
    assert_eq!(chosen(facts(8, POOL, SHARED)), (Path::CudaIpc, Plan::Push, None));
    assert_eq!(chosen(facts(1 << 20, POOL, POOL)), (Path::CudaIpc, Plan::Ring, Some(Reason::NotExportable)));
    assert_eq!(chosen(facts(8, POOL, POOL)), (Path::Staged, Plan::Pipeline, Some(Reason::NotExportable)));
    let pull_only = Facts { may_push: false, ..facts(1 << 20, POOL, SHARED) };
    assert_eq!(chosen(pull_only), (Path::CudaIpc, Plan::Ring, Some(Reason::PullOnly)));
}

#[test]
fn a_shared_gpu_stages_until_the_switch_pays_off() {
    let shared = |len, backlog| Facts { time_sliced: true, backlog, ..facts(len, SHARED, SHARED) };
    assert_eq!(chosen(shared(4 << 20, 0)), (Path::Staged, Plan::Pipeline, Some(Reason::SharedGpu)));
    assert_eq!(chosen(shared(5 << 20, 0)), (Path::CudaIpc, Plan::Pull, None));
    assert_eq!(chosen(shared(1 << 20, 4 << 20)), (Path::CudaIpc, Plan::Pull, None));
    let only_ipc = Facts { allowed: [Path::CudaIpc].into_iter().collect(), ..shared(8, 0) };
    assert_eq!(chosen(only_ipc), (Path::CudaIpc, Plan::Pull, None));
}

#[test]
fn the_owner_of_an_uncontended_gpu_copies_both_ways_if_it_can_reach_the_other_buffer() {
    let owner = Side { owns_gpu: true, ..POOL };
    let shared = |source, target| Facts { time_sliced: true, ..facts(8, source, target) };
    let staged = (Path::Staged, Plan::Pipeline, Some(Reason::SharedGpu));
    assert_eq!(chosen(shared(SHARED, owner)), (Path::CudaIpc, Plan::Pull, None));
    assert_eq!(chosen(shared(owner, SHARED)), (Path::CudaIpc, Plan::Push, None));
    assert_eq!(chosen(shared(POOL, owner)), staged);
    assert_eq!(chosen(Facts { may_push: false, ..shared(owner, SHARED) }), staged);
}

#[test]
fn a_failure_is_reported_with_the_fallback_or_as_the_error() {
    let mut facts = facts(64 << 20, SHARED, SHARED);
    facts.failures = Failures::of_all(Reason::TrialCorrupt);
    assert_eq!(chosen(facts), (Path::Staged, Plan::Pipeline, Some(Reason::TrialCorrupt)));
    facts.allowed = [Path::CudaIpc, Path::Host].into_iter().collect();
    assert_eq!(choose(&facts, &MODEL), Err(Reason::TrialCorrupt));
}

#[test]
fn every_path_not_taken_has_a_reason() {
    let expected =
        [(Path::CudaIpc, Reason::HostMemory), (Path::Gdr, Reason::NotRdma), (Path::Host, Reason::DeviceMemory)];
    assert_eq!(passed_over(&facts(8, HOST, POOL), &MODEL), expected);
    assert_eq!(chosen(facts(8, HOST, POOL)), (Path::Staged, Plan::Pipeline, None));
    assert!(passed_over(&facts(8, SHARED, SHARED), &MODEL).contains(&(Path::Staged, Reason::Slower)));
    let no_host = Facts { allowed: [Path::Staged].into_iter().collect(), ..facts(8, HOST, HOST) };
    assert_eq!(choose(&no_host, &MODEL), Err(Reason::Forbidden));
}

#[test]
fn gdr_takes_all_but_short_messages_until_it_fails() {
    let mut remote = Facts { link: Link::Rdma, ..facts(8 << 10, POOL, HOST) };
    assert_eq!(chosen(remote), (Path::Gdr, Plan::ZeroCopy, None));
    assert_eq!(chosen(Facts { len: 8, ..remote }), (Path::Staged, Plan::Pipeline, Some(Reason::Short)));
    let only_gdr = [Path::Gdr].into_iter().collect();
    assert_eq!(chosen(Facts { len: 8, allowed: only_gdr, ..remote }), (Path::Gdr, Plan::ZeroCopy, None));
    assert_eq!(choose(&Facts { link: Link::Tcp, allowed: only_gdr, ..remote }, &MODEL), Err(Reason::NotRdma));
    assert_eq!(chosen(Facts { link: Link::Tcp, ..remote }), (Path::Staged, Plan::Pipeline, Some(Reason::NotRdma)));
    remote.failures.note(Plan::ZeroCopy, Reason::NicTooFar);
    assert_eq!(chosen(remote), (Path::Staged, Plan::Pipeline, Some(Reason::NicTooFar)));
    assert_eq!(choose(&Facts { allowed: only_gdr, ..remote }, &MODEL), Err(Reason::NicTooFar));
}

#[test]
fn chunks_grow_with_the_message_up_to_the_limit() {
    let lens = [1, 64 << 10, 256 << 10, 4 << 20, 1 << 40].map(|len| MODEL.chunk_len(len, Path::Staged, false));
    assert_eq!(lens, [4 << 10, 64 << 10, 256 << 10, 1 << 20, 2 << 20]);
    assert_eq!(MODEL.chunk_len(4 << 20, Path::Staged, true), 512 << 10);
}

#[test]
fn the_plan_is_final_for_eager_messages_and_host_buffers() {
    let unmatched = |len, source, target| Facts { is_unmatched: true, ..facts(len, source, target) };
    assert_eq!(chosen(unmatched(64 << 10, HOST, HOST)), (Path::Host, Plan::Eager, None));
    assert_eq!(chosen(unmatched(8, POOL, POOL)), (Path::Staged, Plan::Eager, Some(Reason::NotExportable)));
    assert_eq!(chosen(unmatched(8, SHARED, POOL)), (Path::CudaIpc, Plan::Pull, None));

    let mut long = Facts { has_address: true, ..unmatched(1 << 20, HOST, HOST) };
    assert_eq!(chosen(long), (Path::Host, Plan::Cma, None));
    assert_eq!(chosen(Facts { link: Link::Tcp, in_place: true, ..long }), (Path::Host, Plan::ZeroCopy, None));
    long.failures.note(Plan::Cma, Reason::NotExportable);
    assert_eq!(chosen(long), (Path::Host, Plan::Pipeline, None));
}
