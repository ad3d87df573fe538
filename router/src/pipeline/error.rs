//! Why a request gets no answer, or no more of one.

use std::fmt::Display;
use std::io::Write;

const MAX_MESSAGE_BYTES: usize = 4096;

#[derive(Debug)]
pub struct Error {
    pub kind: ErrorKind,
    /// Whole sentences, for the client.
    pub message: String,
    /// The field at fault, as the client's dialect names it.
    pub field: Option<String>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ErrorKind {
    Invalid,
    /// It asks for something that would change the answer, and that Baton does not do.
    Unsupported,
    ContextExceeded,
    BodyTooLarge,
    BodyTooSlow,
    Unauthenticated,
    UnknownModel,
    Overloaded,
    /// No worker can serve it now.
    NoWorker,
    /// It seems to crash workers, and should not be sent again.
    CrashesWorkers,
    Internal,
}

impl Error {
    pub fn new(kind: ErrorKind, message: impl Display) -> Self {
        Self {
            kind,
            message: shortened(message),
            field: None,
        }
    }

    pub fn in_field(self, field: &str) -> Self {
        Self {
            field: Some(shortened(field)),
            ..self
        }
    }

    pub fn invalid(field: &str, message: impl Display) -> Self {
        Self::new(ErrorKind::Invalid, message).in_field(field)
    }

    /// `rule` ends a sentence that starts with the field's name, as in "must be at least 1".
    pub fn breaks_rule(field: &str, rule: impl Display) -> Self {
        Self::invalid(field, format_args!("`{field}` {rule}."))
    }

    pub fn unsupported(field: &str, what: impl Display) -> Self {
        let message = format_args!("{what} is not supported.");
        Self::new(ErrorKind::Unsupported, message).in_field(field)
    }

    pub fn context_exceeded(field: &str, context: u32, detail: impl Display) -> Self {
        let message =
            format_args!("This model's maximum context length is {context} tokens, but {detail}.");
        Self::new(ErrorKind::ContextExceeded, message).in_field(field)
    }

    pub fn overloaded(message: &str) -> Self {
        Self::new(ErrorKind::Overloaded, message)
    }
}

/// A message may quote the request, and so be as long as a body or longer.
fn shortened(text: impl Display) -> String {
    let mut bytes = [0; MAX_MESSAGE_BYTES];
    let mut free = &mut bytes[..];
    let is_whole = write!(free, "{text}").is_ok();
    let length = MAX_MESSAGE_BYTES - free.len();
    let mut text = String::from_utf8_lossy(&bytes[..length]).into_owned();
    if !is_whole {
        text.push('…');
    }
    text
}
