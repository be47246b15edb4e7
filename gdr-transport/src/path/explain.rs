//! Which route a buffer would take to one of the same kind, by the same call that chooses for a message.

use std::sync::Arc;

use super::connection::Connection;
use super::exposure::can_expose_address;
use super::resources::Resources;
use super::transfer::RemoteBuffer;
use crate::config::Size;
use crate::cuda::{Gpu, Kernels, kernels_reach};
use crate::gdr::SMALL_COPY_LIMIT;
use crate::memory::Located;
use crate::report::Explanation;
use crate::route::{self, Copier, Facts, Path, Plan, Reason};

pub(crate) fn explain(connection: &mut Connection, resources: &mut Resources, buffer: &Located) -> Explanation {
    let (span, their_gpu) = (buffer.span, connection.gpus.recent);
    let exportable = connection.is_exportable(resources, buffer);
    let on_device = buffer.is_on_device();
    let alike = RemoteBuffer {
        gpu: buffer.gpu().and(their_gpu),
        on_device,
        exportable,
        bounced: buffer.is_bounced(),
        has_layout: false,
    };
    let mut facts = Facts {
        is_unmatched: connection.eager_route(resources, buffer).is_some(),
        has_address: !exportable && can_expose_address(connection, buffer),
        in_place: !on_device && connection.moves_in_place(resources, buffer, buffer.len()),
        ..connection.facts(resources, buffer, alike)
    };
    if let Some(gpu) = buffer.gpu()
        && route::choose(&facts, &resources.model).is_ok_and(|route| route.path == Path::Gdr)
        && let Err(cause) = resources.register_device(gpu, span)
    {
        facts.failures.note(Plan::ZeroCopy, connection.note(cause));
    }
    let mut route = route::choose(&facts, &resources.model).ok();
    let mut passed_over = route::passed_over(&facts, &resources.model);
    let (path, gpu) = (route.map(|route| route.path), buffer.gpu().map(|gpu| &resources.gpus[gpu].gpu));
    let mut copier = None;
    let has_kernel = |gpu: &&Arc<Gpu>| Kernels::if_loaded(gpu).is_some() && kernels_reach(gpu, &buffer.view());
    let packer = buffer
        .layout
        .as_ref()
        .and(gpu)
        .map(|gpu| if has_kernel(&gpu) { Copier::GpuKernel } else { Copier::CopyEngine });
    if let Some(route) = route.as_mut().filter(|_| packer == Some(Copier::CopyEngine)) {
        route.reason = Some(Reason::NoKernel);
    }
    if let Some(gpu) = gpu.filter(|_| path == Some(Path::Staged)) {
        match if let Some(packer) = packer {
            Ok(packer)
        } else if span.len <= SMALL_COPY_LIMIT {
            resources.gdr.copier_for(gpu, span.len)
        } else {
            Ok(Copier::CopyEngine)
        } {
            Ok(found) => copier = Some(found),
            Err(cause) => {
                passed_over.push((Path::Staged, connection.note(cause)));
                route = None;
            }
        }
    }

    let mut details = connection.transport.network().map_or_else(Vec::new, |network| network.fallback_causes());
    // That reason is about one buffer, which may have been another.
    let applies = |reason| reason != Reason::NotRegistrable || passed_over.contains(&(Path::Gdr, reason));
    let last_fallback = connection.last_fallback.iter().filter(|it| applies(it.reason));
    details.extend(last_fallback.map(|it| format!("{}: {}", it.reason.name(), it.detail)));
    if path == Some(Path::CudaIpc) && gpu.is_some_and(|gpu| Kernels::if_loaded(gpu).is_none()) {
        details.push(
            "not batched: short copies within a GPU take a call each until the kernels are loaded, as warm_up does"
                .into(),
        );
    }
    let place = match (gpu, their_gpu.and_then(|gpu| connection.gpus.get(gpu))) {
        (None, _) if buffer.is_bounced() => "on a GPU, while a stream waits".into(),
        (None, _) => "of host memory to host memory".into(),
        (Some(ours), None) => format!("on GPU {}, if the peer, which uses none yet, takes another GPU", ours.ordinal),
        (Some(ours), Some(theirs)) => {
            let which = if theirs.uuid == ours.uuid { "the same" } else { "another" };
            format!("on GPU {} to the same kind of memory on {which} GPU", ours.ordinal)
        }
    };
    let pieces = buffer.layout.as_ref().map(|it| format!(" in {} pieces", it.pieces().count())).unwrap_or_default();
    Explanation {
        subject: format!("{}{pieces} {place}", Size(buffer.len())),
        link: facts.link,
        route,
        passed_over,
        copier,
        details,
    }
}
