//! A table with a value for some requests.
//!
//! It is not a `SecondaryMap`, which copies each value on its way in and out. Sends and receives are large and
//! short-lived, and those copies were a tenth of what a device message in a window costs.

use std::ops::{Index, IndexMut};

use slotmap::Key;
use smart_default::SmartDefault;

use crate::path::TransferId as RequestId;

#[derive(SmartDefault)]
pub(super) struct ByRequest<T>(Vec<Option<(RequestId, T)>>);

/// A request's place in its slot map, which the low half of its id gives.
fn position(id: RequestId) -> usize {
    id.data().as_ffi() as u32 as usize
}

impl<T> ByRequest<T> {
    /// Returns the value of a request. If it has none, that is built in its place.
    #[inline(always)]
    pub fn insert(&mut self, id: RequestId, value: impl FnOnce() -> T) -> &mut T {
        if self.0.len() <= position(id) {
            self.0.resize_with(position(id) + 1, || None);
        }
        match &mut self.0[position(id)] {
            Some((_, value)) => value,
            vacant => &mut vacant.insert((id, value())).1,
        }
    }

    pub fn get(&self, id: RequestId) -> Option<&T> {
        self.0.get(position(id))?.as_ref().filter(|(owner, _)| *owner == id).map(|(_, value)| value)
    }

    pub fn get_mut(&mut self, id: RequestId) -> Option<&mut T> {
        self.0.get_mut(position(id))?.as_mut().filter(|(owner, _)| *owner == id).map(|(_, value)| value)
    }

    /// Drops the value of a request that has one.
    #[inline]
    pub fn remove(&mut self, id: RequestId) {
        let slot = std::ptr::from_mut(&mut self.0[position(id)]);
        // An assignment would copy all of a `None` into place, which is as long as a value.
        // SAFETY: the slot is ours, and is written again after its drop even if that panics.
        unsafe {
            let _vacate = scopeguard::guard((), |()| slot.write(None));
            slot.drop_in_place();
        }
    }

    #[inline]
    pub fn take(&mut self, id: RequestId) -> Option<T> {
        self.0.get_mut(position(id))?.take_if(|(owner, _)| *owner == id).map(|(_, value)| value)
    }

    pub fn values_mut(&mut self) -> impl Iterator<Item = &mut T> {
        self.0.iter_mut().flatten().map(|(_, value)| value)
    }
}

impl<T> Index<RequestId> for ByRequest<T> {
    type Output = T;

    fn index(&self, id: RequestId) -> &T {
        self.get(id).expect("the request has a value")
    }
}

impl<T> IndexMut<RequestId> for ByRequest<T> {
    fn index_mut(&mut self, id: RequestId) -> &mut T {
        self.get_mut(id).expect("the request has a value")
    }
}
