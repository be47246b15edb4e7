//! Graphs, each a chain of captured work with nodes that record events beside it.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use crate::abi::{Handle, In, Out};
use crate::driver::{self, Driver, fresh_id};
use crate::error::{Error, Result, ensure};
use crate::queue::Marker;
use crate::user_object::UserObject;

#[derive(Clone, Default)]
pub struct Graph {
    /// The handles of the chain's nodes, which a capture lends to its caller.
    pub handles: Vec<Handle>,
    chain: Vec<Node>,
    records: Vec<Record>,
    pub objects: Vec<Arc<UserObject>>,
}

#[derive(Clone)]
pub enum Node {
    Work(Arc<dyn Fn() + Send + Sync>),
    /// It waits for what the event stood for when the graph was launched.
    Wait(Handle),
}

#[derive(Clone)]
struct Record {
    node: Handle,
    event: Handle,
    dependencies: Vec<Handle>,
}

impl Graph {
    pub fn push(&mut self, node: Node) {
        self.handles.push(fresh_id());
        self.chain.push(node);
    }

    /// How many nodes of the chain have run when `node` has. `None` if it is not of this graph.
    fn position(&self, node: Handle) -> Option<usize> {
        let Some(record) = self.records.iter().find(|record| record.node == node) else {
            return self.handles.binary_search(&node).ok().map(|index| index + 1);
        };
        Some(record.dependencies.iter().filter_map(|node| self.position(*node)).max().unwrap_or(0))
    }

    /// The dependencies of `to`, which can be changed only for a node that records an event.
    fn dependencies(&mut self, from: Handle, to: Handle) -> Result<&mut Vec<Handle>> {
        ensure(self.position(from).is_some() && self.position(to).is_some(), Error::INVALID_VALUE)?;
        let record = self.records.iter_mut().find(|record| record.node == to);
        record.map(|record| &mut record.dependencies).ok_or(Error::NOT_SUPPORTED)
    }
}

pub struct Executable {
    /// Each launch holds it too, and with it the user objects.
    graph: Arc<Graph>,
    /// Launches never overlap, whatever their streams.
    last_launch: Marker,
}

impl Driver {
    pub fn graph(&mut self, handle: Handle) -> Result<&mut Graph> {
        self.graphs.get_mut(&handle).ok_or(Error::INVALID_VALUE)
    }

    fn executable(&mut self, handle: Handle) -> Result<&mut Executable> {
        self.executables.get_mut(&handle).ok_or(Error::INVALID_VALUE)
    }
}

pub fn destroy(graph: Handle) -> Result {
    driver::lock()?.graphs.remove(&graph).map(drop).ok_or(Error::INVALID_VALUE)
}

pub fn add_record(out: Out<Handle>, graph: Handle, dependencies: In<Handle>, count: usize, event: Handle) -> Result {
    let mut driver = driver::lock()?;
    ensure(driver.events.contains_key(&event), Error::INVALID_VALUE)?;
    let (graph, node) = (driver.graph(graph)?, fresh_id());
    let dependencies = if count == 0 { Vec::new() } else { dependencies.slice(count)?.to_vec() };
    ensure(dependencies.iter().all(|node| graph.position(*node).is_some()), Error::INVALID_VALUE)?;
    out.set(node)?;
    graph.records.push(Record { node, event, dependencies });
    Ok(())
}

pub fn add_edges(graph: Handle, from: In<Handle>, to: In<Handle>, count: usize) -> Result {
    let mut driver = driver::lock()?;
    for (from, to) in from.slice(count)?.iter().zip(to.slice(count)?) {
        let dependencies = driver.graph(graph)?.dependencies(*from, *to)?;
        ensure(!dependencies.contains(from), Error::INVALID_VALUE)?;
        dependencies.push(*from);
    }
    Ok(())
}

pub fn remove_edges(graph: Handle, from: In<Handle>, to: In<Handle>, count: usize) -> Result {
    let mut driver = driver::lock()?;
    for (from, to) in from.slice(count)?.iter().zip(to.slice(count)?) {
        let dependencies = driver.graph(graph)?.dependencies(*from, *to)?;
        dependencies.remove(dependencies.iter().position(|it| it == from).ok_or(Error::INVALID_VALUE)?);
    }
    Ok(())
}

pub fn instantiate(out: Out<Handle>, graph: Handle, flags: u64) -> Result {
    const DEVICE_LAUNCH: u64 = 4;
    let mut driver = driver::lock()?;
    driver.current()?;
    let graph = Arc::new(driver.graph(graph)?.clone());
    let has_events = !graph.records.is_empty() || graph.chain.iter().any(|node| matches!(node, Node::Wait(_)));
    ensure(flags & DEVICE_LAUNCH == 0 || !has_events, Error::INVALID_VALUE)?;
    let handle = fresh_id();
    out.set(handle)?;
    driver.executables.insert(handle, Executable { graph, last_launch: Marker::default() });
    Ok(())
}

pub fn destroy_executable(executable: Handle) -> Result {
    driver::lock()?.executables.remove(&executable).map(drop).ok_or(Error::INVALID_VALUE)
}

pub fn upload(executable: Handle, stream: Handle) -> Result {
    let mut driver = driver::lock()?;
    driver.executable(executable)?;
    driver.enqueue(stream, None, || ()).map(drop)
}

pub fn launch(handle: Handle, stream: Handle) -> Result {
    let mut driver = driver::lock()?;
    let executable = driver.executable(handle)?;
    let (graph, previous) = (Arc::clone(&executable.graph), executable.last_launch.clone());
    driver.prepare_launch(stream)?;
    let mut awaited = HashMap::new();
    for node in &graph.chain {
        if let Node::Wait(event) = node {
            awaited.insert(*event, driver.event_marker(*event)?);
        }
    }
    let records: Vec<_> = graph.records.iter().map(|it| (graph.position(it.node).unwrap_or(0), it.event)).collect();
    // The chain is queued in pieces, so that an event can stand for the end of one.
    let ends: BTreeSet<_> = records.iter().map(|(position, _)| *position).chain([graph.chain.len()]).collect();
    let (awaited, mut start, mut last) = (Arc::new(awaited), 0, previous);
    for end in ends {
        let (graph, awaited) = (Arc::clone(&graph), Arc::clone(&awaited));
        last = driver.enqueue(stream, Some(last), move || {
            for node in &graph.chain[start..end] {
                match node {
                    Node::Work(work) => work(),
                    Node::Wait(event) => awaited[event].wait(),
                }
            }
        })?;
        for (_, event) in records.iter().filter(|(position, _)| *position == end) {
            driver.record_at(*event, last.clone())?;
        }
        start = end;
    }
    driver.executable(handle)?.last_launch = last;
    Ok(())
}
