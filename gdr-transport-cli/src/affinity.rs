//! Keeping a thread on one core.

use std::{fs, io};

use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

/// Pins the calling thread to the core numbered `rank` among those it may use, if there is one for each of `ranks`.
///
/// Threads that already exist keep their freedom; those that this thread starts later inherit the core.
pub fn pin_thread(rank: usize, ranks: usize) -> io::Result<()> {
    let allowed = sched_getaffinity(None)?;
    let cores = group_by_core((0..CpuSet::MAX_CPU).filter(|cpu| allowed.is_set(*cpu)), |cpu| {
        fs::read_to_string(format!("/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")).ok()
    });
    if cores.len() >= ranks {
        let mut core = CpuSet::new();
        cores[rank].iter().for_each(|cpu| core.set(*cpu));
        sched_setaffinity(None, &core)?;
    }
    Ok(())
}

/// The hardware threads of each core. One whose core is unknown counts as a core of its own.
fn group_by_core<K: PartialEq>(
    cpus: impl Iterator<Item = usize>,
    core_of: impl Fn(usize) -> Option<K>,
) -> Vec<Vec<usize>> {
    let mut cores: Vec<(Option<K>, Vec<usize>)> = Vec::new();
    for cpu in cpus {
        let core = core_of(cpu);
        match cores.iter_mut().find(|(other, _)| core.is_some() && *other == core) {
            Some((_, siblings)) => siblings.push(cpu),
            None => cores.push((core, vec![cpu])),
        }
    }
    cores.into_iter().map(|(_, cpus)| cpus).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn siblings_count_as_one_core() {
        assert_eq!(group_by_core(0..4, |cpu| Some(cpu / 2)), [[0, 1], [2, 3]]);
        assert_eq!(group_by_core(0..4, |cpu| Some(cpu % 2)), [[0, 2], [1, 3]]);
        assert_eq!(group_by_core(4..6, |_| None::<usize>), [[4], [5]]);
    }

    #[test]
    fn too_few_cores_leave_the_thread_free() {
        let before = sched_getaffinity(None).unwrap();
        pin_thread(0, CpuSet::MAX_CPU + 1).unwrap();
        assert_eq!(sched_getaffinity(None).unwrap(), before);
    }
}
