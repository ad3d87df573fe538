//! What the rest of the worker can ask of its engine.

use anyhow::Result;
use baton_protocol::Ticket;
use tokio::sync::{mpsc, oneshot};

use crate::fetch::Fetch;
use crate::request::Request;
use crate::stall_detector::StallDetector;

/// When the queue is full, routers' streams wait for the engine's next step.
const MAX_QUEUED_COMMANDS: usize = 1024;

pub enum Command {
    Submit(Box<Request>),
    /// Stops a request or ends its lease.
    Cancel(Ticket),
    /// A decode worker has pulled all that this process has of a prefill's blocks.
    Pulled(Ticket),
    /// A decode need wait no longer for its prefill. If that has not started, it never will.
    PrefillSettled {
        ticket: Ticket,
        has_started: bool,
    },
    /// A fetch that the scheduler asked for has ended.
    Fetched(Ticket, Box<Fetch>),
    /// Blocks were released outside the engine.
    Wake,
    /// Requests under way offload nothing more. With `device`, the device cache is emptied and they
    /// add nothing to that either.
    Clear {
        device: bool,
        done: oneshot::Sender<Result<()>>,
    },
}

/// The sending end of the engine's queue.
#[derive(Clone)]
pub struct Commands {
    sender: mpsc::Sender<Command>,
    pub stall_detector: StallDetector,
}

impl Commands {
    pub fn channel() -> (Self, mpsc::Receiver<Command>) {
        let (sender, inbox) = mpsc::channel(MAX_QUEUED_COMMANDS);
        let commands = Self {
            sender,
            stall_detector: StallDetector::default(),
        };
        (commands, inbox)
    }

    pub async fn send(&self, command: Command) {
        let is_work = matches!(command, Command::Submit(_));
        // If the engine has stopped, the process is about to exit.
        let Ok(permit) = self.sender.reserve().await else {
            return;
        };
        self.stall_detector
            .give_command(is_work, || permit.send(command));
    }

    pub fn wake(&self) {
        // A full queue wakes it too.
        let _ = self.sender.try_send(Command::Wake);
    }
}
