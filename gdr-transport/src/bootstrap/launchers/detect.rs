//! Which launcher started this process, going by its variables.

use super::root::Meeting;
use super::venue::Venue;
use super::{Launcher, Seat, cannot_join};
use crate::config::Settings;
use crate::error::{Error, ErrorKind, Result};

/// The value of a variable of the environment, unless it is empty.
pub(super) type Variables<'a> = &'a dyn Fn(&str) -> Option<String>;

#[derive(Debug, PartialEq)]
pub(super) enum Plan {
    Alone,
    Meet(Meeting),
}

/// Launchers nest, as in `srun torchrun`, and the inner one passes the outer's variables on. So those that are usually
/// innermost come first.
pub(super) fn plan(settings: &Settings, variables: Variables<'_>) -> Result<Plan> {
    let has = |name| variables(name).is_some();
    if settings.rank.is_some() || settings.world_size.is_some() {
        by_settings(settings)
    } else if has("RANK") && has("WORLD_SIZE") {
        by_torchrun(settings, variables)
    } else if has("SLURM_STEP_NUM_TASKS") {
        by_slurm(settings, variables)
    } else if settings.root.is_empty() {
        Ok(Plan::Alone)
    } else {
        by_settings(settings)
    }
}

fn by_settings(settings: &Settings) -> Result<Plan> {
    let (Some(rank), Some(size), false) = (settings.rank, settings.world_size, settings.root.is_empty()) else {
        return Err(misconfigured("GDRT_ROOT, GDRT_RANK and GDRT_WORLD_SIZE go together; set all three or none"));
    };
    let seat = Seat::new(rank, size).map_err(|why| misconfigured(format!("GDRT_RANK and GDRT_WORLD_SIZE: {why}")))?;
    Ok(Plan::Meet(Meeting { launcher: Launcher::Root, seat, venue: Venue::parse(&settings.root)?, job: String::new() }))
}

/// `TORCHELASTIC_RESTART_COUNT` is left out of the job's name: each host counts for itself, so they can disagree. No
/// worker outlives a restart, so none from before can turn up.
fn by_torchrun(settings: &Settings, variables: Variables<'_>) -> Result<Plan> {
    let seat = seat_from(variables, "RANK", "WORLD_SIZE")?;
    let [host, port, run] = ["MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RUN_ID"].map(variables);
    let job = format!("torchrun {} {}", port.as_deref().unwrap_or_default(), run.unwrap_or_default());
    let venue = match host {
        _ if !settings.root.is_empty() => Venue::parse(&settings.root)?,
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

/// Only a step has `SLURM_STEP_NUM_TASKS`. A batch script has `SLURM_NTASKS` too, but is one process.
fn by_slurm(settings: &Settings, variables: Variables<'_>) -> Result<Plan> {
    let seat = seat_from(variables, "SLURM_PROCID", "SLURM_STEP_NUM_TASKS")?;
    if seat.size == 1 {
        return Ok(Plan::Alone);
    }
    if settings.root.is_empty() {
        return Err(misconfigured("srun gave its tasks no way to meet; pass it --mpi=pmix, or set GDRT_ROOT"));
    }
    let job = ["SLURM_JOB_ID", "SLURM_STEP_ID"].map(|name| variables(name).unwrap_or_default()).join(".");
    Ok(Plan::Meet(Meeting { launcher: Launcher::Root, seat, venue: Venue::parse(&settings.root)?, job }))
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
