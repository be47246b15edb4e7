//! Runs the models, and shows that they can fail.
//!
//! A thread is interrupted at most twice in a run, unless `LOOM_MAX_PREEMPTIONS` allows more.

use std::collections::BTreeSet;
use std::panic;

use shm_model::{Site, models, orderings_used, weaken};

fn check(model: fn()) {
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound.get_or_insert(2);
    builder.max_branches = 10_000;
    builder.check(model);
}

/// That only one side wins a claim takes no ordering, and nothing else is inferred from it.
fn is_precaution(site: Site) -> bool {
    let workspace = concat!(env!("CARGO_MANIFEST_DIR"), "/../..");
    let source = std::fs::read_to_string(format!("{workspace}/{}", site.file())).unwrap();
    source.lines().nth(site.line() as usize - 1).unwrap().contains(".claim.swap(")
}

#[test]
fn the_link_is_right_in_every_order_and_needs_each_of_its_orderings() {
    let passed = models::ALL.iter().map(|&(name, model)| {
        println!("{name}");
        check(model);
        (name, model, orderings_used())
    });
    let passed: Vec<_> = passed.collect();
    let sites: BTreeSet<Site> = passed.iter().flat_map(|(.., sites)| sites).copied().collect();
    assert!(["mod.rs", "ring.rs"].iter().all(|file| sites.iter().any(|site| site.file().ends_with(file))));

    let report = panic::take_hook();
    panic::set_hook(Box::new(|_| {}));
    let goes_unnoticed = |site: &Site| {
        weaken(Some(site));
        let mut concerned = passed.iter().filter(|(.., sites)| sites.contains(site));
        let failed = concerned.find(|(_, model, _)| panic::catch_unwind(|| check(*model)).is_err());
        failed.inspect(|(name, ..)| println!("without the ordering at {site}, {name} fails")).is_none()
    };
    let unnoticed: Vec<_> = sites.into_iter().filter(|site| !is_precaution(site)).filter(goes_unnoticed).collect();
    panic::set_hook(report);
    assert!(unnoticed.is_empty(), "no model fails without the orderings at {unnoticed:#?}");
}
