//! What happens to every request, whichever API it came by.
//!
//! ```text
//! authenticate ──▶ render ──▶ admit ──▶ place ──▶ stream, and take over
//!                  render    admission     generation, choice, answer
//! ```
//!
//! A dialect hands [`Pipeline::start`] a [`Request`], and reads [`Event`]s from the [`Answer`], or
//! gets an [`Error`]. None of these types knows HTTP, or any dialect's JSON.

mod admission;
mod allowance;
mod answer;
mod chat;
mod choice;
mod choices;
mod constraint;
mod conversation;
mod echo;
pub mod engine_body;
mod engine_render;
mod error;
mod front_end;
mod generation;
mod grammar;
mod meter;
mod piece_reader;
mod plan;
mod prepare;
mod render;
mod request;
mod sampling;
mod schema;
mod services;
mod start;

pub use self::answer::{Answer, Summary, Usage};
pub use self::chat::Chat;
pub use self::choice::{Event, FinishReason};
pub use self::constraint::{Constraint, ConstraintError, Function, ToolChoice};
pub use self::error::{Error, ErrorKind};
pub use self::meter::Meter;
pub use self::request::{AskedForm, FieldNames, MaxTokens, Prompt, Purpose, Request};
pub use self::sampling::SamplingOptions;
pub use self::services::Services;
pub use self::start::{BodySize, Caller, Pipeline, Settings, Tokenized};
