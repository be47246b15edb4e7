//! What this process holds, to find what the library has left behind.

use std::collections::BTreeMap;
use std::fs;
use std::thread::sleep;
use std::time::{Duration, Instant};

use gpu_kit::{Gpu, StandIn};

use crate::harness::{RIG, process};

#[derive(Debug)]
pub struct Holdings(BTreeMap<&'static str, usize>);

impl Holdings {
    /// Only the stand-in can count the driver's objects, and the memory that this scenario holds on `gpu`.
    pub fn now(gpu: Option<&Gpu>) -> Self {
        let mut counts = BTreeMap::new();
        if let Some((gpu, stand_in)) = gpu.and_then(|gpu| Some((gpu, StandIn::get()?))) {
            counts.extend([
                ("IPC imports", stand_in.ipc_imports()),
                ("VMM imports", stand_in.vmm_imports()),
                ("device allocations", stand_in.allocations()),
                ("pinned ranges", stand_in.registrations()),
                ("ranges held by cards", stand_in.pins()),
                ("streams", stand_in.streams()),
                ("events", stand_in.events()),
                ("device memory", usize::MAX - gpu.free_memory()),
            ]);
        }
        // Last, since the stand-in opens a file to count the memory.
        let maps = fs::read_to_string("/proc/self/maps").unwrap();
        let is_shared = |line: &&str| line.contains("/memfd:") || line.contains("uverbs");
        counts.extend([
            ("descriptors", process::open_descriptors()),
            ("threads", library_threads()),
            ("shared mappings", maps.lines().filter(is_shared).count()),
        ]);
        Self(counts)
    }

    /// Leaves out what other processes have a part in.
    pub fn alone(mut self) -> Self {
        self.0.remove("device memory");
        self
    }

    /// Each has an event.
    pub fn with_spare_streams(mut self, spares: usize) -> Self {
        for name in ["streams", "events"] {
            self.0.entry(name).and_modify(|count| *count += spares);
        }
        self
    }

    /// Waits until the process holds no more of anything than it did.
    #[track_caller]
    pub fn assert_regained(&self, gpu: Option<&Gpu>) {
        let (start, limit) = (Instant::now(), RIG.allow(Duration::from_secs(15)));
        loop {
            let Self(now) = Self::now(gpu);
            let excess = self.0.iter().filter(|(name, then)| now[*name] > **then);
            let excess: Vec<_> = excess.map(|(name, then)| format!("{name}: {}", now[name] - then)).collect();
            if excess.is_empty() {
                return;
            }
            assert!(start.elapsed() < limit, "left behind: {}", excess.join(", "));
            sleep((start.elapsed() / 2).max(Duration::from_millis(1)));
        }
    }
}

pub fn library_threads() -> usize {
    threads_named("gdrt")
}

pub fn threads_named(prefix: &str) -> usize {
    let names = fs::read_dir("/proc/self/task").unwrap().flatten().map(|it| fs::read(it.path().join("comm")));
    names.flatten().filter(|name| name.starts_with(prefix.as_bytes())).count()
}
