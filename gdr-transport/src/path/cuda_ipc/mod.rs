//! The `cuda-ipc` path: copies from GPU to GPU, through mappings that [`lending`](super::lending) provides.

mod landing;
mod ring;
mod timing;
mod trial;

pub(crate) use landing::Landing;
pub(super) use ring::DeviceRing;
pub(super) use timing::Timing;
pub(super) use trial::TrialBuffer;
pub(crate) use trial::TrialOffer;

use super::Device;
use crate::cuda::{Kernels, Move};
use crate::os::Span;

/// A longer copy gains nothing from sharing a launch.
const BATCH_LIMIT: usize = 8 << 20;

impl<A> Device<A> {
    /// With `urgent` its end is reported by itself, rather than together with the copies that follow at once.
    ///
    /// # Safety
    /// Both spans must be device memory that stays mapped until `then` comes back from `poll`.
    pub unsafe fn copy_on_device(&mut self, target: Span, source: Span, urgent: bool, then: A) {
        self.on_device.launch();
        // SAFETY: passed on to the caller.
        self.on_device.track(unsafe { self.on_device.stream.copy(target, source) }, then);
        if urgent {
            self.on_device.flag();
        }
    }

    /// By a kernel if possible, which reports its own end and can do many copies at once. Within one GPU the driver's
    /// copy runs on the compute engine too, so this takes nothing more from the application.
    ///
    /// # Safety
    /// As for [`copy_on_device`](Self::copy_on_device), and every byte must be mapped in this GPU's own memory.
    pub unsafe fn copy_within_gpu(&mut self, target: Span, source: Span, then: A) {
        if !self.on_device.has_batches()
            && let Some((kernels, trial)) = Kernels::if_loaded(&self.gpu).zip(self.trial.as_ref())
        {
            self.on_device.enable_batches(kernels, trial.zeroed_word());
        }
        // SAFETY: passed on to the caller; `copy_on_device` launches first.
        unsafe {
            if self.on_device.has_batches() && source.len <= BATCH_LIMIT {
                self.on_device.gather(Move { to: target.address, from: source.address, len: source.len }, then);
            } else {
                self.copy_on_device(target, source, false, then);
            }
        }
    }
}
