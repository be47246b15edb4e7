//! How the two processes find each other, and how they end.

use std::fs;

use rustix::process::{Pid, Signal, kill_process};

use crate::rig::{Running, bench, bench_without_gpu, first_line, run, turn};

/// A run that has printed its first row and has many to go.
fn long_run() -> Running {
    let mut running = Running::start(&mut bench(&format!("--mem H --format json --sizes 8{}", ",64K".repeat(500))));
    first_line(running.0.stdout.as_mut().unwrap());
    running
}

fn second_process(first: &Running) -> Pid {
    let mut pids = fs::read_dir("/proc").unwrap().filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok());
    let parent = format!("\nPPid:\t{}\n", first.0.id());
    let is_child = |pid: &i32| fs::read_to_string(format!("/proc/{pid}/status")).is_ok_and(|it| it.contains(&parent));
    Pid::from_raw(pids.find(is_child).expect("a second process")).unwrap()
}

#[test]
fn a_closed_output_ends_the_run_quietly() {
    let _turn = turn();
    let mut running = long_run();
    drop(running.0.stdout.take());
    assert_eq!(running.finish().succeeded().stderr, "both sides use host memory (pageable)\n");
}

#[test]
fn the_death_of_the_second_process_is_an_error() {
    let _turn = turn();
    let running = long_run();
    kill_process(second_process(&running), Signal::KILL).unwrap();
    running.finish().failed_with("the second process ended with signal: 9");
}

#[test]
fn the_second_process_dies_with_the_first() {
    let _turn = turn();
    let mut running = long_run();
    // Once stopped, it cannot notice a lost peer and leave by itself.
    kill_process(second_process(&running), Signal::STOP).unwrap();
    running.0.kill().unwrap();
    // It shares standard error, so this returns only when it is gone.
    assert_eq!(running.finish().code, None);
}

#[test]
fn the_address_is_not_on_a_command_line() {
    let _turn = turn();
    let running = long_run();
    let arguments = fs::read_to_string(format!("/proc/{}/cmdline", second_process(&running))).unwrap();
    assert_eq!(arguments.split_terminator('\0').skip(1).collect::<Vec<_>>(), ["bench", "--second-process"]);
}

#[test]
fn a_listener_follows_the_plan_of_the_connecting_side() {
    let _turn = turn();
    let (listener, address) = Running::listener(&mut bench("--listen 127.0.0.1:0"));
    let plan = "--host-allocator pageable,library --sizes 8,64K --format json";
    let rows = run(bench(plan).args(["--connect", &address])).rows();
    assert_eq!(rows.iter().map(|row| &row["bytes"]).collect::<Vec<_>>(), [8, 65536]);
    assert_eq!(rows[0]["dst_allocator"], "library");
    let outcome = listener.finish().succeeded();
    assert_eq!((&*outcome.stdout, &*outcome.stderr), ("", "this side uses host memory (library)\n"));
}

#[test]
fn the_error_of_a_listener_reaches_both_users() {
    let _turn = turn();
    let (listener, address) = Running::listener(&mut bench_without_gpu("--listen 127.0.0.1:0"));
    run(bench("--mem H,D").args(["--connect", &address])).failed_with("the other side: device memory needs a GPU");
    listener.finish().failed_with("device memory needs a GPU");
}

#[test]
fn a_listener_outlasts_a_wrong_secret() {
    let _turn = turn();
    let (listener, address) = Running::listener(&mut bench("--listen 127.0.0.1:0"));
    let connect = format!("--mem H --sizes 8 --connect {address}");
    run(bench(&connect).env("GDRT_SECRET", "quite another secret")).failed_with("secret");
    run(&mut bench(&connect)).succeeded();
    listener.finish().succeeded();
}
