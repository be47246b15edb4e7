//! The `cuda-ipc` path: copies from GPU to GPU, through mappings that [`lending`](super::lending) provides.

mod landing;
mod ring;
mod trial;

pub(crate) use landing::Landing;
pub(super) use ring::DeviceRing;
pub(super) use trial::TrialBuffer;
pub(crate) use trial::TrialOffer;

use super::Device;
use crate::os::Span;

impl<A> Device<A> {
    /// With `urgent` its end is reported by itself, rather than together with the copies that follow at once.
    ///
    /// # Safety
    /// Both spans must be device memory that stays mapped until `then` comes back from `poll`.
    pub unsafe fn copy_on_device(&mut self, target: Span, source: Span, urgent: bool, then: A) {
        // SAFETY: passed on to the caller.
        self.on_device.track(unsafe { self.on_device.stream.copy(target, source) }, then);
        if urgent {
            self.on_device.flag();
        }
    }
}
