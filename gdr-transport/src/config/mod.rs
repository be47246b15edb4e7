//! The settings: one table, from which the parser, the listing and the check of the docs all follow.

pub(crate) mod nccl;
mod units;
mod values;

use std::time::Duration;

use tracing::level_filters::LevelFilter;
use values::{Hidden, Names, PartitionKey, Value, tidy};
pub(crate) use values::{LauncherChoice, Size};

use crate::error::{Error, ErrorKind, Result};
use crate::log::log_warning;
use crate::protocol::MAX_PEERS;
use crate::route::{Allowed, Copier, CostModel, Link, Path};
use crate::topology::Distance;

const PREFIX: &str = "GDRT_";
const DAY: Duration = Duration::from_secs(24 * 3600);

/// One setting of a context, as [`Context::settings`](crate::Context::settings) lists it.
#[derive(Debug, Clone)]
pub struct Setting {
    name: &'static str,
    value: String,
    default: &'static str,
}

impl Setting {
    /// Its variable, such as `GDRT_PATHS`.
    pub fn name(&self) -> &str {
        self.name
    }

    /// The value in force. A secret shows as `(hidden)`.
    pub fn value(&self) -> &str {
        &self.value
    }

    /// Whether that is the default.
    pub fn is_default(&self) -> bool {
        self.value == self.default
    }
}

macro_rules! settings {
    ($($name:literal $field:ident: $type:ty = $default:literal $(, $range:expr)?;)*) => {
        /// `docs/settings.md` describes each.
        #[derive(Clone)]
        pub(crate) struct Settings {
            $(pub $field: $type,)*
        }

        const NAMES: &[&str] = &[$($name),*];

        impl Settings {
            pub fn from_lookup(lookup: impl Fn(&str) -> Result<Option<String>>) -> Result<Self> {
                Ok(Self {$($field: {
                    let text = lookup($name)?.filter(|text| !text.trim().is_empty());
                    let text = text.as_deref().unwrap_or($default);
                    let value = units::check($name, text).and_then(|()| <$type>::parse(text));
                    $(let value = value.and_then(|value| within(value, $range));)?
                    value.map_err(|expected| bad_value($name, text, &expected))?
                },)*})
            }

            pub fn list(&self) -> Vec<Setting> {
                vec![$(
                    Setting { name: $name, value: units::unambiguous($name, self.$field.show()), default: $default }
                ),*]
            }
        }
    };
}

settings! {
    "GDRT_PATHS" paths: Allowed<Path> = "cuda-ipc,gdr,staged,host";
    "GDRT_LINKS" links: Allowed<Link> = "shm,tcp,rdma";
    "GDRT_COPIERS" copiers: Allowed<Copier> = "gdrcopy,loopback,copy-engine,gpu-kernel";
    "GDRT_PULL_ONLY" pull_only: bool = "off";
    "GDRT_CROSS_MEMORY" cross_memory: bool = "on";
    "GDRT_GRAPH_EVENTS" graph_events: bool = "on";
    "GDRT_LOG" _log: String = "";

    "GDRT_SECRET" secret: Hidden = "";
    "GDRT_SECRET_FILE" secret_file: String = "";
    "GDRT_JOB" job: String = "";
    "GDRT_INTERFACES" interfaces: Names = "";
    "GDRT_CONNECT_TIMEOUT" connect_timeout: Duration = "30 s", Duration::from_millis(1)..=DAY;
    "GDRT_CLOSE_TIMEOUT" close_timeout: Option<Duration> = "none";
    "GDRT_PEER_TIMEOUT" peer_timeout: Duration = "30 s", Duration::from_secs(1)..=DAY;

    "GDRT_LAUNCHER" launcher: LauncherChoice = "auto";
    "GDRT_ROOT" root: String = "";
    "GDRT_ROOT_SECRET" root_secret: Hidden = "";
    "GDRT_RANK" rank: Option<usize> = "";
    "GDRT_WORLD_SIZE" world_size: Option<usize> = "";
    "GDRT_PMIX_LIBRARY" pmix_library: String = "";

    "GDRT_RDMA_DEVICES" rdma_devices: Names = "";
    "GDRT_RDMA_GID_INDEX" gid_index: Option<u8> = "auto";
    "GDRT_RDMA_PKEY" partition_key: PartitionKey = "auto";
    "GDRT_RDMA_TRAFFIC_CLASS" rdma_traffic_class: usize = "0", 0..=255;
    "GDRT_RDMA_SERVICE_LEVEL" rdma_service_level: usize = "0", 0..=15;
    "GDRT_TOPO_FILE" topo_file: String = "";
    "GDRT_GDR_LEVEL" gdr_level: Distance = "PXB";

    "GDRT_MAX_PEERS" max_peers: usize = "16384", 1..=MAX_PEERS;
    "GDRT_MAX_REQUESTS" max_requests: usize = "1048576", 1024..=1 << 30;
    "GDRT_EAGER_LIMIT" eager_limit: Size = "32 KiB", Size(0)..=Size(MAX_EAGER_LIMIT);
    "GDRT_EAGER_CREDIT" eager_credit: Size = "4 MiB", Size(0)..=Size(1 << 32);
    "GDRT_STAGING_SIZE" staging_size: Size = "12 MiB", Size(8 << 10)..=Size(MAX_STAGING_SIZE);
    "GDRT_DEVICE_RING_SIZE" device_ring_size: Size = "128 MiB", Size(8 << 10)..=Size(16 << 30);
    "GDRT_LANDING_LIMIT" landing_limit: Size = "256 MiB", Size(4 << 10)..=Size(1 << 40);
    "GDRT_IPC_CACHE" ipc_cache: usize = "256", 0..=MAX_IPC_CACHE;
    "GDRT_REGISTRATION_CACHE" registration_cache: usize = "256", 0..=1 << 16;

    "GDRT_SPIN_TIME" spin_time: Duration = "5 ms", Duration::ZERO..=DAY;
    "GDRT_CHUNK_SIZE" chunk_size: Size = "3 MiB", Size(4 << 10)..=Size(MAX_STAGING_SIZE);
    "GDRT_GDR_MIN_SIZE" gdr_min_size: Size = "8 KiB";
    "GDRT_GPU_SWITCH_TIME" gpu_switch_time: Duration = "140 us", Duration::ZERO..=Duration::from_secs(1);
    "GDRT_STAGING_RATE" staging_rate: Size = "30 GiB", Size(1)..=Size(1 << 44);
    "GDRT_GPU_PROBE" gpu_probe: bool = "on";
    "GDRT_RESIDENT_TIME" resident_time: Duration = "40 us", Duration::ZERO..=Duration::from_millis(100);
}

// These also bound what a peer may claim.
pub(crate) use crate::protocol::MAX_EAGER_LIMIT;
pub(crate) const MAX_STAGING_SIZE: usize = 1 << 30;
pub(crate) const MAX_IPC_CACHE: usize = 16384;

impl Settings {
    /// The defaults, then the environment, then `overrides`.
    pub fn load(overrides: &[(String, String)]) -> Result<Self> {
        let overrides: Vec<_> = overrides.iter().map(|(name, value)| (full_name(name), value)).collect();
        if let Some(complaint) = overrides.iter().find_map(|(name, _)| complain_if_unknown(name)) {
            return Err(Error::new(ErrorKind::Config, complaint));
        }
        let variables = std::env::vars_os().map(|(name, _)| name.to_string_lossy().into_owned());
        let ours = variables.filter(|name| name.to_uppercase().starts_with(PREFIX));
        ours.filter_map(|name| complain_if_unknown(&name)).for_each(log_warning);

        Self::from_lookup(|name| match overrides.iter().rfind(|(other, _)| other == name) {
            Some((_, value)) => Ok(Some(value.to_string())),
            None => std::env::var_os(name)
                .map(|value| value.into_string().map_err(|_| bad_value(name, "(not UTF-8)", "text")))
                .transpose(),
        })
    }

    /// How long a close waits for what has not begun to move: a send with no receive, or a step that has not run.
    pub fn close_patience(&self) -> Duration {
        self.close_timeout.unwrap_or(Duration::from_secs(5))
    }

    /// How long a peer may take to answer before a send goes on without it: 50 ms by default.
    pub fn answer_patience(&self) -> Duration {
        self.peer_timeout / 600
    }

    /// Whether the library's kernels may copy ordinary messages.
    #[inline]
    pub fn uses_kernels(&self) -> bool {
        let stages = self.copiers.contains(Copier::GpuKernel) && !self.resident_time.is_zero();
        (self.paths.contains(Path::CudaIpc) && self.links.contains(Link::Shm))
            || (self.paths.contains(Path::Staged) && stages)
    }

    /// How long one of the library's own threads polls while nothing moves. It takes a core from the program.
    pub fn background_spin_time(&self) -> Duration {
        self.spin_time / 10
    }

    pub fn cost_model(&self) -> CostModel {
        CostModel {
            eager_limit: self.eager_limit.0.min(self.staging_size.0),
            gpu_switch: self.gpu_switch_time,
            staging_rate: self.staging_rate.0 as u64,
            gdr_min: self.gdr_min_size.0,
            max_chunk: self.chunk_size.0 / 4096 * 4096,
        }
    }
}

/// The level that `text` names, or with `None`, that `GDRT_LOG` does.
///
/// Not part of the API: it is for the C library, the libfabric provider and `gdrt`. The library installs no
/// subscriber, but those built on it that do must read the variable alike.
pub fn log_level(text: Option<&str>) -> Result<LevelFilter> {
    let variable = std::env::var_os("GDRT_LOG").unwrap_or_default();
    let text = text.map_or_else(|| variable.to_string_lossy(), Into::into);
    match &*tidy(&text) {
        "off" | "none" | "no" | "false" | "quiet" | "0" => Ok(LevelFilter::OFF),
        "error" | "errors" | "err" | "1" => Ok(LevelFilter::ERROR),
        "" | "warn" | "warning" | "warnings" | "2" => Ok(LevelFilter::WARN),
        "info" | "3" => Ok(LevelFilter::INFO),
        "debug" | "4" => Ok(LevelFilter::DEBUG),
        "trace" | "all" | "5" => Ok(LevelFilter::TRACE),
        _ => Err(bad_value("GDRT_LOG", &text, "off, error, warn, info, debug or trace")),
    }
}

fn within<T: Value + PartialOrd>(value: T, range: std::ops::RangeInclusive<T>) -> Result<T, String> {
    let expected = || format!("a value from {} to {}", range.start().show(), range.end().show());
    if range.contains(&value) { Ok(value) } else { Err(expected()) }
}

fn bad_value(name: &str, text: &str, expected: &str) -> Error {
    Error::new(ErrorKind::Config, format_args!("{name} is {text:?}; expected {expected}"))
}

fn full_name(name: &str) -> String {
    let name = tidy(name).to_uppercase().replace('-', "_");
    if name.starts_with(PREFIX) { name } else { format!("{PREFIX}{name}") }
}

fn complain_if_unknown(name: &str) -> Option<String> {
    if NAMES.contains(&name) {
        return None;
    }
    let likeness = |known: &str| strsim::jaro_winkler(&known[PREFIX.len()..], &full_name(name)[PREFIX.len()..]);
    let nearest = NAMES.iter().max_by(|a, b| likeness(a).total_cmp(&likeness(b)))?;
    Some(format!("{name:?} is not a setting of gdr-transport; did you mean {nearest}?"))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn with(name: &str, value: &str) -> Result<Settings> {
        Settings::from_lookup(|asked| Ok((asked == name).then(|| value.to_owned())))
    }

    #[test]
    fn the_manual_lists_every_setting_with_its_default() {
        // A link to docs/settings.md, so that the packaged crate has it too.
        let manual = include_str!("../../tests/settings.md");
        let cell = |text: &str| text.trim().trim_matches('`').to_owned();
        let (tables, _) = manual.split_once("## Values").unwrap();
        let rows = tables.lines().filter(|line| line.starts_with("| `GDRT_"));
        let documented: Vec<Vec<_>> = rows.map(|row| row.split('|').skip(1).take(2).map(cell).collect()).collect();
        let defaults = with("", "").unwrap().list();
        assert!(defaults.iter().all(Setting::is_default));
        assert_eq!(documented, defaults.iter().map(|it| [it.name, it.default]).collect::<Vec<_>>());
    }

    #[test]
    fn a_bad_value_names_its_variable_and_the_range() {
        let error = with("GDRT_EAGER_LIMIT", "1G\n").err().unwrap();
        assert_eq!(error.to_string(), r#"GDRT_EAGER_LIMIT is "1G\n"; expected a value from 0 to 256 KiB"#);
    }

    #[test]
    fn an_unknown_name_gets_the_nearest() {
        for (typo, meant) in
            [("GDRT_PATH", "GDRT_PATHS"), ("gdrt_links", "GDRT_LINKS"), ("GDRT_EGAER_LIMIT", "GDRT_EAGER_LIMIT")]
        {
            assert!(complain_if_unknown(typo).unwrap().ends_with(&format!("{meant}?")), "{typo}");
        }
        assert_eq!(complain_if_unknown("GDRT_PATHS"), None);
    }

    #[test]
    fn a_level_is_read_as_people_type_it() {
        let levels = [" ", "'Warning'", "none", " DEBUG\n", "5"].map(|text| log_level(Some(text)).unwrap().to_string());
        assert_eq!(levels, ["warn", "warn", "off", "debug", "trace"]);
        assert!(log_level(Some("loud\n")).unwrap_err().to_string().starts_with(r#"GDRT_LOG is "loud\n"; expected"#));
    }
}
