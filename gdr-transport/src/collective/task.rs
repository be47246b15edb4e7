//! One rank's arguments to a collective that moves data, and their checks.

use super::header::{Call, Kind};
use super::workspace::Operand;
use super::{DataType, Op};
use crate::bootstrap::launchers::RankInfo;
use crate::error::{Error, ErrorKind, Result};

#[derive(Debug, Clone, Copy)]
pub(super) enum Pattern<'a> {
    AllReduce(Op),
    ReduceScatter(Op),
    Broadcast {
        root: usize,
    },
    AllGather,
    AllToAll,
    /// The counts are of elements.
    UnevenAllToAll {
        sent: &'a [usize],
        received: &'a [usize],
    },
}

impl Pattern<'_> {
    pub fn kind(self) -> Kind {
        match self {
            Self::AllReduce(_) => Kind::AllReduce,
            Self::ReduceScatter(_) => Kind::ReduceScatter,
            Self::Broadcast { .. } => Kind::Broadcast,
            Self::AllGather => Kind::AllGather,
            Self::AllToAll => Kind::AllToAll,
            Self::UnevenAllToAll { .. } => Kind::UnevenAllToAll,
        }
    }
}

#[derive(Clone, Copy)]
pub(super) struct Task<'a> {
    pub pattern: Pattern<'a>,
    pub data_type: Option<DataType>,
    pub input: Operand,
    pub output: Operand,
    pub info: RankInfo,
}

impl<'a> Task<'a> {
    /// With no `output`, `input` is the one buffer of a call in place. `types` are all that the caller has implied.
    pub fn new(
        pattern: Pattern<'a>,
        types: [Option<DataType>; 3],
        (input, output): (Operand, Option<Operand>),
        info: RankInfo,
    ) -> Result<Self> {
        let data_type = types.into_iter().flatten().next();
        let mut task = Self { pattern, data_type, input, output: output.unwrap_or(input), info };
        let problem = match data_type.zip(types.into_iter().flatten().find(|it| Some(*it) != data_type)) {
            Some((one, other)) => Err(format!("the elements cannot be both {} and {}", name(one), name(other))),
            None if output.is_none() => task.take_own_part().and_then(|()| task.check()),
            None => task.check(),
        };
        problem.map(|()| task).map_err(|text| Error::new(ErrorKind::InvalidArgument, text))
    }

    /// The `rank`th of the equal parts of `whole`.
    pub fn part_of(&self, whole: Operand, rank: usize) -> Operand {
        let len = whole.span.len / self.info.size;
        whole.part(rank * len, len)
    }

    pub fn reduction(&self, op: Op) -> (DataType, Op) {
        (self.data_type.expect("a reduction has been checked for its type"), op)
    }

    pub fn element_size(&self) -> usize {
        self.data_type.map_or(1, DataType::size)
    }

    pub fn call(&self) -> Call {
        let call = |len| Call::new(self.pattern.kind(), len).of(self.data_type);
        match self.pattern {
            Pattern::AllReduce(op) | Pattern::ReduceScatter(op) => call(self.input.span.len).by(op),
            Pattern::Broadcast { root } => call(self.input.span.len).from(root),
            Pattern::AllGather | Pattern::AllToAll => call(self.input.span.len),
            Pattern::UnevenAllToAll { .. } => call(0),
        }
    }

    /// This rank's share of the header's balance.
    pub fn balance(&self) -> u64 {
        let Pattern::UnevenAllToAll { sent, received } = self.pattern else { return 0 };
        let hash = |from: usize, to: usize, count: usize| {
            let digest = blake3::hash([from, to, count].map(usize::to_le_bytes).as_flattened());
            u64::from_le_bytes(*digest.as_bytes().first_chunk().expect("a digest is longer"))
        };
        let RankInfo { rank, size } = self.info;
        let difference = |peer: usize| hash(rank, peer, sent[peer]).wrapping_sub(hash(peer, rank, received[peer]));
        (0..size).map(difference).fold(0, u64::wrapping_add)
    }

    fn take_own_part(&mut self) -> Result<(), String> {
        let own = self.part_of(self.input, self.info.rank);
        match self.pattern {
            Pattern::ReduceScatter(_) => self.output = own,
            Pattern::AllGather => self.input = own,
            _ => return Ok(()),
        }
        self.check_divides(self.input.span.len.max(self.output.span.len))
    }

    fn check_divides(&self, len: usize) -> Result<(), String> {
        let (size, unit) = (self.info.size, self.data_type.map_or("bytes", name));
        let problem = || format!("a buffer of {len} bytes does not divide into {size} equal parts of whole {unit}");
        len.is_multiple_of(size * self.element_size()).then_some(()).ok_or_else(problem)
    }

    fn check(&self) -> Result<(), String> {
        let (Self { pattern, input, output, info: RankInfo { rank, size }, .. }, len) = (*self, self.input.span.len);
        let needs_type =
            matches!(pattern, Pattern::AllReduce(_) | Pattern::ReduceScatter(_) | Pattern::UnevenAllToAll { .. });
        match self.data_type {
            None if needs_type => {
                return Err("the buffer does not tell its elements' type; name it with data_type".into());
            }
            Some(it) if !len.is_multiple_of(it.size()) => {
                return Err(format!("a buffer of {len} bytes holds no whole number of {}", name(it)));
            }
            _ => {}
        }
        let expected = match pattern {
            Pattern::Broadcast { root } if root >= size => {
                return Err(format!("there is no rank {root} in a job of {size}"));
            }
            Pattern::AllReduce(_) | Pattern::Broadcast { .. } => len,
            Pattern::ReduceScatter(_) => self.check_divides(len).map(|()| len / size)?,
            Pattern::AllGather => len.saturating_mul(size),
            Pattern::AllToAll => self.check_divides(len).map(|()| len)?,
            Pattern::UnevenAllToAll { sent, received } => {
                self.check_counts(sent, "input", len)?;
                self.check_counts(received, "output", output.span.len)?;
                if sent[rank] != received[rank] {
                    return Err(format!(
                        "this rank sends itself {} elements, but expects {}",
                        sent[rank], received[rank]
                    ));
                }
                output.span.len
            }
        };
        if output.span.len != expected {
            let has = output.span.len;
            return Err(format!("an input of {len} bytes on {size} ranks needs an output of {expected}, not of {has}"));
        }
        let is_in_place = match pattern {
            Pattern::ReduceScatter(_) => output.span == self.part_of(input, rank).span,
            Pattern::AllGather => input.span == self.part_of(output, rank).span,
            Pattern::UnevenAllToAll { sent, received } => input.span == output.span && sent == received,
            _ => input.span == output.span,
        };
        if !is_in_place && input.span.intersection(output.span).len > 0 {
            return Err("the input and the output overlap, but not as in a call in place; keep them apart".into());
        }
        Ok(())
    }

    fn check_counts(&self, counts: &[usize], buffer: &str, len: usize) -> Result<(), String> {
        let total =
            counts.iter().fold(0usize, |sum, count| sum.saturating_add(*count)).saturating_mul(self.element_size());
        if counts.len() != self.info.size {
            Err(format!("the {buffer} has {} counts for {} ranks", counts.len(), self.info.size))
        } else if total > len {
            Err(format!("the {buffer}'s counts come to {total} bytes, but it has {len}"))
        } else {
            Ok(())
        }
    }
}

fn name(data_type: DataType) -> &'static str {
    data_type.into()
}
