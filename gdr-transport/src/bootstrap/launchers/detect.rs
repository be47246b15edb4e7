//! Which launcher started this process, going by its variables.

use super::root::Meeting;
use super::venue::Venue;
use super::{IF_NOT_A_RANK, Launcher, Seat, cannot_join};
use crate::config::{LauncherChoice, Settings};
use crate::error::{Error, ErrorKind, Result};

/// Only a step has it. A batch script has `SLURM_NTASKS` too, but is one process.
const SLURM_SIZE: &str = "SLURM_STEP_NUM_TASKS";

/// Launchers that speak nothing known here, such as Cray's and MVAPICH's, still set one of these.
const OTHER_SIZES: [&str; 3] = ["PMI_SIZE", "MV2_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_SIZE"];

/// The value of a variable of the environment, unless it is empty.
pub(super) type Variables<'a> = &'a dyn Fn(&str) -> Option<String>;

#[derive(Debug, PartialEq)]
pub(super) enum Plan {
    Alone,
    Pmix,
    Pmi,
    Meet(Meeting),
}

pub(super) fn plan(settings: &Settings, variables: Variables<'_>) -> Result<Plan> {
    let has_seat = settings.rank.is_some() || settings.world_size.is_some();
    match settings.launcher {
        LauncherChoice::Auto if has_seat => by_settings(settings),
        LauncherChoice::Auto => guess(settings, variables),
        LauncherChoice::None => Ok(Plan::Alone),
        LauncherChoice::Pmix => Ok(Plan::Pmix),
        LauncherChoice::Pmi => Ok(Plan::Pmi),
        LauncherChoice::Torchrun => by_torchrun(settings, variables),
        LauncherChoice::Root if !has_seat && variables(SLURM_SIZE).is_some() => by_slurm(settings, variables),
        LauncherChoice::Root => by_settings(settings),
    }
}

/// Launchers nest, as in `srun torchrun`, and the inner one passes the outer's variables on. So those that are usually
/// innermost come first.
fn guess(settings: &Settings, variables: Variables<'_>) -> Result<Plan> {
    let has = |name| variables(name).is_some();
    let has_torch_seat = has("RANK") && has("WORLD_SIZE");
    if has_torch_seat && has("TORCHELASTIC_RUN_ID") {
        by_torchrun(settings, variables)
    } else if (has("PMI_FD") || has("PMI_PORT")) && !has("OMPI_COMM_WORLD_RANK") {
        Ok(Plan::Pmi)
    } else if has("PMIX_RANK") {
        Ok(Plan::Pmix)
    } else if has_torch_seat {
        by_torchrun(settings, variables)
    } else if has(SLURM_SIZE) {
        by_slurm(settings, variables)
    } else if !settings.root.is_empty() {
        by_settings(settings)
    } else if let Some(name) = OTHER_SIZES.iter().find(|name| number(variables, name).is_ok_and(|size| size > 1)) {
        Err(misconfigured(format!(
            "{name} shows a job of several ranks, but its launcher offers neither PMIx nor PMI-1; join through your \
             own all-gather, or set GDRT_ROOT, GDRT_RANK and GDRT_WORLD_SIZE; {IF_NOT_A_RANK}"
        )))
    } else {
        Ok(Plan::Alone)
    }
}

fn by_settings(settings: &Settings) -> Result<Plan> {
    let (Some(rank), Some(size), false) = (settings.rank, settings.world_size, settings.root.is_empty()) else {
        return Err(misconfigured("GDRT_ROOT, GDRT_RANK and GDRT_WORLD_SIZE go together; set all three or none"));
    };
    let seat = Seat::new(rank, size).map_err(|why| misconfigured(format!("GDRT_RANK and GDRT_WORLD_SIZE: {why}")))?;
    Ok(Plan::Meet(Meeting {
        launcher: Launcher::Root,
        seat,
        venue: Venue::parse("GDRT_ROOT", &settings.root)?,
        job: String::new(),
    }))
}

/// `TORCHELASTIC_RESTART_COUNT` is left out of the job's name: each host counts for itself, so they can disagree. No
/// worker outlives a restart, so none from before can turn up.
fn by_torchrun(settings: &Settings, variables: Variables<'_>) -> Result<Plan> {
    let seat = seat_from(variables, "RANK", "WORLD_SIZE")?;
    let [host, port, run] = ["MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RUN_ID"].map(variables);
    let job = format!("torchrun {} {}", port.as_deref().unwrap_or_default(), run.unwrap_or_default());
    let venue = match host {
        _ if !settings.root.is_empty() => Venue::parse("GDRT_ROOT", &settings.root)?,
        _ if seat.size == 1 || number(variables, "LOCAL_WORLD_SIZE").ok() == Some(seat.size) => Venue::local_to(&job),
        Some(host) => {
            Venue::Network { host: host.trim().into(), port: beside_store(number(variables, "MASTER_PORT")?) }
        }
        None => return Err(misconfigured("RANK and WORLD_SIZE are set, but neither MASTER_ADDR nor GDRT_ROOT")),
    };
    Ok(Plan::Meet(Meeting { launcher: Launcher::Torchrun, seat, venue, job }))
}

/// PyTorch's store has `MASTER_PORT`, and the next job's often has the port after it. These ports are clear of both,
/// and of those that Linux hands out by itself.
fn beside_store(master_port: usize) -> u16 {
    20000 + (master_port % 9000) as u16
}

fn by_slurm(settings: &Settings, variables: Variables<'_>) -> Result<Plan> {
    let seat = seat_from(variables, "SLURM_PROCID", SLURM_SIZE)?;
    if seat.size == 1 {
        return Ok(Plan::Alone);
    }
    if settings.root.is_empty() {
        return Err(misconfigured("srun gave its tasks no way to meet; pass it --mpi=pmix, or set GDRT_ROOT"));
    }
    let job = ["SLURM_JOB_ID", "SLURM_STEP_ID"].map(|name| variables(name).unwrap_or_default()).join(".");
    Ok(Plan::Meet(Meeting { launcher: Launcher::Root, seat, venue: Venue::parse("GDRT_ROOT", &settings.root)?, job }))
}

pub(super) fn seat_from(variables: Variables<'_>, rank: &str, size: &str) -> Result<Seat> {
    Seat::new(number(variables, rank)?, number(variables, size)?)
        .map_err(|why| misconfigured(format!("{rank} and {size}: {why}")))
}

pub(super) fn number(variables: Variables<'_>, name: &str) -> Result<usize> {
    let text = variables(name).ok_or_else(|| misconfigured(format!("the launcher did not set {name}")))?;
    text.trim().parse().map_err(|_| misconfigured(format!("{name} is {text:?}; expected a whole number")))
}

fn misconfigured(why: impl std::fmt::Display) -> Error {
    cannot_join(ErrorKind::Config, why)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn planned(environment: &str) -> Result<Plan> {
        let find = |name: &str| {
            environment.split(' ').find_map(|pair| Some(pair.strip_prefix(name)?.strip_prefix('=')?.to_owned()))
        };
        plan(&Settings::from_lookup(|name| Ok(find(name)))?, &find)
    }

    fn meeting(environment: &str) -> Meeting {
        let Ok(Plan::Meet(meeting)) = planned(environment) else { panic!("{environment} gives no meeting") };
        meeting
    }

    const SRUN: &str = "SLURM_PROCID=2 SLURM_STEP_NUM_TASKS=3";
    const TORCHRUN: &str = "RANK=1 WORLD_SIZE=4 MASTER_ADDR=node0 MASTER_PORT=29500 TORCHELASTIC_RUN_ID=none";

    #[test]
    fn the_innermost_launcher_wins() {
        assert_eq!(planned("SLURM_PROCID=0 SLURM_NTASKS=8").unwrap(), Plan::Alone);
        assert_eq!(meeting(&format!("{SRUN} GDRT_ROOT=[::1]:7")).seat, Seat { rank: 2, size: 3 });
        assert_eq!(planned(&format!("{SRUN} PMIX_RANK=2 RANK=0 WORLD_SIZE=1")).unwrap(), Plan::Pmix);
        assert_eq!(planned(&format!("{SRUN} PMIX_RANK=2 PMI_FD=5")).unwrap(), Plan::Pmi);
        assert_eq!(meeting(&format!("{SRUN} PMIX_RANK=2 {TORCHRUN}")).launcher, Launcher::Torchrun);
        assert_eq!(meeting(&format!("{TORCHRUN} GDRT_ROOT=@a GDRT_RANK=0 GDRT_WORLD_SIZE=2")).launcher, Launcher::Root);
        assert_eq!(planned(&format!("{TORCHRUN} GDRT_LAUNCHER=none")).unwrap(), Plan::Alone);
    }

    #[test]
    fn torchrun_keeps_off_the_stores_port_and_ignores_restarts() {
        assert_eq!(meeting(TORCHRUN).venue.to_string(), "node0:22500");
        assert_eq!(meeting(&format!("{TORCHRUN} GDRT_ROOT=other:9")).venue.to_string(), "other:9");
        assert_eq!(meeting(TORCHRUN), meeting(&format!("{TORCHRUN} TORCHELASTIC_RESTART_COUNT=3")));
        let on_one_host = |run| meeting(&format!("TORCHELASTIC_RUN_ID={run} LOCAL_WORLD_SIZE=4 {TORCHRUN}")).venue;
        assert!(matches!(on_one_host("a"), Venue::Local(_)) && on_one_host("a") != on_one_host("b"));
    }

    #[test]
    fn a_bad_environment_names_the_variable() {
        for (environment, expected) in [
            (SRUN, "--mpi=pmix"),
            ("PMI_RANK=2 PMI_SIZE=4", "PMI_SIZE shows a job of several ranks"),
            ("GDRT_RANK=1", "GDRT_WORLD_SIZE go together"),
            ("GDRT_ROOT=a:1", "GDRT_WORLD_SIZE go together"),
            ("GDRT_ROOT=a GDRT_RANK=0 GDRT_WORLD_SIZE=2", "GDRT_ROOT is \"a\""),
            ("GDRT_ROOT=a:1 GDRT_RANK=2 GDRT_WORLD_SIZE=2", "has no rank 2"),
            ("GDRT_ROOT=a:1 GDRT_RANK=0 GDRT_WORLD_SIZE=99999999", "from 1 to 1048576 ranks"),
            ("RANK=x WORLD_SIZE=2", "RANK is \"x\""),
            ("RANK=0 WORLD_SIZE=2 MASTER_ADDR=a", "did not set MASTER_PORT"),
            ("GDRT_LAUNCHER=mpi", "GDRT_LAUNCHER is \"mpi\""),
        ] {
            let text = planned(environment).unwrap_err().to_string();
            assert!(text.contains(expected), "{environment}: {text}");
        }
    }
}
