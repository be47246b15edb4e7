//! Graphs, each a chain of captured work.

use std::sync::Arc;

use crate::abi::{Handle, Out};
use crate::driver::{self, Driver, fresh_id};
use crate::error::{Error, Result};
use crate::queue::Marker;
use crate::user_object::UserObject;

#[derive(Clone, Default)]
pub struct Graph {
    pub nodes: Vec<Arc<dyn Fn() + Send + Sync>>,
    pub objects: Vec<Arc<UserObject>>,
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

pub fn instantiate(out: Out<Handle>, graph: Handle, _flags: u64) -> Result {
    let mut driver = driver::lock()?;
    driver.current()?;
    let graph = Arc::new(driver.graph(graph)?.clone());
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
    let launch = driver.enqueue(stream, Some(previous), move || graph.nodes.iter().for_each(|node| node()))?;
    driver.executable(handle)?.last_launch = launch;
    Ok(())
}
