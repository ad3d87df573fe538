//! A worker's handle on one schema process.

use std::io;
use std::os::fd::OwnedFd;
use std::path::PathBuf;
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, Result};
use serde::Serialize;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixStream;
use tokio::process::Command;
use tokio::sync::{mpsc, oneshot};
use tokio_util::sync::CancellationToken;

use super::messages::{
    AnswerId, CompileRequest, MaskRequest, Reply, SchemaId, Setup, decode_reply, frame,
};

/// The hidden command of `baton` that calls [`super::run_child`].
const SUBCOMMAND: &str = "schema-process";
/// A process that takes longer over one request is killed. A trial reaches its CPU limit long
/// before.
const COMPILE_DEADLINE: Duration = Duration::from_secs(120);
const MASK_DEADLINE: Duration = Duration::from_secs(10);

/// Why a request has no result.
pub enum Failure {
    /// By llguidance, with its reason.
    Refused(String),
    /// The process died, or was killed at the deadline, while it worked on this request.
    Crashed,
    /// The process had ended before this request's turn came.
    Gone,
}

/// Dropping it kills the process.
pub struct SchemaProcess {
    compiling: Queue,
    masking: Queue,
    ended: CancellationToken,
}

/// It needs no limit of its own: it holds at most two requests per schema and per answer.
type Queue = mpsc::UnboundedSender<Call>;

struct Call {
    request: Vec<u8>,
    result: oneshot::Sender<Result<Vec<u8>, Failure>>,
}

impl SchemaProcess {
    pub async fn start(setup: &Setup) -> Result<Self> {
        let process = Self::spawn().context("cannot start a process for schemas")?;
        let started = call(&process.compiling, setup).await;
        anyhow::ensure!(started.is_ok(), "a process for schemas ended as it started");
        Ok(process)
    }

    fn spawn() -> io::Result<Self> {
        let (compile_socket, childs_input) = socket_pair()?;
        let (mask_socket, childs_output) = socket_pair()?;
        let mut child = Command::new(own_binary()?)
            .arg0("baton")
            .arg(SUBCOMMAND)
            // Idle threads' stacks, and arenas that cannot use each other's free memory, would
            // count against its memory limit. So would the symbols for a backtrace.
            .env("TOKIO_WORKER_THREADS", "1")
            .env("MALLOC_ARENA_MAX", "1")
            .env("RUST_BACKTRACE", "0")
            .stdin(childs_input)
            .stdout(childs_output)
            .stderr(Stdio::null())
            // A terminal's Ctrl-C must not reach it while the worker drains.
            .process_group(0)
            .kill_on_drop(true)
            .spawn()?;
        let ended = CancellationToken::new();
        let watched = ended.clone();
        tokio::spawn(async move {
            watched.run_until_cancelled(child.wait()).await;
            watched.cancel();
            let _ = child.kill().await;
        });
        Ok(Self {
            compiling: start_queue(compile_socket, COMPILE_DEADLINE, ended.clone()),
            masking: start_queue(mask_socket, MASK_DEADLINE, ended.clone()),
            ended,
        })
    }

    pub fn has_ended(&self) -> bool {
        self.ended.is_cancelled()
    }

    /// Gives by how many bytes the process grew.
    pub async fn compile(&self, schema: SchemaId, text: &str) -> Result<u64, Failure> {
        let text = text.to_owned();
        let growth = call(&self.compiling, &CompileRequest::Compile { schema, text }).await?;
        let growth = growth.try_into().expect("the reply is a u64");
        Ok(u64::from_le_bytes(growth))
    }

    /// Adds tokens to an answer, and gives the bits of its next mask.
    pub async fn advance(
        &self,
        answer: AnswerId,
        schema: SchemaId,
        tokens: &[u32],
    ) -> Result<Vec<u8>, Failure> {
        let request = MaskRequest::Advance {
            answer,
            schema,
            tokens: tokens.to_vec(),
        };
        call(&self.masking, &request).await
    }

    pub fn forget_schema(&self, schema: SchemaId) {
        drop(enqueue(&self.compiling, &CompileRequest::Forget(schema)));
    }

    pub fn forget_answer(&self, answer: AnswerId) {
        drop(enqueue(&self.masking, &MaskRequest::Forget(answer)));
    }
}

impl Drop for SchemaProcess {
    fn drop(&mut self) {
        self.ended.cancel();
    }
}

/// On Linux, this path still works after the file has been replaced by an upgrade.
fn own_binary() -> io::Result<PathBuf> {
    if cfg!(target_os = "linux") {
        Ok("/proc/self/exe".into())
    } else {
        std::env::current_exe()
    }
}

/// Our end, and the child's.
fn socket_pair() -> io::Result<(UnixStream, OwnedFd)> {
    let (ours, childs) = std::os::unix::net::UnixStream::pair()?;
    ours.set_nonblocking(true)?;
    Ok((UnixStream::from_std(ours)?, childs.into()))
}

/// One task owns the socket, so that a caller that gives up never leaves half a message on it.
fn start_queue(mut socket: UnixStream, deadline: Duration, ended: CancellationToken) -> Queue {
    let (queue, mut calls) = mpsc::unbounded_channel::<Call>();
    tokio::spawn(async move {
        while let Some(Some(call)) = ended.run_until_cancelled(calls.recv()).await {
            let reply = tokio::time::timeout(deadline, exchange(&mut socket, &call.request)).await;
            let result = match reply {
                Ok(Ok(reply)) => reply.map_err(Failure::Refused),
                Ok(Err(_)) | Err(_) => {
                    ended.cancel();
                    Err(Failure::Crashed)
                }
            };
            let _ = call.result.send(result);
        }
    });
    queue
}

async fn exchange(socket: &mut UnixStream, request: &[u8]) -> io::Result<Reply> {
    socket.write_all(&frame(request)).await?;
    let mut reply = vec![0; socket.read_u32_le().await? as usize];
    socket.read_exact(&mut reply).await?;
    Ok(decode_reply(reply))
}

fn enqueue(queue: &Queue, request: &impl Serialize) -> oneshot::Receiver<Result<Vec<u8>, Failure>> {
    let request = serde_json::to_vec(request).expect("a request is plain data");
    let (result, receiver) = oneshot::channel();
    // If the process has ended, the receiver says so.
    let _ = queue.send(Call { request, result });
    receiver
}

async fn call(queue: &Queue, request: &impl Serialize) -> Result<Vec<u8>, Failure> {
    enqueue(queue, request).await.unwrap_or(Err(Failure::Gone))
}
