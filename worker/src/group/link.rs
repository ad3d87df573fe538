//! The connection between a leader and a follower: the fleet token's digest, and then one JSON
//! object per line in each direction.

use std::marker::PhantomData;
use std::sync::OnceLock;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use hashbrown::HashMap;
use parking_lot::Mutex;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader, Lines};
use tokio::net::TcpStream;
use tokio::net::tcp::{OwnedReadHalf, OwnedWriteHalf};
use tokio::sync::{mpsc, watch};
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

use crate::process_tree::ProcessTree;

/// Twice in each interval of the watchdog, which reads the CPU time that heartbeats carry.
pub const HEARTBEAT: Duration = Duration::from_millis(250);
/// A member that is silent for this long is frozen or cut off.
pub const SILENCE_LIMIT: Duration = Duration::from_secs(3);

/// Each message belongs to a request under way or is a heartbeat, which bounds the queue.
pub type Sender<T> = mpsc::UnboundedSender<T>;

pub struct Receiver<T> {
    lines: Lines<BufReader<OwnedReadHalf>>,
    message: PhantomData<fn() -> T>,
}

/// The connection closes when both halves have dropped.
pub fn open<Sent, Received>(stream: TcpStream) -> Result<(Sender<Sent>, Receiver<Received>)>
where
    Sent: Serialize + Send + 'static,
{
    stream.set_nodelay(true)?;
    let (reader, writer) = stream.into_split();
    let (sender, unsent) = mpsc::unbounded_channel();
    tokio::spawn(write_all(writer, unsent));
    let receiver = Receiver {
        lines: BufReader::new(reader).lines(),
        message: PhantomData,
    };
    Ok((sender, receiver))
}

async fn write_all<T: Serialize>(
    mut writer: OwnedWriteHalf,
    mut unsent: mpsc::UnboundedReceiver<T>,
) {
    while let Some(message) = unsent.recv().await {
        let mut line = serde_json::to_vec(&message).expect("a message is plain data");
        line.push(b'\n');
        if writer.write_all(&line).await.is_err() {
            return;
        }
    }
}

impl<T: DeserializeOwned> Receiver<T> {
    /// An error says what has become of the other member, as in "it went silent".
    pub async fn next(&mut self) -> Result<T> {
        let line = timeout(SILENCE_LIMIT, self.lines.next_line()).await;
        let line = line.map_err(|_| anyhow!("it went silent"))?;
        let line = line.ok().flatten().context("its connection has closed")?;
        serde_json::from_str(&line).context("it cannot be understood")
    }
}

/// What a member's links have learnt of the group as a whole.
#[derive(Default)]
pub struct Lifecycle {
    pub leaving: CancellationToken,
    pub engine_pid: OnceLock<u32>,
    /// By member. A follower has all others under the leader's number.
    processes: Mutex<HashMap<usize, ProcessTree>>,
    /// The first cause.
    failure: watch::Sender<Option<String>>,
}

impl Lifecycle {
    pub fn own_processes(&self) -> ProcessTree {
        let pid = self.engine_pid.get();
        pid.map(|pid| ProcessTree::read(*pid)).unwrap_or_default()
    }

    pub fn note_processes(&self, member: usize, processes: ProcessTree) {
        self.processes.lock().insert(member, processes);
    }

    /// Of those that other members have told of.
    pub fn processes_except(&self, member: usize) -> ProcessTree {
        let processes = self.processes.lock();
        let others = processes.iter().filter(|(other, _)| **other != member);
        others.fold(ProcessTree::default(), |sum, (_, tree)| {
            sum.with_other_node(*tree)
        })
    }

    pub fn fail(&self, cause: String) {
        self.failure.send_modify(|failure| {
            failure.get_or_insert(cause);
        });
    }

    pub async fn broken(&self) -> anyhow::Error {
        let mut failures = self.failure.subscribe();
        let failure = failures.wait_for(Option::is_some).await;
        let cause = failure.ok().and_then(|failure| failure.clone());
        anyhow!(cause.unwrap_or_default())
    }
}
