//! The kinds of memory that are checked.

use gdr_transport::Memory;

use crate::gpu::Kind;
use crate::storage::Origin;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Allocator {
    pub name: &'static str,
    pub origin: Origin,
}

impl Allocator {
    pub const PLAIN: Self = Self { name: "cuMemAlloc", origin: Origin::Driver(Kind::Plain) };

    /// New ones go at the end, since a doctor names one to another by its position.
    pub const ALL: [Self; 7] = [
        Self { name: "pageable", origin: Origin::Pageable },
        Self { name: "library-host", origin: Origin::Library(Memory::Host) },
        Self { name: "pinned", origin: Origin::Driver(Kind::Pinned) },
        Self::PLAIN,
        Self { name: "pool", origin: Origin::Driver(Kind::Pool) },
        Self { name: "vmm", origin: Origin::Driver(Kind::Vmm) },
        Self { name: "managed", origin: Origin::Driver(Kind::Managed) },
    ];

    pub fn needs_gpu(self) -> bool {
        matches!(self.origin, Origin::Driver(_))
    }

    pub fn is_on_device(self) -> bool {
        matches!(self.origin, Origin::Driver(kind) if kind != Kind::Pinned)
    }
}
