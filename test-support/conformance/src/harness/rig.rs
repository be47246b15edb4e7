//! The machine that the suite runs on, and the `TEST_*` variables that describe it.

use std::sync::LazyLock;
use std::time::Duration;

use cudarc::driver::{result, sys};
use gdr_transport::Link;
use gpu_kit::StandIn;

use super::across::Across;
use super::scenario::{Driver, Scenario};

/// Scenarios declare only the messages that are longer than this.
const ORDINARY_BYTES: usize = 4 << 20;

pub static RIG: LazyLock<Rig> = LazyLock::new(|| Rig {
    link: variable("TEST_LINK", "shm, tcp or rdma", |text| Link::ALL.iter().copied().find(|it| it.name() == text))
        .unwrap_or(Link::Shm),
    max_bytes: variable("TEST_MAX_BYTES", "a number of at least 4194304", |text| {
        text.parse().ok().filter(|bytes| *bytes >= ORDINARY_BYTES)
    })
    .unwrap_or(usize::MAX),
    slowdown: variable("TEST_SLOWDOWN", "a whole number above 0", |text| text.parse().ok().filter(|it| *it > 0))
        .unwrap_or(1),
    seed: variable("TEST_SEED", "a whole number", |text| text.parse().ok()).unwrap_or(0),
    brief: variable("TEST_SCALE", "full or brief", |text| ["full", "brief"].contains(&text).then_some(text == "brief"))
        .unwrap_or(false),
    features: variable("TEST_HAS", "a list of gdr, gdrcopy, namespaces and softroce", |text| {
        text.split(',').map(|name| Feature::ALL.into_iter().find(|it| it.name() == name.trim())).collect()
    })
    .unwrap_or_default(),
    gpu_only: variable("TEST_ONLY", "gpu", |text| (text == "gpu").then_some(())).is_some(),
    required: list("TEST_REQUIRE"),
    prefixes: list("TEST_PREFIXES"),
    hosts: list("TEST_HOSTS"),
    across: variable("TEST_ACROSS", "0@ADDRESS:PORT or 1@ADDRESS:PORT", Across::parse),
});

/// What a machine is said to have. The suite does not ask the library, which could then lose it unnoticed.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Feature {
    Gdr,
    Gdrcopy,
    /// Ranks may make namespaces, and links between them.
    Namespaces,
    /// Ranks may add Soft-RoCE devices to the machine.
    SoftRoce,
}

impl Feature {
    const ALL: [Self; 4] = [Self::Gdr, Self::Gdrcopy, Self::Namespaces, Self::SoftRoce];

    fn name(self) -> &'static str {
        match self {
            Self::Gdr => "gdr",
            Self::Gdrcopy => "gdrcopy",
            Self::Namespaces => "namespaces",
            Self::SoftRoce => "softroce",
        }
    }
}

pub struct Rig {
    pub link: Link,
    pub max_bytes: usize,
    pub seed: u64,
    slowdown: u32,
    brief: bool,
    features: Vec<Feature>,
    gpu_only: bool,
    required: Vec<String>,
    prefixes: Vec<String>,
    hosts: Vec<String>,
    pub(super) across: Option<Across>,
}

impl Rig {
    /// A time limit, stretched for a slow machine.
    pub fn allow(&self, limit: Duration) -> Duration {
        limit * self.slowdown
    }

    /// A length or a number of rounds: `brief` where the machine is too slow for `full`.
    pub fn scaled<T>(&self, full: T, brief: T) -> T {
        if self.brief { brief } else { full }
    }

    pub fn has(&self, feature: Feature) -> bool {
        self.features.contains(&feature)
    }

    pub(super) fn includes(&self, scenario: &Scenario) -> bool {
        !self.gpu_only || scenario.driver != Driver::None
    }

    pub(super) fn prefix(&self, scenario: &Scenario, rank: usize) -> impl Iterator<Item = &str> {
        scenario.prefix.or(in_turn(&self.prefixes, rank)).unwrap_or_default().split_whitespace()
    }

    /// `None` keeps the rank on loopback.
    pub(super) fn host(&self, scenario: &Scenario, rank: usize) -> Option<&str> {
        in_turn(&self.hosts, rank).filter(|_| scenario.prefix.is_none())
    }

    /// An error if `TEST_REQUIRE` names what is missing.
    pub(super) fn reason_to_skip(&self, scenario: &Scenario) -> Result<Option<String>, String> {
        if !scenario.links.contains(&self.link) {
            let links: Vec<_> = scenario.links.iter().map(|link| link.name()).collect();
            return Ok(Some(format!("only for the {} link", links.join(" or "))));
        }
        if let Some(missing) = scenario.features.iter().find(|feature| !self.has(**feature)) {
            return Ok(Some(format!("TEST_HAS lacks {}", missing.name())));
        }
        if scenario.full_scale_only && self.brief {
            return Ok(Some("it cannot be shortened for TEST_SCALE=brief".to_owned()));
        }
        if self.across.is_some() && (scenario.ranks != 2 || scenario.sends_signals) {
            return Ok(Some("needs its ranks on one machine".to_owned()));
        }
        if scenario.longest_message > self.max_bytes {
            return Ok(Some("its messages exceed TEST_MAX_BYTES".to_owned()));
        }
        let (missing, reason) = match scenario.driver {
            Driver::Any if gpu_kit::device_count() == 0 => ("gpu", "no GPU"),
            Driver::StandIn if StandIn::get().is_none() => ("stand-in", "needs the stand-in driver"),
            _ if scenario.sends_signals && mps_enabled() => {
                return Ok(Some("stopping or killing one MPS client can harm the others".to_owned()));
            }
            _ => return Ok(None),
        };
        if self.required.iter().any(|it| it == missing) {
            return Err(format!("{reason}, and TEST_REQUIRE has {missing}"));
        }
        Ok(Some(reason.to_owned()))
    }
}

/// Whether this process is an MPS client. Initialises the driver, but creates no context.
pub fn mps_enabled() -> bool {
    let attribute = sys::CUdevice_attribute::CU_DEVICE_ATTRIBUTE_MPS_ENABLED;
    // SAFETY: the driver has just returned `device`.
    let ask = |device| unsafe { result::device::get_attribute(device, attribute) };
    gpu_kit::device_count() > 0 && result::device::get(0).and_then(ask).is_ok_and(|enabled| enabled != 0)
}

fn in_turn(items: &[String], rank: usize) -> Option<&str> {
    items.iter().cycle().nth(rank).map(String::as_str)
}

fn list(name: &str) -> Vec<String> {
    let text = std::env::var(name).unwrap_or_default();
    text.split(',').map(str::trim).filter(|item| !item.is_empty()).map(str::to_owned).collect()
}

fn variable<T>(name: &str, expected: &str, parse: impl Fn(&str) -> Option<T>) -> Option<T> {
    let text = std::env::var(name).ok().filter(|text| !text.is_empty())?;
    parse(text.trim()).or_else(|| {
        eprintln!("{name} is {text:?}; expected {expected}");
        std::process::exit(2)
    })
}
