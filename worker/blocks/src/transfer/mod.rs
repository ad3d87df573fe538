//! Block bytes between workers, over one plain TCP connection per pull. gRPC would copy them twice
//! more.

mod connection;
mod format;
mod receiver;
mod sender;
#[cfg(test)]
mod tests;

pub use self::connection::{KEEP_ALIVE, SILENCE_LIMIT, TransferError};
pub use self::format::{Origin, Pull};
pub use self::receiver::Receiver;
pub use self::sender::Sender;
