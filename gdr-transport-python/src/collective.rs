//! A world's collectives. They block with the GIL released, and a signal handler's error aborts the world.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::sync::Arc;

use gdr_transport::{Collective, Op, RawBuffer, Result, Stream};
use pyo3::prelude::*;

use crate::array::{Access, Operand, named_stream};
use crate::context::named_counters;
use crate::error::{OrRaise, invalid};
use crate::waiting::duration;
use crate::world::World;

type Object<'a, 'py> = &'a Bound<'py, PyAny>;

/// A collective that this thread is in.
struct Waiting {
    world: Py<World>,
    interruption: Option<PyErr>,
}

thread_local! {
    /// The innermost is last. There are several if a signal handler has made a call.
    static WAITING: RefCell<Vec<Waiting>> = const { RefCell::new(Vec::new()) };
}

fn run_signal_handlers() {
    let interrupted = Python::try_attach(|py| {
        let interruption = py.check_signals().err()?;
        WAITING.with_borrow_mut(|all| {
            let waiting = all.last_mut()?;
            waiting.interruption.get_or_insert(interruption);
            Some(waiting.world.get().world.clone())
        })
    });
    interrupted.flatten().inspect(gdr_transport::World::abort);
}

/// A collective's arguments, as far as this crate checks them.
enum Pattern {
    AllReduce(Op),
    ReduceScatter(Op),
    Broadcast(usize),
    AllGather,
    AllToAll,
    UnevenAllToAll(Vec<usize>, Vec<usize>),
}

impl Pattern {
    fn new(name: &str, argument: Object) -> PyResult<Self> {
        let refuse = |text| move |_| invalid(argument.py(), format_args!("{text}, not {argument:?}"));
        Ok(match name {
            "all_reduce" => Self::AllReduce(op(argument)?),
            "reduce_scatter" => Self::ReduceScatter(op(argument)?),
            "broadcast" => Self::Broadcast(argument.extract().map_err(refuse("root must be a rank"))?),
            "all_gather" => Self::AllGather,
            _ if argument.is_none() => Self::AllToAll,
            _ => {
                let counts = argument.extract().map_err(refuse("sent and received must both be lists of counts"));
                counts.map(|(sent, received)| Self::UnevenAllToAll(sent, received))?
            }
        })
    }

    fn run(&self, call: Collective, input: RawBuffer, mut output: RawBuffer) -> Result<()> {
        match self {
            Self::AllReduce(op) => call.all_reduce_into(&input, &mut output, *op),
            Self::ReduceScatter(op) => call.reduce_scatter(&input, &mut output, *op),
            Self::Broadcast(root) => call.broadcast(&mut output, *root),
            Self::AllGather => call.all_gather(&input, &mut output),
            Self::AllToAll => call.all_to_all(&input, &mut output),
            Self::UnevenAllToAll(sent, received) => call.all_to_all_uneven(&input, sent, &mut output, received),
        }
    }
}

fn op(name: Object) -> PyResult<Op> {
    let ops = [Op::Sum, Op::Product, Op::Min, Op::Max, Op::Average];
    let found = name.extract::<&str>().ok().and_then(|name| ops.into_iter().find(|op| <&str>::from(op) == name));
    found.ok_or_else(|| invalid(name.py(), format_args!("op is {name:?}; give one of {:?}", ops.map(<&str>::from))))
}

struct Call {
    pattern: Pattern,
    input: Option<Operand>,
    output: Operand,
    stream: Option<Stream<'static>>,
}

impl Call {
    /// `None` if an array is not contiguous.
    fn new(
        rank: usize,
        mut pattern: Pattern,
        [input, output]: [Object; 2],
        stream: Option<Object>,
    ) -> PyResult<Option<Self>> {
        let (py, stream) = (input.py(), stream.map(named_stream).transpose()?);
        let access =
            if matches!(pattern, Pattern::Broadcast(root) if root == rank) { Access::Read } else { Access::Write };
        let input = (!input.is(output)).then(|| Operand::of(input, Access::Read, stream)).transpose()?;
        let (Some(output), None | Some(Some(_))) = (Operand::of(output, access, stream)?, &input) else {
            return Ok(None);
        };
        let (input, elements) = (input.flatten(), output.elements);
        if input.as_ref().is_some_and(|input| input.elements != elements) {
            return Err(invalid(py, "the input and the output have different dtypes"));
        }
        match &mut pattern {
            Pattern::AllReduce(op) | Pattern::ReduceScatter(op) => {
                *op = elements.reduction(*op).map_err(|text| invalid(py, text))?;
            }
            Pattern::UnevenAllToAll(sent, received) => {
                let parts = elements.size / elements.data_type().size();
                sent.iter_mut().chain(received).for_each(|count| *count = count.saturating_mul(parts));
            }
            _ => {}
        }
        let stream = output.stream_with(py, input.as_ref().unwrap_or(&output))?;
        Ok(Some(Self { pattern, input, output, stream }))
    }
}

/// Makes one call with the GIL released.
fn block<T: Send>(
    world: &Bound<'_, World>,
    timeout: Option<Object>,
    call: impl FnOnce(Collective) -> Result<T> + Send,
) -> PyResult<T> {
    let (py, collective) = (world.py(), world.get().world.collective());
    let timeout = timeout.map(PyAnyMethods::extract).transpose().and_then(|seconds| duration(py, seconds));
    let timeout = timeout.or_else(|error| refuse(world, None).and(Err(error)))?;
    let collective = timeout.map_or(collective, |timeout| collective.timeout(timeout));
    if WAITING.with_borrow(|all| all.iter().any(|it| it.world.is(world))) {
        return Err(invalid(py, "a signal handler cannot use the world whose collective it has interrupted"));
    }
    WAITING.with_borrow_mut(|all| all.push(Waiting { world: world.clone().unbind(), interruption: None }));
    let result = py.detach(|| Collective::with_hook(run_signal_handlers, || call(collective)));
    WAITING.with_borrow_mut(Vec::pop).and_then(|it| it.interruption).map_or_else(|| result.or_raise(py), Err)
}

/// Runs the collective with this name. It returns false, having done nothing, if an array is not contiguous.
#[pyfunction]
pub fn collective(
    world: &Bound<'_, World>,
    name: &str,
    argument: Object,
    array: Object,
    out: Object,
    timeout: Option<Object>,
    stream: Option<Object>,
) -> PyResult<bool> {
    let rank = world.get().world.rank();
    let call = Pattern::new(name, argument).and_then(|pattern| Call::new(rank, pattern, [array, out], stream));
    let Some(call) = call.or_else(|error| refuse(world, timeout).and(Err(error)))? else { return Ok(false) };
    let Call { pattern, input, output, stream } = &call;
    let (source, target) = (input.as_ref().unwrap_or(output).buffer, output.buffer);
    let data_type = output.elements.data_type();
    block(world, timeout, |call| {
        pattern.run(stream.map_or(call, |stream| call.stream(stream)).data_type(data_type), source, target)
    })?;
    Ok(true)
}

/// Takes the place of a collective whose arguments cannot be used, so that the other ranks get an error too.
#[pyfunction]
pub fn refuse(world: &Bound<'_, World>, timeout: Option<Object>) -> PyResult<()> {
    block(world, timeout, |call| {
        call.refuse();
        Ok(())
    })
}

#[pyfunction]
pub fn barrier(world: &Bound<'_, World>, timeout: Option<Object>) -> PyResult<()> {
    block(world, timeout, |call| call.barrier())
}

#[pyfunction]
pub fn split(world: &Bound<'_, World>, color: Object, key: Object, timeout: Option<Object>) -> PyResult<World> {
    let Some((color, key)) = color.extract().ok().zip(key.extract().ok()) else {
        refuse(world, timeout)?;
        let text = format_args!("color is {color:?} and key is {key:?}; give integers of 64 bits, the color from 0 up");
        return Err(invalid(world.py(), text));
    };
    let context = Arc::clone(&world.get().context);
    block(world, timeout, |call| call.split(color, key)).map(|world| World { world, context })
}

#[pyfunction]
pub fn abort(py: Python<'_>, world: &World) {
    py.detach(|| world.world.abort());
}

#[pyfunction]
pub fn collective_counters(py: Python<'_>, world: &World) -> BTreeMap<String, u64> {
    named_counters(&py.detach(|| world.world.counters()))
}
