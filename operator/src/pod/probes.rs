//! The probes by which the kubelet notices a frozen process or a stalled engine.

use baton_crds::names::{LIVENESS_PATH, PROBE_ARGUMENTS, READINESS_PATH};
use k8s_openapi::api::core::v1::{Container, ExecAction, HTTPGetAction, Probe, TCPSocketAction};
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;

/// For a process that is known to answer on the named `port`.
pub fn add_over_http(container: &mut Container, port: &str) {
    let get = |path: &str| Probe {
        http_get: Some(HTTPGetAction {
            path: Some(path.into()),
            port: IntOrString::String(port.into()),
            ..Default::default()
        }),
        ..Default::default()
    };
    container.readiness_probe = Some(readiness(get(READINESS_PATH)));
    container.liveness_probe = Some(liveness(get(LIVENESS_PATH)));
}

/// For a worker whose image may be too old to have a health port. The probes run the image's own
/// `program`, which passes them if it is that old.
pub fn add_through_program(container: &mut Container, program: &str) {
    // The other probes wait for this one. Every release opens this port when its engine is ready.
    container.startup_probe = Some(Probe {
        tcp_socket: Some(TCPSocketAction {
            port: IntOrString::String("grpc".into()),
            host: None,
        }),
        period_seconds: Some(2),
        // A download may take any time.
        failure_threshold: Some(i32::MAX),
        ..Default::default()
    });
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
    container.readiness_probe = Some(readiness(run(READINESS_PATH)));
    container.liveness_probe = Some(liveness(run(LIVENESS_PATH)));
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
