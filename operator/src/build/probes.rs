//! The probes by which the kubelet notices a frozen process or a stalled engine.

use baton_crds::names::{LIVENESS_PATH, PROBE_ARGUMENTS, READINESS_PATH};
use k8s_openapi::api::core::v1::{ExecAction, HTTPGetAction, Probe, TCPSocketAction};
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;

pub struct Probes {
    pub startup: Option<Probe>,
    pub readiness: Probe,
    pub liveness: Probe,
}

impl Probes {
    /// For a process that is known to answer on the named `port`.
    pub fn over_http(port: &str) -> Self {
        let get = |path: &str| Probe {
            http_get: Some(HTTPGetAction {
                path: Some(path.into()),
                port: IntOrString::String(port.into()),
                ..Default::default()
            }),
            ..Default::default()
        };
        Self {
            startup: None,
            readiness: readiness(get(READINESS_PATH)),
            liveness: liveness(get(LIVENESS_PATH)),
        }
    }

    /// For a worker whose image may be too old to have a health port. The probes run the image's own
    /// `program`, which passes them if it is that old.
    pub fn through_program(program: &str) -> Self {
        let run = |path: &str| {
            let mut command = vec![program.to_owned()];
            command.extend(PROBE_ARGUMENTS.map(String::from));
            command.push(path.into());
            Probe {
                exec: Some(ExecAction {
                    command: Some(command),
                }),
                ..Default::default()
            }
        };
        // Every release opens this port when its engine is ready. A download may take any time.
        let startup = Probe {
            tcp_socket: Some(TCPSocketAction {
                port: IntOrString::String("grpc".into()),
                host: None,
            }),
            period_seconds: Some(2),
            failure_threshold: Some(i32::MAX),
            ..Default::default()
        };
        Self {
            startup: Some(startup),
            readiness: readiness(run(READINESS_PATH)),
            liveness: liveness(run(LIVENESS_PATH)),
        }
    }
}

/// A frozen process is unready after 8 s at most.
fn readiness(check: Probe) -> Probe {
    Probe {
        period_seconds: Some(2),
        timeout_seconds: Some(2),
        failure_threshold: Some(3),
        ..check
    }
}

/// A frozen process is killed after 30 to 40 s.
fn liveness(check: Probe) -> Probe {
    Probe {
        period_seconds: Some(5),
        timeout_seconds: Some(5),
        failure_threshold: Some(6),
        // It cannot act on SIGTERM, so the pod's grace period would only delay its restart.
        termination_grace_period_seconds: Some(2),
        ..check
    }
}
