//! How far each GPU is from each NIC, and which NIC it should use.

mod assignment;
mod bus_id;
mod distance;
#[cfg(test)]
mod fake_sysfs;
mod file;
#[cfg(any(test, fuzzing))]
pub(crate) mod fuzzing;
pub(crate) mod probe;
mod sysfs;
mod tree;

use std::path::Path;

pub(crate) use assignment::NearestNics;
pub(crate) use bus_id::BusId;
pub(crate) use distance::Distance;
pub(crate) use file::FileError;
use tree::Tree;

pub(crate) const SYSFS: &str = "/sys";

/// The machine's PCI layout, as sysfs shows it and as a file corrects it.
#[derive(Clone, Debug, Default)]
pub(crate) struct Topology {
    sysfs: Tree,
    file: Tree,
}

impl Topology {
    /// Reads the tree under `sysfs`, normally `/sys`. What cannot be read there is at an unknown distance.
    pub(crate) fn from_sysfs(sysfs: &Path) -> Self {
        Self { sysfs: sysfs::read_tree(sysfs), file: Tree::default() }
    }

    /// Lets a file in NCCL's format decide the distance between any two devices that it lists.
    pub(crate) fn apply_file(&mut self, path: &Path) -> Result<(), FileError> {
        self.file = file::read_tree(path)?;
        Ok(())
    }

    /// Every NVIDIA GPU of the machine in bus order, whether or not this process may use it.
    pub(crate) fn gpus(&self) -> Vec<BusId> {
        let mut gpus: Vec<_> = self.sysfs.gpus().chain(self.file.gpus()).collect();
        gpus.sort_unstable();
        gpus.dedup();
        gpus
    }

    /// `nic` is `None` for one that is no PCI device.
    pub(crate) fn distance(&self, gpu: BusId, nic: Option<BusId>) -> Distance {
        nic.and_then(|nic| self.file.distance(gpu, nic).or_else(|| self.sysfs.distance(gpu, nic)))
            .unwrap_or(Distance::Unknown)
    }

    /// Which of the usable `nics` are nearest to `gpu`, or `None` if there are none at all.
    ///
    /// Processes that pass the same NICs spread over them without talking, even if each sees only its own GPU.
    pub(crate) fn nearest_nics(&self, gpu: BusId, nics: &[Option<BusId>]) -> Option<NearestNics> {
        assignment::nearest_nics(self, gpu, nics)
    }
}
