//! The collectives of a world.

use std::ffi::{c_int, c_void};
use std::mem::MaybeUninit;
use std::ptr;

use gdr_transport::{Collective, DataType, Op, RawBuffer};

use crate::arguments::{buffer, const_array, output, required};
use crate::boundary::{Failure, Result, call};
use crate::options::{Terms, gdrt_options};
use crate::status::gdrt_status;
use crate::world::{adopt, from_int, gdrt_world};

/// The type of the elements that are reduced: a `GDRT_TYPE_*`.
pub type gdrt_type = u32;
/// `int8_t`.
pub const GDRT_TYPE_INT8: gdrt_type = 1;
/// `uint8_t`.
pub const GDRT_TYPE_UINT8: gdrt_type = 2;
/// `int16_t`.
pub const GDRT_TYPE_INT16: gdrt_type = 3;
/// `uint16_t`.
pub const GDRT_TYPE_UINT16: gdrt_type = 4;
/// `int32_t`.
pub const GDRT_TYPE_INT32: gdrt_type = 5;
/// `uint32_t`.
pub const GDRT_TYPE_UINT32: gdrt_type = 6;
/// `int64_t`.
pub const GDRT_TYPE_INT64: gdrt_type = 7;
/// `uint64_t`.
pub const GDRT_TYPE_UINT64: gdrt_type = 8;
/// CUDA's `__half`. It is combined as `float`, and rounded once.
pub const GDRT_TYPE_HALF: gdrt_type = 9;
/// CUDA's `__nv_bfloat16`. It is combined as `float`, and rounded once.
pub const GDRT_TYPE_BFLOAT16: gdrt_type = 10;
/// `float`.
pub const GDRT_TYPE_FLOAT: gdrt_type = 11;
/// `double`.
pub const GDRT_TYPE_DOUBLE: gdrt_type = 12;

/// How the ranks' elements are combined, in order of rank: a `GDRT_OP_*`. A NaN on any rank gives NaN.
///
/// No operation has the number of a type, so that swapping the two arguments is an error.
pub type gdrt_op = u32;
/// The sum. Integers wrap around.
pub const GDRT_OP_SUM: gdrt_op = 101;
/// The product. Integers wrap around.
pub const GDRT_OP_PRODUCT: gdrt_op = 102;
/// The least.
pub const GDRT_OP_MIN: gdrt_op = 103;
/// The greatest.
pub const GDRT_OP_MAX: gdrt_op = 104;
/// The sum divided by the number of ranks. For integers it cannot overflow, and is rounded towards zero.
pub const GDRT_OP_AVERAGE: gdrt_op = 105;

fn reduction(data_type: gdrt_type, op: gdrt_op) -> Result<(DataType, Op)> {
    let data_type = match data_type {
        GDRT_TYPE_INT8 => DataType::I8,
        GDRT_TYPE_UINT8 => DataType::U8,
        GDRT_TYPE_INT16 => DataType::I16,
        GDRT_TYPE_UINT16 => DataType::U16,
        GDRT_TYPE_INT32 => DataType::I32,
        GDRT_TYPE_UINT32 => DataType::U32,
        GDRT_TYPE_INT64 => DataType::I64,
        GDRT_TYPE_UINT64 => DataType::U64,
        GDRT_TYPE_HALF => DataType::F16,
        GDRT_TYPE_BFLOAT16 => DataType::Bf16,
        GDRT_TYPE_FLOAT => DataType::F32,
        GDRT_TYPE_DOUBLE => DataType::F64,
        _ => return Err(Failure::invalid(format_args!("{data_type} is no GDRT_TYPE_*"))),
    };
    let op = match op {
        GDRT_OP_SUM => Op::Sum,
        GDRT_OP_PRODUCT => Op::Product,
        GDRT_OP_MIN => Op::Min,
        GDRT_OP_MAX => Op::Max,
        GDRT_OP_AVERAGE => Op::Average,
        _ => return Err(Failure::invalid(format_args!("{op} is no GDRT_OP_*"))),
    };
    Ok((data_type, op))
}

/// A buffer whose length is the product of `factors`.
///
/// # Safety
/// As for [`buffer`].
unsafe fn sized(pointer: *const c_void, factors: &[usize]) -> Result<RawBuffer> {
    let len = factors.iter().try_fold(1usize, |len, factor| len.checked_mul(*factor));
    // SAFETY: passed on to the caller.
    unsafe {
        buffer(pointer, len.ok_or_else(|| Failure::invalid("the buffer's length overflows; is a count negative?"))?)
    }
}

/// Runs a collective on the arguments that `check` makes, given the world's size. If that fails, the other ranks are told.
///
/// # Safety
/// As for [`Terms::read`].
unsafe fn collective<A>(
    world: Option<&gdrt_world>,
    options: *const gdrt_options,
    check: impl FnOnce(usize) -> Result<A>,
    run: impl FnOnce(Collective, A) -> gdr_transport::Result<()>,
) -> gdrt_status {
    call(|| {
        let world = &required(world, "world")?.world;
        // SAFETY: passed on to the caller.
        let terms = unsafe { Terms::read(options) }.inspect_err(|_| world.collective().refuse())?;
        let call = terms.timeout.map_or(world.collective(), |timeout| world.collective().timeout(timeout));
        let arguments = match terms.send_layout.or(terms.recv_layout) {
            Some(_) => Err(Failure::invalid("collectives take no layout")),
            None => check(world.size()),
        };
        let arguments = arguments.inspect_err(|_| call.refuse())?;
        Ok(run(terms.stream.map_or(call, |stream| call.stream(stream)), arguments)?)
    })
}

/// Reduces the `count` elements of every rank's `input` into `output`, which may be the same buffer. Every rank gets the
/// same bits, and so does every run.
///
/// This holds for all collectives. Every rank must make the same calls in the same order. Each blocks until its output is
/// visible to the CPU and to every stream, and takes the time-out and the stream of `options`. If ranks disagree on a call,
/// or one's arguments cannot be used, all get `GDRT_ERROR_INVALID_ARGUMENT` and the world can be used on. After any other
/// error every later collective of the world fails, on every rank.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gdrt_world_all_reduce(
    world: Option<&gdrt_world>,
    input: *const c_void,
    output: *mut c_void,
    count: usize,
    r#type: gdrt_type,
    op: gdrt_op,
    options: *const gdrt_options,
) -> gdrt_status {
    // SAFETY: the C contract.
    unsafe {
        let check = |_| {
            let (data_type, op) = reduction(r#type, op)?;
            Ok((sized(input, &[count, data_type.size()])?, sized(output, &[count, data_type.size()])?, data_type, op))
        };
        collective(world, options, check, |call, (input, mut output, data_type, op)| {
            call.data_type(data_type).all_reduce_into(&input, &mut output, op)
        })
    }
}

/// Reduces `input`, which has `count` elements for each rank, and leaves this rank's `count` of the result in `output`.
/// That may be this rank's own part of `input`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gdrt_world_reduce_scatter(
    world: Option<&gdrt_world>,
    input: *const c_void,
    output: *mut c_void,
    count: usize,
    r#type: gdrt_type,
    op: gdrt_op,
    options: *const gdrt_options,
) -> gdrt_status {
    // SAFETY: the C contract.
    unsafe {
        let check = |ranks| {
            let (data_type, op) = reduction(r#type, op)?;
            let size = data_type.size();
            Ok((sized(input, &[ranks, count, size])?, sized(output, &[count, size])?, data_type, op))
        };
        collective(world, options, check, |call, (input, mut output, data_type, op)| {
            call.data_type(data_type).reduce_scatter(&input, &mut output, op)
        })
    }
}

/// Copies `len` bytes from the `buffer` of rank `root` to that of every other.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gdrt_world_broadcast(
    world: Option<&gdrt_world>,
    buffer: *mut c_void,
    len: usize,
    root: c_int,
    options: *const gdrt_options,
) -> gdrt_status {
    // SAFETY: the C contract.
    unsafe {
        let check = |_| Ok((sized(buffer, &[len])?, from_int(root, "root")?));
        collective(world, options, check, |call, (mut buffer, root)| call.broadcast(&mut buffer, root))
    }
}

/// Fills `output` with the `len` bytes of every rank's `input`, in order of rank. `input` may be this rank's own part of it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gdrt_world_all_gather(
    world: Option<&gdrt_world>,
    input: *const c_void,
    output: *mut c_void,
    len: usize,
    options: *const gdrt_options,
) -> gdrt_status {
    // SAFETY: the C contract.
    unsafe {
        let check = |ranks| Ok((sized(input, &[len])?, sized(output, &[ranks, len])?));
        collective(world, options, check, |call, (input, mut output)| call.all_gather(&input, &mut output))
    }
}

/// Sends each rank its `len` bytes of `input`, and fills `output` with those from them. The two may be the same buffer.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gdrt_world_all_to_all(
    world: Option<&gdrt_world>,
    input: *const c_void,
    output: *mut c_void,
    len: usize,
    options: *const gdrt_options,
) -> gdrt_status {
    // SAFETY: the C contract.
    unsafe {
        let check = |ranks| Ok((sized(input, &[ranks, len])?, sized(output, &[ranks, len])?));
        collective(world, options, check, |call, (input, mut output)| call.all_to_all(&input, &mut output))
    }
}

/// As `gdrt_world_all_to_all`, with `input_lens[r]` bytes for rank `r`, and `output_lens[r]` from it. The parts follow each
/// other from the start of each buffer. A length must be the same at both of its ranks.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gdrt_world_all_to_all_uneven(
    world: Option<&gdrt_world>,
    input: *const c_void,
    input_lens: *const usize,
    output: *mut c_void,
    output_lens: *const usize,
    options: *const gdrt_options,
) -> gdrt_status {
    // SAFETY: the C contract.
    unsafe {
        let side = |pointer, lens, ranks, name| -> Result<_> {
            let lens: &[usize] = const_array(lens, ranks, name)?;
            Ok((buffer(pointer, lens.iter().fold(0, |sum, len| len.saturating_add(sum)))?, lens))
        };
        let check = |ranks| {
            Ok((side(input, input_lens, ranks, "input_lens")?, side(output, output_lens, ranks, "output_lens")?))
        };
        collective(world, options, check, |call, ((input, sent), (mut output, received))| {
            call.data_type(DataType::U8).all_to_all_uneven(&input, sent, &mut output, received)
        })
    }
}

/// Makes a world of the ranks that give the same `color`, numbered in order of `key`, and then of their ranks here.
///
/// It shares this world's context, and is otherwise independent: other threads may use it meanwhile, and it may outlive
/// this one.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gdrt_world_split(
    world: Option<&gdrt_world>,
    color: u64,
    key: i64,
    options: *const gdrt_options,
    out: Option<&mut MaybeUninit<*mut gdrt_world>>,
) -> gdrt_status {
    let out = output(out, "out", ptr::null_mut());
    let split =
        |call: Collective, (home, out): (_, &mut _)| call.split(color, key).map(|part| *out = adopt(home, part));
    // SAFETY: the C contract.
    unsafe { collective(world, options, |_| Ok((&required(world, "world")?.home, out?)), split) }
}

/// Ends the collective that is running, on any thread, and fails all later ones. It does not wait for that.
///
/// They give `GDRT_ERROR_CANCELLED` here, and `GDRT_ERROR_PEER_FAILED` on the other ranks.
#[unsafe(no_mangle)]
pub extern "C" fn gdrt_world_abort(world: Option<&gdrt_world>) -> gdrt_status {
    call(|| required(world, "world").map(|it| it.world.abort()))
}
