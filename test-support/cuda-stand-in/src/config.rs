//! The process's settings; the crate documentation lists them.

use std::str::FromStr;
use std::sync::LazyLock;
use std::time::Duration;

use crate::error::{Error, Result, ensure, fatal};

/// A physical GPU, the same in every process.
pub type Gpu = u8;

pub static CONFIG: LazyLock<Config> = LazyLock::new(|| Config {
    gpus: setting("GPUS", "0", "numbers up to 255 with commas between, or none", |text| match text {
        "" | "none" => Some(Vec::new()),
        _ => text.split(',').map(|gpu| gpu.trim().parse().ok()).collect(),
    }),
    peer_access: !switch("PEER_ACCESS", "on", "off"),
    hidden_gpus_isolated: switch("HIDDEN_GPUS", "reachable", "isolated"),
    drop_peer_copies: switch("PEER_COPIES", "work", "drop"),
    mps: switch("MPS", "off", "on"),
    hardware_queues: std::env::var("CUDA_DEVICE_MAX_CONNECTIONS").map_or(0, |text| text.parse().unwrap_or(0)),
    c2c: switch("C2C", "off", "on"),
    sanitizer: switch("SANITIZER", "off", "on"),
    gpu_direct: !switch("GPU_DIRECT", "on", "off"),
    dma_buf: !switch("DMA_BUF", "on", "off"),
    writes_ordered: switch("REMOTE_WRITES", "need-flush", "ordered"),
    bar1: (number::<u32>("BAR1_MIB", "16384") as usize) << 20,
    memory: (number::<u32>("MEMORY_MIB", "16384") as usize) << 20,
    delay: Duration::from_millis(number("DELAY_MS", "0")),
    seed: number("SEED", "0"),
    machine: setting("MACHINE", "", "text", |text| Some(text.to_owned())),
});

pub struct Config {
    pub gpus: Vec<Gpu>,
    pub peer_access: bool,
    pub hidden_gpus_isolated: bool,
    pub drop_peer_copies: bool,
    pub mps: bool,
    pub hardware_queues: usize,
    pub c2c: bool,
    pub sanitizer: bool,
    pub gpu_direct: bool,
    pub dma_buf: bool,
    pub writes_ordered: bool,
    pub bar1: usize,
    pub memory: usize,
    pub delay: Duration,
    pub seed: u64,
    pub machine: String,
}

impl Config {
    pub fn gpu(&self, ordinal: i32) -> Result<Gpu> {
        usize::try_from(ordinal).ok().and_then(|index| self.gpus.get(index).copied()).ok_or(Error::INVALID_DEVICE)
    }

    pub fn ordinal(&self, gpu: Gpu) -> Option<i32> {
        self.gpus.iter().position(|&visible| visible == gpu).map(|index| index as i32)
    }

    pub fn check_importable(&self, owner: Gpu) -> Result {
        ensure(!self.hidden_gpus_isolated || self.gpus.contains(&owner), Error::INVALID_DEVICE)
    }

    pub fn check_reachable(&self, from: Gpu, owner: Gpu) -> Result {
        ensure(from == owner || self.peer_access, Error::PEER_ACCESS_UNSUPPORTED)
    }
}

fn setting<T>(name: &str, default: &str, expected: &str, parse: impl Fn(&str) -> Option<T>) -> T {
    let name = format!("CUDA_STAND_IN_{name}");
    let text = std::env::var_os(&name).map_or(default.into(), |text| text.to_string_lossy().into_owned());
    parse(text.trim()).unwrap_or_else(|| fatal(format_args!("{name} is {text:?}; expected {expected}")))
}

/// Whether the setting is `other` rather than `default`.
fn switch(name: &str, default: &str, other: &str) -> bool {
    setting(name, default, &format!("{default} or {other}"), |text| {
        [default, other].contains(&text).then_some(text == other)
    })
}

fn number<T: FromStr>(name: &str, default: &str) -> T {
    setting(name, default, "a whole number", |text| text.parse().ok())
}
