//! The world: the ranks of a job, an endpoint for each, and their collectives.

mod collectives;

use std::collections::HashMap;
use std::net::IpAddr;
use std::ops::DerefMut;
use std::sync::{Arc, OnceLock};
use std::time::Instant;
use std::{fmt, io};

use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

use crate::bootstrap::launchers::{self, Introduction, RankInfo};
use crate::bootstrap::{Address, ContextId, ips_in_use};
use crate::collective::{self, Group, GroupHandle, Kind, Op};
use crate::context::Context;
use crate::endpoint::Endpoint;
use crate::error::{Error, ErrorKind, Result};
use crate::os::Monitor;
use crate::protocol::PeerId;

/// The ranks of a job, numbered from 0, with an endpoint for each that is connected on first use, and their
/// [collectives](crate::Collective).
///
/// Clones share the world. Dropping the last leaves the job's collectives; endpoints stay open until the context closes.
///
/// ```
/// # fn main() -> gdr_transport::Result<()> {
/// let world = gdr_transport::World::join(&gdr_transport::Context::new()?)?;
/// let partner = world.endpoint(world.size() - 1 - world.rank())?;
///
/// let mut inbox = [0usize];
/// partner.sendrecv(&[world.rank()], &mut inbox)?;
/// assert_eq!(world.rank_of(partner.id()), Some(inbox[0]));
/// world.barrier()
/// # }
/// ```
#[derive(Clone)]
pub struct World(Arc<Shared>);

struct Shared {
    launcher: &'static str,
    info: RankInfo,
    local_rank: usize,
    members: Vec<Member>,
    ranks: Arc<HashMap<ContextId, usize>>,
    handle: Arc<GroupHandle>,
    /// Dropped before the context, whose close may wait, so that a barrier elsewhere fails promptly. A collective takes it
    /// out while it runs.
    group: Monitor<Option<Box<Group>>>,
    context: Context,
}

struct Member {
    address: Address,
    endpoint: OnceLock<Endpoint>,
}

impl Member {
    /// Keeps the endpoint that a call to this member has given, or names its rank in the error.
    fn keep(&self, rank: usize, connected: Result<Endpoint>) -> Result<Endpoint> {
        let connected = connected.map_err(|error| Error::new(error.kind(), format_args!("rank {rank}: {error}")))?;
        Ok(self.endpoint.get_or_init(|| connected).clone())
    }
}

/// What each rank tells all the others.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
struct RankAddress {
    host: [u8; 16],
    address: [u8; Address::LEN],
}

impl World {
    /// Joins the job that this process was started in. Every rank must call it, and it returns once all have.
    ///
    /// It finds the launcher from the environment: `gdrt run`, PMIx (Open MPI, Slurm), PMI-1 (MPICH), torchrun, plain
    /// `srun`, or `GDRT_ROOT`. With none, the process is rank 0 of 1. A rank that has not joined within
    /// `GDRT_CONNECT_TIMEOUT` is an [`ErrorKind::Timeout`].
    pub fn join(context: &Context) -> Result<Self> {
        Self::form(context, |ours| launchers::introduce(context.engine().settings(), ours))
    }

    /// Joins a job of `size` ranks through the caller's own collective, such as `MPI_Allgather`.
    ///
    /// `all_gather` is called once, on this thread, with this rank's bytes and a buffer `size` times as long, which it
    /// must fill with every rank's bytes in order of rank. The bytes hold a secret, so don't log them.
    /// A context may be in any number of worlds.
    pub fn with_all_gather(
        context: &Context,
        rank: usize,
        size: usize,
        all_gather: impl FnOnce(&[u8], &mut [u8]) -> io::Result<()>,
    ) -> Result<Self> {
        let info = RankInfo::new(rank, size).map_err(|problem| Error::new(ErrorKind::InvalidArgument, problem))?;
        Self::form(context, |ours| launchers::introduce_by_callback(info, ours, all_gather))
    }

    /// This process's number, from 0.
    pub fn rank(&self) -> usize {
        self.0.info.rank
    }

    /// How many ranks there are.
    pub fn size(&self) -> usize {
        self.0.info.size
    }

    /// How many lower ranks are on this host. Use it to choose a GPU.
    pub fn local_rank(&self) -> usize {
        self.0.local_rank
    }

    /// How the ranks found each other: `pmix`, `pmi-1`, `torchrun`, `root`, `callback` or `none`.
    pub fn launcher(&self) -> &str {
        self.0.launcher
    }

    /// The endpoint for `rank`, which may be this one. The first call connects, unless that rank already has.
    ///
    /// The other rank need not call anything. What it sent can be received even if it has exited since.
    pub fn endpoint(&self, rank: usize) -> Result<Endpoint> {
        let member = self.member(rank)?;
        match member.endpoint.get() {
            Some(endpoint) => Ok(endpoint.clone()),
            None => member.keep(rank, self.context().connect_to(&member.address)),
        }
    }

    /// [`endpoint`](Self::endpoint) without blocking the executor. It is cancel-safe.
    pub async fn endpoint_async(&self, rank: usize) -> Result<Endpoint> {
        let member = self.member(rank)?;
        match member.endpoint.get() {
            Some(endpoint) => Ok(endpoint.clone()),
            None => member.keep(rank, self.context().connect_to_async(&member.address).await),
        }
    }

    /// This rank's neighbours in a Cartesian grid of all ranks, for a [`Halo`](crate::Halo): for each axis, the endpoints
    /// beyond its lower and its upper end. `ranks` has how many lie along each axis, and the last axis runs fastest, as
    /// in MPI. A `periodic` axis wraps around, and any other has no neighbour beyond its ends.
    ///
    /// It is a collective: every rank calls it, and it fails on all unless they give the same arguments.
    pub fn neighbours(
        &self,
        ranks: impl AsRef<[usize]>,
        periodic: impl AsRef<[bool]>,
    ) -> Result<Vec<[Option<Endpoint>; 2]>> {
        let (ranks, periodic, size) = (ranks.as_ref(), periodic.as_ref(), self.size());
        // Ranks that disagree would wait for ever for faces that nobody sends. The maximum of both signs shows that.
        let words = ranks.iter().map(|count| *count as u64).chain(periodic.iter().map(|it| u64::from(*it)));
        let digest = words.fold(1u64, |digest, word| digest.wrapping_mul(0x9e37_79b9_7f4a_7c15) ^ word);
        let mut extremes = [digest, !digest];
        self.all_reduce(&mut extremes, Op::Max)?;
        if extremes != [digest, !digest] {
            let text = format!(
                "the ranks disagree on their grid; rank {} gives {ranks:?} ranks along the axes, and {periodic:?} for periodic",
                self.rank()
            );
            return Err(Error::new(ErrorKind::InvalidArgument, text));
        }
        if periodic.len() != ranks.len() {
            let text = format!(
                "the grid of ranks has {} axes, but {} are said to be periodic or not",
                ranks.len(),
                periodic.len()
            );
            return Err(Error::new(ErrorKind::InvalidArgument, text));
        }
        if ranks.iter().try_fold(1usize, |all, count| all.checked_mul(*count)) != Some(size) {
            let text = format!("a grid of {ranks:?} ranks does not fit this job, which has {size}");
            return Err(Error::new(ErrorKind::InvalidArgument, text));
        }
        let along = |axis: usize| {
            let (count, stride) = (ranks[axis], ranks[axis + 1..].iter().product::<usize>());
            let at = self.rank() / stride % count;
            let beyond = |step: usize, is_at_end: bool| {
                let rank = self.rank() - at * stride + (at + step) % count * stride;
                (periodic[axis] || !is_at_end).then(|| self.endpoint(rank)).transpose()
            };
            Ok([beyond(count - 1, at == 0)?, beyond(1, at == count - 1)?])
        };
        (0..ranks.len()).map(along).collect()
    }

    /// The rank of the peer that a transfer, an envelope or an error names, if it is one of this world.
    pub fn rank_of(&self, peer: PeerId) -> Option<usize> {
        self.0.ranks.get(&self.context().context_of(peer)?).copied()
    }

    /// The context that the endpoints belong to.
    pub fn context(&self) -> &Context {
        &self.0.context
    }

    /// Waits until every rank has called it, however long that takes. It fails if a rank has left or died instead,
    /// or if the context is closed, which the other ranks take as leaving.
    ///
    /// Collectives use connections of their own, so no receive can match their messages. It does not wait for transfers.
    pub fn barrier(&self) -> Result<()> {
        self.collective().barrier()
    }

    /// [`barrier`](Self::barrier) without blocking the executor.
    ///
    /// It is cancel-safe: after a drop, the next call of either form goes on with the same barrier. Other ranks may
    /// wait in it until then.
    pub async fn barrier_async(&self) -> Result<()> {
        self.context().engine().check_open()?;
        let group = self.0.group.wait_async(Option::take).await;
        self.lend(group).barrier_async().await
    }

    /// The group, once no other thread's collective has it.
    pub(crate) fn take_group(&self, deadline: Option<Instant>) -> Result<impl DerefMut<Target = Box<Group>>> {
        self.context().engine().check_open()?;
        self.0.group.wait(deadline, Option::take).map(|group| self.lend(group)).ok_or_else(|| self.0.handle.time_out())
    }

    /// Puts the group back when the collective that has taken it ends, or is dropped.
    fn lend(&self, group: Box<Group>) -> impl DerefMut<Target = Box<Group>> {
        scopeguard::guard(group, |group| self.0.group.update(|place| *place = Some(group)))
    }

    /// The ranks of each color form a job of their own, with this world as their launcher.
    pub(crate) fn split_by(&self, color: u64, key: i64, deadline: Option<Instant>) -> Result<Self> {
        let mut group = self.take_group(deadline)?;
        let table = group.gather(Kind::Split, [color, key as u64].as_bytes(), deadline)?;
        let row =
            |rank: usize| <[u64; 2]>::read_from_prefix(&table[16 * rank..]).expect("it has a row for each rank").0;
        let mut members: Vec<_> = (0..self.size()).filter(|rank| row(*rank)[0] == color).collect();
        members.sort_by_key(|rank| row(*rank)[1] as i64);
        let rank = members.iter().position(|rank| *rank == self.rank());
        let info = rank.map(|rank| RankInfo { rank, size: members.len() });
        let mut gathered = None;
        let formed = Self::form(self.context(), |ours| {
            let info = info.ok_or_else(|| Error::new(ErrorKind::Protocol, "the ranks' colors came back altered"))?;
            let ours = ours.preferring(group.best_ips.iter().copied());
            let table = gathered.insert(group.gather(Kind::Join, ours.as_bytes(), deadline)).clone()?;
            let address = |rank: usize| Address::from_bytes(&table[members[rank] * Address::LEN..][..Address::LEN]);
            let neighbours = info.neighbours().map(address).collect::<Result<_>>()?;
            Ok(Introduction { launcher: self.0.launcher, info, neighbours, proven_ips: group.best_ips.clone() })
        });
        formed.map_err(|error| if gathered.is_some() { error } else { group.fail(Kind::Split, error) })
    }

    fn member(&self, rank: usize) -> Result<&Member> {
        self.0.members.get(rank).ok_or_else(|| {
            Error::new(ErrorKind::InvalidArgument, format_args!("there is no rank {rank} in a job of {}", self.size()))
        })
    }

    /// The launcher only introduces neighbours in a tree. Everything else travels along that tree.
    fn form(context: &Context, introduce: impl FnOnce(&Address) -> Result<Introduction>) -> Result<Self> {
        let address = context.address()?;
        let private = collective::control_context(context)?;
        let Introduction { launcher, info, neighbours, mut proven_ips } = introduce(&private.address()?)?;
        let mut group = Box::new(Group::connect(context, private, info, &neighbours)?);
        if address.is_partial() && context.engine().settings().interfaces.0.is_empty() {
            // The tree's connections are among these now, whichever side was able to call.
            proven_ips.extend(ips_in_use());
        }
        let address = address.preferring(proven_ips);

        let ours =
            RankAddress { host: this_host(), address: address.as_bytes().try_into().expect("its length is fixed") };
        let deadline = collective::deadline(Some(context.engine().settings().connect_timeout));
        let table = group.gather(Kind::Join, ours.as_bytes(), deadline).map_err(|error| match error.kind() {
            ErrorKind::Timeout => Error::new(error.kind(), format_args!("{error} (GDRT_CONNECT_TIMEOUT)")),
            _ => error,
        })?;
        let table = <[RankAddress]>::ref_from_bytes(&table).expect("it has a row for each rank");
        let local_rank = table[..info.rank].iter().filter(|row| row.host == ours.host).count();
        let member =
            |row: &RankAddress| Ok(Member { address: Address::from_bytes(&row.address)?, endpoint: OnceLock::new() });
        let mut members: Vec<Member> = table.iter().map(member).collect::<Result<_>>()?;
        complete_addresses(&mut members, table);
        group.best_ips = members[info.rank].address.hosts().collect();
        let ranks = Arc::new(index(&members)?);
        context.engine().set_ranks(&ranks)?;

        crate::log::debug!(rank = info.rank, size = info.size, launcher, "joined the job");
        let (handle, group, context) = (Arc::clone(&group.handle), Monitor::new(Some(group)), context.clone());
        Ok(Self(Arc::new(Shared { launcher, info, local_rank, members, ranks, handle, group, context })))
    }
}

impl fmt::Debug for World {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = f.debug_struct("World");
        fields.field("rank", &self.rank()).field("size", &self.size()).field("launcher", &self.launcher()).finish()
    }
}

/// Adds to each address that had no room for all of its host's IP addresses the best ones of the host's other ranks. A
/// rank whose neighbours are all on its own host has learnt of no route, but some rank of every host has.
fn complete_addresses(members: &mut [Member], table: &[RankAddress]) {
    /// How many are taken from one rank, and for one host.
    const FROM_A_RANK: usize = 4;
    const FOR_A_HOST: usize = 10;
    let mut best: HashMap<_, Vec<IpAddr>> = HashMap::new();
    // Every rank's first comes before any rank's second.
    for place in 0..FROM_A_RANK {
        for (member, row) in members.iter().zip(table).filter(|(member, _)| member.address.is_partial()) {
            let best = best.entry(row.host).or_default();
            let ip = member.address.hosts().nth(place).filter(|ip| best.len() < FOR_A_HOST && !best.contains(ip));
            best.extend(ip);
        }
    }
    for (Member { address, .. }, row) in members.iter_mut().zip(table).filter(|(it, _)| it.address.is_partial()) {
        let shared = best.get(&row.host).into_iter().flatten().copied();
        *address = address.preferring(address.hosts().take(1).chain(shared));
    }
}

fn index(members: &[Member]) -> Result<HashMap<ContextId, usize>> {
    let mut ranks = HashMap::with_capacity(members.len());
    for (rank, member) in members.iter().enumerate() {
        if let Some(other) = ranks.insert(member.address.context_id(), rank) {
            let text = format!("ranks {other} and {rank} joined with the same context; give each rank its own");
            return Err(Error::new(ErrorKind::InvalidArgument, text));
        }
    }
    Ok(ranks)
}

/// An id for this host, from its boot id and its name: hosts may share a name, and containers a kernel.
fn this_host() -> [u8; 16] {
    let mut hasher = blake3::Hasher::new();
    hasher.update(&std::fs::read("/proc/sys/kernel/random/boot_id").unwrap_or_default());
    hasher.update(rustix::system::uname().nodename().to_bytes());
    *hasher.finalize().as_bytes().first_chunk().expect("a digest is longer")
}
