//! Every released kind of buffer is still one. `scripts/surface` cannot see these, since the traits are sealed.

use std::sync::Arc;

use bytes::{Bytes, BytesMut};
use gdr_transport::{Buffer, BufferList, Context, RawBuffer, RecvBuffer, SendBuffer};
use zerocopy::{FromBytes, Immutable, IntoBytes};

#[derive(Debug, PartialEq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Particle {
    place: [f32; 3],
    id: u32,
}

const fn sends<B: SendBuffer + ?Sized>() {}
const fn sends_and_receives<B: SendBuffer + RecvBuffer + ?Sized>() {}

const _: () = {
    sends::<str>();
    sends::<String>();
    sends::<Bytes>();
    sends::<&[bool]>();
    sends::<Arc<[f64]>>();
    sends_and_receives::<[Particle]>();
    sends_and_receives::<[Particle; 3]>();
    sends_and_receives::<Vec<Particle>>();
    sends_and_receives::<Box<[Particle]>>();
    sends_and_receives::<BytesMut>();
    sends_and_receives::<Buffer>();
    sends_and_receives::<RawBuffer>();
    sends_and_receives::<BufferList<Vec<Particle>>>();
};

#[cfg(feature = "cudarc-0-19")]
const _: () = {
    use cudarc::driver::{CudaSlice, CudaView, CudaViewMut};
    sends::<CudaView<'_, Particle>>();
    sends_and_receives::<CudaSlice<Particle>>();
    sends_and_receives::<gdr_transport::SharedSlice<Particle>>();
    sends_and_receives::<CudaViewMut<'_, Particle>>();
};

#[test]
fn a_struct_that_derives_zerocopys_traits_arrives() -> gdr_transport::Result<()> {
    let context = Context::builder().set("GDRT_LINKS", "shm").build()?;
    let (outgoing, mut incoming) =
        ([Particle { place: [1.0, 2.0, 3.0], id: 7 }], [Particle { place: [0.0; 3], id: 0 }]);
    context.connect_to(&context.address()?)?.sendrecv(&outgoing, &mut incoming)?;
    assert_eq!(incoming, outgoing);
    Ok(())
}
