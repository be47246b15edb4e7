//! The names that reports and settings use.

use std::fmt;
use std::marker::PhantomData;

/// A closed set of choices, each with a stable number for the wire.
pub(crate) trait Named: Copy + PartialEq + 'static {
    const EVERY: &'static [Self];

    fn number(self) -> u8 {
        Self::EVERY.iter().position(|other| *other == self).expect("every choice is listed") as u8
    }

    fn from_number(number: u8) -> Option<Self> {
        Self::EVERY.get(usize::from(number)).copied()
    }
}

/// Declares a public enum of choices. New ones go at the end, since their position is their number on the wire.
macro_rules! choices {
    ($(#[$doc:meta])* $type:ident { $($(#[$variant_doc:meta])* $variant:ident = $name:literal,)* }) => {
        $(#[$doc])*
        #[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        pub enum $type {
            $($(#[$variant_doc])* $variant,)*
        }

        impl $type {
            /// Every one that this version knows.
            pub const ALL: &'static [Self] = &[$(Self::$variant),*];

            /// Its short, stable name, as reports and settings spell it.
            pub fn name(self) -> &'static str {
                match self {
                    $(Self::$variant => $name,)*
                }
            }
        }

        impl Named for $type {
            const EVERY: &'static [Self] = Self::ALL;
        }
    };
}

pub(super) use choices;

/// As [`choices`], for those that print as their names.
macro_rules! named {
    ($(#[$doc:meta])* $type:ident $variants:tt) => {
        choices! { $(#[$doc])* $type $variants }

        impl fmt::Display for $type {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.pad(self.name())
            }
        }
    };
}

named! {
    /// How a message's bytes move.
    Path {
        /// From GPU to GPU on one host, without passing through host memory.
        CudaIpc = "cuda-ipc",
        /// The network card reads or writes GPU memory.
        Gdr = "gdr",
        /// To or from a GPU through pinned host memory.
        Staged = "staged",
        /// From host memory to host memory.
        Host = "host",
    }
}

named! {
    /// How frames reach a peer.
    // A whole word, because the tag of a `Result<Transfer>` lies here. With a tag of one byte, the result is stored in
    // pieces, and reading it back stalls the processor.
    #[repr(u64)]
    Link {
        /// Shared memory, on one host.
        Shm = "shm",
        /// A TCP connection.
        Tcp = "tcp",
        /// InfiniBand or RoCE.
        Rdma = "rdma",
    }
}

named! {
    /// How a path moves the bytes.
    Method {
        /// Together with the envelope, without waiting for the receive.
        Eager = "eager",
        /// In chunks through host buffers of the library, with the copies overlapping.
        Pipelined = "pipelined",
        /// In one copy, from buffer to buffer.
        Direct = "direct",
        /// In two copies, through a bounce buffer on a GPU.
        DeviceRing = "device-ring",
    }
}

named! {
    /// What copies between a GPU and host memory on the `staged` path.
    Copier {
        /// The CPU, through GDRCopy's mapping of GPU memory. For short messages.
        Gdrcopy = "gdrcopy",
        /// The network card, talking to itself. For short messages.
        Loopback = "loopback",
        /// The GPU's copy engine.
        CopyEngine = "copy-engine",
        /// The library's persistent kernel, in the copy engine's place, for a message of up to 32 KiB.
        GpuKernel = "gpu-kernel",
    }
}

/// Which paths, links or copiers are allowed.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Allowed<T>(u8, PhantomData<T>);

impl<T: Named> Allowed<T> {
    pub fn all() -> Self {
        T::EVERY.iter().copied().collect()
    }

    /// Bits that this version does not know are kept and never asked about.
    pub fn from_bits(bits: u8) -> Self {
        Self(bits, PhantomData)
    }

    pub fn bits(self) -> u8 {
        self.0
    }

    pub fn contains(self, choice: T) -> bool {
        self.0 & (1 << choice.number()) != 0
    }
}

impl<T: Named> FromIterator<T> for Allowed<T> {
    fn from_iter<I: IntoIterator<Item = T>>(choices: I) -> Self {
        Self::from_bits(choices.into_iter().fold(0, |bits, choice| bits | 1 << choice.number()))
    }
}

impl<T: Named + fmt::Display> fmt::Display for Allowed<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let names: Vec<_> = T::EVERY.iter().filter(|it| self.contains(**it)).map(T::to_string).collect();
        f.write_str(&names.join(","))
    }
}
