//! What must hold for any bytes in place of a frame.

use zerocopy::IntoBytes;

use super::{Parser, assert_plain};
use crate::protocol::{Access, Ending, Exposed, Frame, HandleKind, MAX_WINDOWS, MessageId, Outbox, Refusal, Window};
use crate::route::{Reason, Route};

pub(crate) const HEADER: Parser = Parser {
    check,
    seeds: || conversation().iter().map(|(frame, payload)| [&frame.encode(), &payload[..]].concat()).collect(),
};

/// A frame of every kind, with its payload.
pub(crate) fn conversation() -> Vec<(Frame, Vec<u8>)> {
    let id = Outbox::new().open(()).expect("room for one");
    let (gpu, route, reason, export, len) = (Some(1), Route::EAGER_HOST, Reason::Slower, 5, 40);
    let windows = [Window::new(export, 0, 8), Window::new(export + 1, 64, 32)].as_bytes().to_vec();
    let announce = |exposed| Frame::Announce {
        id,
        tag: 7,
        word: 9,
        len,
        gpu,
        exportable: true,
        bounced: false,
        urgency: crate::protocol::Urgency::Alone,
        exposed,
    };
    let access = Access { secret: [3; _], is_put: true, offset: 8, len, notifies: true, tag: 7, word: 9 };
    let with_payload = [
        (Frame::Eager { tag: 7, word: 9, on_device: true, staged: Some(reason) }, vec![1; 20]),
        (Frame::Accept { id, len, route, gpu, bounced: false }, windows.clone()),
        (Frame::Offer { id }, windows),
        (Frame::Chunk { id }, vec![2; len / 2]),
        (Frame::Chunk { id }, vec![3; len / 2]),
        (Frame::Closed { id, ending: Ending::Delivered { route } }, id.bits().to_le_bytes().to_vec()),
        (Frame::Gpu { gpu: 1, uuid: [4; _], mps: false, trial_seed: 1, trial_slot: 2 }, vec![5; 64]),
        (Frame::Export { export, kind: HandleKind::CudaLegacy, len, gpu }, vec![6; 64]),
        (Frame::SendLayout { id }, vec![8; 24]),
        (Frame::RecvLayout { id }, vec![9; 24]),
        (Frame::AccessLayout { offset: 0 }, vec![10; 24]),
        (Frame::Proxy, vec![7; 16]),
    ];
    let bare = [
        Frame::Credit { bytes: 4096 },
        announce(Exposed::No),
        announce(Exposed::ByAddress { address: 4096 }),
        announce(Exposed::ByKey { address: 4096, keys: [1; _] }),
        announce(Exposed::InExport { export, offset: 8 }),
        Frame::Withdraw { id },
        Frame::Decline { id, reason },
        Frame::RingChunk { id, export, offset: 0, len },
        Frame::RingFree { export, offset: 0 },
        Frame::Pushed { id },
        Frame::Abort { id, ending: Ending::NoPath { reason } },
        Frame::Unmatched { id },
        Frame::Body { id, on_device: true, staged: Some(reason) },
        Frame::Keep { id, len },
        Frame::Confirm { id },
        Frame::OfferBounce { id, mark: 7, offset: 4096 },
        Frame::Closed { id, ending: Ending::NoPath { reason } },
        Frame::Revoke { export },
        Frame::Ping { warm: true, gpu },
        Frame::Pong { gpu, ipc: Some(reason) },
        Frame::Unmappable { export },
        Frame::Serving { id, route },
        Frame::Matched { id },
        Frame::Owning { priority: 1, gpu: 1, is_uncontended: true },
        Frame::Help { id, len, address: 4096 },
        Frame::Helped { id, len },
        Frame::Access { id: 1, access, layout_len: 24 },
        Frame::Reply { id: 1 },
        Frame::Served { id: 1, refusal: Some(Refusal::ReadOnly) },
        Frame::Leaving,
        Frame::Goodbye,
    ];
    with_payload.into_iter().chain(bare.map(|frame| (frame, Vec::new()))).collect()
}

fn check(input: &[u8]) -> bool {
    let Ok(frame) = Frame::decode(input).map_err(assert_plain) else { return false };
    let header = frame.encode();
    assert_eq!(Frame::decode(&header), Ok(frame));
    assert_eq!(Frame::decode(&input[..header.len()]), Ok(frame), "it depends on bytes past its fields");
    assert!(Frame::decode(&input[..header.len() - 1]).is_err(), "{frame:?} is taken without its last byte");
    if let Frame::Announce { len, .. } | Frame::Accept { len, .. } | Frame::Credit { bytes: len } = frame {
        assert!(isize::try_from(len).is_ok());
    }

    let payload = &input[header.len()..];
    if let Ok(windows) = Window::parse_list(payload) {
        assert!(windows.len() <= MAX_WINDOWS && windows.as_bytes() == payload);
    }
    if let Ok(ids) = MessageId::parse_list(payload) {
        assert!(ids.flat_map(|id| id.bits().to_le_bytes()).eq(payload.iter().copied()));
    }
    true
}
