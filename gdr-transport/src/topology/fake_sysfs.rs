//! Builds a sysfs tree in a temporary directory.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use super::BusId;
use super::sysfs::device_link;

pub(super) struct FakeSysfs(tempfile::TempDir);

impl FakeSysfs {
    pub(super) fn new() -> Self {
        let sysfs = Self(tempfile::tempdir().unwrap());
        fs::create_dir_all(sysfs.root().join("bus/pci/devices")).unwrap();
        sysfs
    }

    pub(super) fn root(&self) -> &Path {
        self.0.path()
    }

    pub(super) fn write(&self, path: &str, contents: impl AsRef<[u8]>) -> PathBuf {
        let path = self.root().join(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(&path, contents).unwrap();
        path
    }

    /// `path` leads from `devices` to the function.
    pub(super) fn function(&self, path: &str, class: &str, vendor: &str, numa_node: i32) -> BusId {
        for (name, value) in [("class", class), ("vendor", vendor), ("numa_node", &numa_node.to_string())] {
            self.write(&format!("devices/{path}/{name}"), format!("{value}\n"));
        }
        let id = BusId::from_sysfs_path(Path::new(path)).unwrap();
        symlink(format!("../../../devices/{path}"), device_link(self.root(), id)).unwrap();
        id
    }

    pub(super) fn gpu(&self, path: &str, numa_node: i32) -> BusId {
        self.function(path, "0x030200", "0x10de", numa_node)
    }

    pub(super) fn nic(&self, path: &str, numa_node: i32) -> BusId {
        self.function(path, "0x020700", "0x15b3", numa_node)
    }
}
