//! What can make a condition false.

use std::fmt;

#[derive(Debug, Clone, PartialEq)]
pub struct Problem {
    pub reason: Reason,
    pub message: String,
    /// It is not expected to go away until somebody changes something.
    pub is_lasting: bool,
}

impl Problem {
    pub fn new(reason: Reason, message: impl Into<String>) -> Self {
        let message = message.into();
        Self {
            reason,
            message,
            is_lasting: false,
        }
    }

    pub fn lasting_if(self, is_lasting: bool) -> Self {
        Self { is_lasting, ..self }
    }

    pub fn of_pod(pod: &str, reason: Reason, cause: &str) -> Self {
        Self::new(reason, format!("pod {pod}: {cause}"))
    }
}

/// Statuses and Events show these names as they are, and `docs/operations.md` explains them.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Reason {
    // Of `Ready`.
    ApplyFailed,
    ContainerConfigInvalid,
    Crashed,
    ImagePullFailed,
    NoSpareGpu,
    PodsRefused,
    Progressing,
    RouterNotFound,
    Unresponsive,
    Unschedulable,
    VolumeMissing,
    // Of `CacheAwareRouting`.
    RoutedByLoad,
    NoRouter,
    NoWorkers,
    // Of `BlocksManaged`.
    LayoutUnsupported,
    TierDegraded,
    // Of `CachesFit`.
    MemoryLimit,
    // Of `ReplyFormatKnown`.
    ReplyFormatUnknown,
    // Of `EngineVersionTested`.
    UntestedVersion,
    // Of `AdaptersLoaded`.
    AdapterFailed,
    AdapterNameTaken,
    // Of `Paired`.
    NoDecodePool,
    // Of `ImageCurrent`.
    NotUpgraded,
    ImagePinned,
    // Of `Autoscaled`.
    NoFigures,
    // Of `KeysValid`.
    SecretInvalid,
    TenantWithoutKey,
    RouterTooOld,
}

impl fmt::Display for Reason {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "{self:?}")
    }
}
