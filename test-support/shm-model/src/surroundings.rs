//! The little that the link needs of the library's other modules.

pub mod cuda {
    use crate::memory::Span;

    pub struct Gpu;
    pub type CudaResult<T> = Result<T, ()>;
    pub struct Pinnable(pub Span);

    impl Pinnable {
        pub fn span(&self) -> Span {
            self.0
        }

        pub fn pin(&mut self, _: &Gpu) -> CudaResult<()> {
            Ok(())
        }

        pub fn populate(&self) {}
    }
}

pub mod error {
    use crate::protocol::Violation;

    #[derive(Debug, PartialEq)]
    pub enum ErrorKind {
        PeerLost,
        Protocol,
    }

    #[derive(Debug)]
    pub struct Error(pub ErrorKind, pub String);

    impl Error {
        pub fn new(kind: ErrorKind, text: impl ToString) -> Self {
            Self(kind, text.to_string())
        }
    }

    impl From<Violation> for Error {
        fn from(violation: Violation) -> Self {
            Self::new(ErrorKind::Protocol, violation)
        }
    }
}

pub mod layout {
    use crate::memory::Span;

    /// Only a network link is given one.
    #[derive(Clone)]
    pub struct View(Span);

    impl From<Span> for View {
        fn from(span: Span) -> Self {
            Self(span)
        }
    }

    impl View {
        pub fn part(&self, _offset: usize, _len: usize) -> Self {
            unreachable!("the model has no buffer with a layout")
        }
    }
}

#[path = "../../../gdr-transport/src/os/ranges.rs"]
mod ranges;

pub mod os {
    pub(crate) use super::ranges::Ranges;
    pub use crate::atomics::fence;
    pub use crate::memory::Span;

    pub struct ProcessMemory;
    pub struct IdentityPage;
}
