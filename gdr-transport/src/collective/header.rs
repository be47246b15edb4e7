//! What the ranks tell each other at the start of a collective, by which all come to the same verdict on it.

use std::fmt;

use strum::{FromRepr, IntoStaticStr};
use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, Unaligned};

use super::{DataType, Op};

/// Stands for no type and no operation.
const NONE: u8 = u8::MAX;

#[derive(Debug, Clone, Copy, PartialEq, Eq, FromRepr, IntoStaticStr)]
#[strum(serialize_all = "kebab-case")]
#[repr(u8)]
pub(crate) enum Kind {
    Barrier,
    AllReduce,
    ReduceScatter,
    Broadcast,
    AllGather,
    AllToAll,
    #[strum(serialize = "uneven all-to-all")]
    UnevenAllToAll,
    Split,
    /// Gathers addresses. Those hold secrets, so its bytes are sealed.
    Join,
    /// Ends a long collective.
    End,
    /// The rank's own arguments cannot be used.
    Refusal,
}

/// All that has to be the same on every rank.
#[derive(Clone, Copy, PartialEq, Eq, FromBytes, IntoBytes, Immutable, Unaligned)]
#[repr(C)]
pub(super) struct Call {
    kind: u8,
    data_type: u8,
    op: u8,
    root: U32,
    len: U64,
}

impl Call {
    pub fn new(kind: Kind, len: usize) -> Self {
        Self { kind: kind as u8, data_type: NONE, op: NONE, root: 0.into(), len: U64::new(len as u64) }
    }

    pub fn of(self, data_type: Option<DataType>) -> Self {
        Self { data_type: data_type.map_or(NONE, |it| it as u8), ..self }
    }

    pub fn by(self, op: Op) -> Self {
        Self { op: op as u8, ..self }
    }

    pub fn from(self, root: usize) -> Self {
        Self { root: U32::new(root as u32), ..self }
    }

    pub fn is(self, kind: Kind) -> bool {
        self.kind == kind as u8
    }
}

impl fmt::Display for Call {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let kind = Kind::from_repr(self.kind);
        write!(f, "{}", kind.map_or("an unknown collective", Into::into))?;
        if let Some(op) = Op::from_repr(self.op) {
            write!(f, " ({})", <&str>::from(op))?;
        }
        if matches!(
            kind,
            Some(Kind::AllReduce | Kind::ReduceScatter | Kind::Broadcast | Kind::AllGather | Kind::AllToAll)
        ) {
            write!(f, " on {} bytes", self.len)?;
        }
        if let Some(data_type) = DataType::from_repr(self.data_type) {
            write!(f, " of {}", <&str>::from(data_type))?;
        }
        if self.is(Kind::Broadcast) { write!(f, " from rank {}", self.root) } else { Ok(()) }
    }
}

/// What a run of ranks has called. It begins each message in the tree.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, Unaligned)]
#[repr(C)]
pub(super) struct Header {
    /// The call of the lowest rank.
    pub call: Call,
    /// The first call that differs from it, and whose that is. If there is none, the same call.
    other: Call,
    other_rank: U32,
    /// Whether every rank's bytes follow.
    has_bytes: u8,
    /// The least staging memory that any rank offers.
    room: U64,
    /// A hash of each count that is sent, less one of each that is expected. Over all ranks it must come to 0.
    balance: U64,
    /// The UUID of the GPU that holds every rank's input, or else zeros.
    gpu: [u8; 16],
}

impl Header {
    pub const LEN: usize = size_of::<Self>();

    pub fn new(call: Call, has_bytes: bool) -> Self {
        Self {
            call,
            other: call,
            other_rank: 0.into(),
            has_bytes: has_bytes.into(),
            room: U64::MAX_VALUE,
            balance: 0.into(),
            gpu: [0; _],
        }
    }

    pub fn offering(self, room: usize, balance: u64, gpu: Option<[u8; 16]>) -> Self {
        Self { room: U64::new(room as u64), balance: balance.into(), gpu: gpu.unwrap_or_default(), ..self }
    }

    /// Adds the run of ranks that begins at `rank`, the next after those so far.
    pub fn merge(&mut self, rank: usize, next: &Self) {
        if self.other == self.call {
            (self.other, self.other_rank) =
                if next.call == self.call { (next.other, next.other_rank) } else { (next.call, U32::new(rank as u32)) };
        }
        self.has_bytes = (self.has_bytes() && next.has_bytes() && self.other == self.call).into();
        self.room = self.room.get().min(next.room.get()).into();
        self.balance = self.balance.get().wrapping_add(next.balance.get()).into();
        if self.gpu != next.gpu {
            self.gpu = [0; _];
        }
    }

    pub fn has_bytes(&self) -> bool {
        self.has_bytes != 0
    }

    pub fn room(&self) -> usize {
        self.room.get() as usize
    }

    pub fn is_on_one_gpu(&self) -> bool {
        self.gpu != [0; _]
    }

    /// For the header of all ranks, why the collective cannot go ahead.
    pub fn objection(&self) -> Option<String> {
        let Self { call, other, other_rank, .. } = self;
        let refusal = [(call, 0), (other, other_rank.get())].into_iter().find(|(call, _)| call.is(Kind::Refusal));
        if let Some((_, rank)) = refusal {
            Some(format!("the arguments of rank {rank} cannot be used; its own error says why"))
        } else if call != other {
            Some(format!("rank 0 called {call}, but rank {other_rank} called {other}"))
        } else {
            (self.balance != 0).then(|| "some rank sends another count than its receiver expects".into())
        }
    }
}
