//! A scenario: what its ranks do, and what they need.

use std::ops::Range;
use std::time::Duration;

use gdr_transport::Link;

use super::{Feature, Rank};

const HUGE: usize = 1 << 30;

/// The least CUDA driver that a scenario runs on.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Driver {
    None,
    Any,
    StandIn,
}

pub struct Scenario {
    pub(super) name: String,
    pub(super) body: Box<dyn Fn(&Rank) + Send>,
    pub(super) ranks: usize,
    pub(super) driver: Driver,
    pub(super) links: &'static [Link],
    pub(super) features: Vec<Feature>,
    pub(super) prefix: Option<&'static str>,
    pub(super) full_scale_only: bool,
    pub(super) on_request_only: bool,
    pub(super) sends_signals: bool,
    pub(super) victims: Range<usize>,
    pub(super) longest_message: usize,
    has_many_rounds: bool,
    /// The rank, or `None` for all; the name; the value.
    pub(super) environment: Vec<(Option<usize>, &'static str, &'static str)>,
}

impl Scenario {
    /// Two ranks that run `body`. The scenario takes the name of that function and its module.
    pub fn new<F: Fn(&Rank) + Send + 'static>(body: F) -> Self {
        Self::named(name_of::<F>(), body)
    }

    /// One of several scenarios that run `body`, each with its own label and argument.
    pub fn variant<F, A>(body: F, label: &str, argument: A) -> Self
    where
        F: Fn(&Rank, A) + Send + 'static,
        A: Copy + Send + 'static,
    {
        Self::named(name_of::<F>(), move |rank| body(rank, argument)).labelled(label)
    }

    /// A scenario that takes its name from the function `F`, and calls it in some way of its own.
    pub fn around<F>(body: impl Fn(&Rank) + Send + 'static) -> Self {
        Self::named(name_of::<F>(), body)
    }

    fn named(name: &str, body: impl Fn(&Rank) + Send + 'static) -> Self {
        Self {
            name: name.to_owned(),
            body: Box::new(body),
            ranks: 2,
            driver: Driver::None,
            links: Link::ALL,
            features: Vec::new(),
            prefix: None,
            full_scale_only: false,
            on_request_only: false,
            sends_signals: false,
            victims: 0..0,
            longest_message: 0,
            has_many_rounds: false,
            environment: Vec::new(),
        }
    }

    pub fn labelled(self, label: &str) -> Self {
        Self { name: format!("{}::{label}", self.name), ..self }
    }

    pub fn ranks(self, ranks: usize) -> Self {
        Self { ranks, ..self }
    }

    /// Needs a GPU, real or imitated.
    pub fn gpu(self) -> Self {
        Self { driver: Driver::Any, ..self }
    }

    /// Needs the stand-in driver's faults or GPU layouts.
    pub fn stand_in(self) -> Self {
        Self { driver: Driver::StandIn, ..self }
    }

    pub fn shm_only(self) -> Self {
        self.over(&[Link::Shm])
    }

    pub fn over(self, links: &'static [Link]) -> Self {
        Self { links, ..self }
    }

    pub fn needs(mut self, feature: Feature) -> Self {
        self.features.push(feature);
        self
    }

    /// Keeps the ranks together and on loopback, wherever the rig would put them.
    pub fn on_one_host(self) -> Self {
        self.under("")
    }

    /// As [`on_one_host`](Self::on_one_host), with each rank started under this command.
    pub fn under(self, prefix: &'static str) -> Self {
        Self { prefix: Some(prefix), ..self }
    }

    /// Shows nothing with fewer rounds.
    pub fn at_full_scale(self) -> Self {
        Self { full_scale_only: true, ..self }
    }

    /// Takes so long that it runs only with `--ignored` or `--include-ignored`, as `scripts/soak` gives.
    pub fn on_request(self) -> Self {
        Self { on_request_only: true, ..self.many_rounds() }
    }

    /// One rank stops another, which is not safe under MPS.
    pub fn stops_a_rank(self) -> Self {
        Self { sends_signals: true, ..self }
    }

    /// Adds `count` ranks at the end, each of which must die of SIGKILL.
    pub fn victims(self, count: usize) -> Self {
        let ranks = self.ranks + count;
        Self { victims: self.ranks..ranks, ranks, sends_signals: true, ..self }
    }

    /// Declares messages of more than 4 MiB. From 1 GiB up the scenario has the machine to itself.
    pub fn longest_message(self, longest_message: usize) -> Self {
        Self { longest_message, ..self }
    }

    pub fn env(mut self, name: &'static str, value: &'static str) -> Self {
        self.environment.push((None, name, value));
        self
    }

    /// Gives each rank its own value.
    pub fn env_each(mut self, name: &'static str, values: &[&'static str]) -> Self {
        self.environment.extend(values.iter().enumerate().map(|(rank, value)| (Some(rank), name, *value)));
        self
    }

    /// Gets more time, since on a busy machine each round trip waits for the scheduler.
    pub fn many_rounds(self) -> Self {
        Self { has_many_rounds: true, ..self }
    }

    pub(super) fn is_huge(&self) -> bool {
        self.longest_message >= HUGE
    }

    pub(super) fn time_limit(&self) -> Duration {
        Duration::from_secs(if self.is_huge() || self.has_many_rounds { 240 } else { 60 })
    }
}

pub(super) fn name_of<F>() -> &'static str {
    let path = std::any::type_name::<F>();
    path.split_once("scenarios::").map_or(path, |(_, name)| name)
}
