//! Child processes that end with their test.

use std::path::PathBuf;
use std::process::{ExitStatus, Stdio};

use rustix::process::{Pid, Resource, Rlimit, Signal, getrlimit, kill_process, setrlimit};
use tokio::io::{AsyncBufReadExt, BufReader, Lines};
use tokio::process::{Child, ChildStdout, Command};

use crate::wait::PATIENCE;

/// The `baton` that was built beside the running test or benchmark, unless `BATON_E2E_BINARY` names
/// another.
pub fn baton_path() -> PathBuf {
    if let Some(path) = std::env::var_os("BATON_E2E_BINARY") {
        return path.into();
    }
    let this_test = std::env::current_exe().unwrap();
    let deps_folder = this_test.parent().unwrap();
    let path = deps_folder.with_file_name("baton");
    assert!(
        path.exists(),
        "{} is missing; run `cargo build` in the same profile",
        path.display()
    );
    path
}

/// A command that runs [`baton_path`].
pub fn baton() -> Command {
    let mut command = Command::new(baton_path());
    command.kill_on_drop(true);
    command
}

/// Standard output, or standard error if the command fails.
pub async fn run(command: &mut Command) -> Result<String, String> {
    let output = tokio::time::timeout(PATIENCE, command.output())
        .await
        .expect("the command did not end")
        .unwrap();
    let text = |bytes| String::from_utf8(bytes).unwrap();
    if output.status.success() {
        Ok(text(output.stdout))
    } else {
        Err(text(output.stderr))
    }
}

/// Only for processes that the test started, itself or through `baton up`.
pub fn signal(pid: u64, signal: Signal) {
    kill_process(Pid::from_raw(pid as i32).unwrap(), signal).unwrap();
}

/// For a test that opens more connections than the usual limit of 1,024.
pub fn allow_many_files() {
    const WANTED: u64 = 10_240;
    let maximum = getrlimit(Resource::Nofile).maximum;
    let allowed = match maximum {
        Some(maximum) => maximum.min(WANTED),
        None => WANTED,
    };
    let limit = Rlimit {
        current: Some(allowed),
        maximum,
    };
    let _ = setrlimit(Resource::Nofile, limit);
}

/// For a server that must come back on the same port, or cannot choose its own.
pub fn free_port() -> u16 {
    let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    listener.local_addr().unwrap().port()
}

/// Killed on drop. Its log is shown if the test fails, and a deadlock in it fails the test.
pub struct Process {
    pub child: Child,
    pub pid: u64,
    output: Lines<BufReader<ChildStdout>>,
    log: tempfile::NamedTempFile,
}

impl Process {
    pub fn spawn(command: &mut Command) -> Self {
        let log = tempfile::NamedTempFile::new().unwrap();
        let stderr = std::fs::File::options().append(true).open(&log).unwrap();
        let mut child = command
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(stderr)
            .kill_on_drop(true)
            .spawn()
            .unwrap();
        let output = BufReader::new(child.stdout.take().unwrap()).lines();
        Self {
            pid: child.id().unwrap().into(),
            child,
            output,
            log,
        }
    }

    /// The next line of standard output that starts with `prefix`.
    pub async fn line(&mut self, prefix: &str) -> String {
        loop {
            let line = tokio::time::timeout(PATIENCE, self.output.next_line())
                .await
                .expect("the process printed nothing");
            let line = line.unwrap().expect("the process exited");
            if line.starts_with(prefix) {
                return line;
            }
        }
    }

    pub async fn exit(&mut self) -> ExitStatus {
        // `wait` would close standard input, which by itself ends a supervised process.
        let _input = self.child.stdin.take();
        tokio::time::timeout(PATIENCE, self.child.wait())
            .await
            .expect("the process did not exit")
            .unwrap()
    }

    pub fn log(&self) -> String {
        String::from_utf8_lossy(&std::fs::read(&self.log).unwrap()).into_owned()
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("---- log of process {} ----\n{}", self.pid, self.log());
        } else {
            // `baton up` restarts a child that aborts, so the test itself may not have noticed.
            let log = self.log();
            assert!(!log.contains("deadlock detected"), "{log}");
        }
    }
}
