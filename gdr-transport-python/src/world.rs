//! The ranks of a job.

use std::io;
use std::sync::{Arc, mpsc};

use gdr_transport::Result;
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedBytes;

use crate::context::Context;
use crate::error::{OrRaise, invalid};
use crate::operation::{Operation, none};
use crate::party::Party;
use crate::process::{OpenContext, Process, in_background};
use crate::report::PeerId;
use crate::waiting::{lock, until};

#[pyclass(frozen, module = "gdr_transport._native")]
pub struct World {
    pub world: gdr_transport::World,
    pub context: Arc<OpenContext>,
}

/// A join on a thread of its own. Launchers' calls cannot be cancelled, so after Ctrl-C it goes on for the next call.
pub struct Joining {
    outcome: mpsc::Receiver<Result<gdr_transport::World>>,
    context: Arc<OpenContext>,
}

impl Joining {
    fn start(context: &Arc<OpenContext>) -> Self {
        let (sender, outcome) = mpsc::channel();
        in_background((sender, Arc::clone(context)), |(sender, context)| {
            _ = sender.send(gdr_transport::World::join(&context));
        });
        Self { outcome, context: Arc::clone(context) }
    }
}

#[pymethods]
impl World {
    #[staticmethod]
    fn join(py: Python<'_>, context: &Context) -> PyResult<Self> {
        let interrupted = &Process::get().interrupted_join;
        let earlier = lock(interrupted).take().filter(|it| Arc::ptr_eq(&it.context, &context.0));
        let mut joining = match earlier.map(|it| (it.outcome.try_recv(), it)) {
            Some((Ok(Ok(world)), Joining { context, .. })) => return Ok(Self { world, context }),
            Some((Err(mpsc::TryRecvError::Empty), earlier)) => earlier,
            _ => py.detach(|| Joining::start(&context.0)),
        };
        let outcome = &mut joining.outcome;
        let world = until(py, move |slice| mpsc::Receiver::recv_timeout(outcome, slice).ok()).and_then(|world| {
            // A join that has ended just after Ctrl-C stays for the next call too.
            let Err(interruption) = py.check_signals() else { return Ok(world) };
            let (sender, outcome) = mpsc::channel();
            _ = sender.send(world);
            joining.outcome = outcome;
            Err(interruption)
        });
        match world {
            Ok(world) => Ok(Self { world: world.or_raise(py)?, context: joining.context }),
            Err(interruption) => {
                *lock(interrupted) = Some(joining);
                Err(interruption)
            }
        }
    }

    /// The context of a join that Ctrl-C has interrupted.
    #[staticmethod]
    fn interrupted() -> Option<Context> {
        lock(&Process::get().interrupted_join).as_ref().map(|it| Context(Arc::clone(&it.context)))
    }

    #[staticmethod]
    fn with_all_gather(py: Python<'_>, context: &Context, rank: usize, size: usize, call: Py<PyAny>) -> PyResult<Self> {
        let mut raised = None;
        let all_gather = |ours: &[u8], all: &mut [u8]| {
            Python::attach(|py| gather(call.bind(py), ours, all)).map_err(|error| {
                raised = Some(error);
                io::Error::other("all_gather raised an exception")
            })
        };
        let world = py.detach(|| gdr_transport::World::with_all_gather(&context.0, rank, size, all_gather));
        raised.map_or_else(|| Ok(Self { world: world.or_raise(py)?, context: Arc::clone(&context.0) }), Err)
    }

    fn describe(&self) -> (usize, usize, usize, &str) {
        (self.world.rank(), self.world.size(), self.world.local_rank(), self.world.launcher())
    }

    fn endpoint(&self, rank: usize) -> Operation {
        let (world, context) = (self.world.clone(), Arc::clone(&self.context));
        Operation::new(&self.context, async move { Ok(Party::peer(world.endpoint_async(rank).await?, &context)) })
    }

    fn rank_of(&self, py: Python<'_>, peer: &PeerId) -> Option<usize> {
        py.detach(|| self.world.rank_of(peer.0))
    }

    fn barrier(&self) -> Operation {
        let world = self.world.clone();
        Operation::new(&self.context, async move { world.barrier_async().await.map(none) })
    }
}

fn gather(call: &Bound<'_, PyAny>, ours: &[u8], all: &mut [u8]) -> PyResult<()> {
    let (parts, size) = (call.call1((ours,))?.extract::<Vec<PyBackedBytes>>()?, all.len() / ours.len());
    if parts.len() != size || parts.iter().any(|part| part.len() != ours.len()) {
        let text = format_args!("all_gather must return the bytes that each of the {size} ranks gave it, in a list");
        return Err(invalid(call.py(), text));
    }
    all.chunks_mut(ours.len()).zip(parts).for_each(|(place, part)| place.copy_from_slice(&part));
    Ok(())
}
