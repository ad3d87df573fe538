//! Starts the engine's program on this node, and notices when it ends.

use std::ops::Range;
use std::process::ExitStatus;
use std::sync::Arc;

use anyhow::{Context, Result};
use futures::future::{BoxFuture, select_all};
use tokio::net::UnixListener;
use tokio::process::Child;

use super::adapter::{Adapter, Launch, Member};
use super::connector::{self, Connector};
use super::events::Endpoints;
use super::kernel_cache::{avoid_unwritable_folders, let_flashinfer_write};
use super::split::Split;
use super::supervisor::Supervisor;
use crate::engine::setup::Setup;

/// How a Python program exits when it cannot read its command line.
const USAGE_EXIT_CODE: i32 = 2;

#[derive(Debug, thiserror::Error)]
pub enum Exit {
    #[error("{0} does not accept its arguments; its log is above")]
    UnknownFlag(&'static str),
    #[error("{0} has ended ({1}); its log is above")]
    Other(&'static str, ExitStatus),
}

/// A program that may still be starting.
pub struct Launched {
    pub ranks: Vec<LaunchedRank>,
    /// Serves the connectors until the engine fails. Dropping it kills the engine.
    pub failure: BoxFuture<'static, anyhow::Error>,
}

/// One data-parallel rank, or the whole engine.
pub struct LaunchedRank {
    pub adapter: Box<dyn Adapter>,
    pub connector: Arc<Connector>,
    pub events: Endpoints,
    /// Of the program, which all ranks share.
    pub pid: u32,
}

pub fn launch(setup: &Setup, adapter: Box<dyn Adapter>, split: Split) -> Result<Launched> {
    let supervisor = Supervisor::new()?;
    let events = Endpoints::in_folder(supervisor.folder());
    let member = setup.group.rendezvous().map(|rendezvous| Member {
        number: setup.group.member(),
        rendezvous,
    });
    let mut command = adapter.command(&Launch {
        model_folder: setup.folder,
        events: &events,
        host: setup.host,
        split,
        member,
    })?;
    avoid_unwritable_folders(setup.spec.engine.kind, &mut command, std::env::var_os);
    if setup.spec.gpus > 0 {
        let_flashinfer_write(&mut command, supervisor.folder());
    }
    let sees_others_gpus = setup.gpu_share.of > usize::from(setup.spec.gpus);
    if setup.spec.gpus > 0 && sees_others_gpus {
        let devices = setup.gpu_share.devices(setup.spec.gpus);
        let uuids: Vec<&str> = devices.iter().map(|device| device.uuid.as_str()).collect();
        command.env("CUDA_VISIBLE_DEVICES", uuids.join(","));
    }
    connector::install(supervisor.folder(), &mut command)?;
    let numbers = split.ranks_of(setup.group.member());
    let listen = |rank| connector::listen(supervisor.folder(), rank);
    let listeners: Vec<UnixListener> = numbers.clone().map(listen).collect::<Result<_>>()?;

    let child = supervisor.spawn(command)?;
    let pid = child.id().context("the engine has ended")?;
    setup.group.share_activity_of(pid);
    let name = adapter.name();
    let mut ranks = Vec::new();
    let mut links = Vec::new();
    let adapters = one_per_rank(adapter, split, numbers.clone());
    for ((rank, adapter), listener) in numbers.zip(adapters).zip(listeners) {
        let connector = adapter.connector();
        links.push(Box::pin(connector.clone().serve(listener)));
        ranks.push(LaunchedRank {
            adapter,
            connector,
            events: events.of_rank(rank),
            pid,
        });
    }
    let failure = Box::pin(async move {
        let _supervisor = supervisor;
        tokio::select! {
            (error, ..) = select_all(links) => error,
            error = await_exit(name, child) => error,
        }
    });
    Ok(Launched { ranks, failure })
}

fn one_per_rank(
    whole: Box<dyn Adapter>,
    split: Split,
    ranks: Range<usize>,
) -> Vec<Box<dyn Adapter>> {
    if split.data == 1 {
        vec![whole]
    } else {
        ranks.map(|rank| whole.for_rank(rank)).collect()
    }
}

async fn await_exit(name: &'static str, mut child: Child) -> anyhow::Error {
    match child.wait().await {
        Ok(status) if status.code() == Some(USAGE_EXIT_CODE) => Exit::UnknownFlag(name).into(),
        Ok(status) => Exit::Other(name, status).into(),
        Err(error) => error.into(),
    }
}
