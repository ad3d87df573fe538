//! What the worker does when its engine has an embedding model. Such an engine generates nothing,
//! and its blocks, if it has any, are not routed by or moved.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use anyhow::{Result, ensure};
use baton_protocol::Tokens;
use baton_protocol::wire::{Finish, Output, Reuse};

use super::adapter::EmbeddingInput;
use super::attempt::RequestRecord;
use super::engine::ExternalEngine;

pub async fn run(engine: &ExternalEngine, record: &RequestRecord) -> Result<()> {
    let request = &record.request;
    let size = Tokens(request.prompt.len());
    let slots = engine.admission.await_slots(&request.tenant, size).await;
    let share = engine.admission.enter(request, size, Some(slots));
    record.load.note_sending(Tokens(0));
    engine.traffic.sent_requests.fetch_add(1, Relaxed);
    let input = EmbeddingInput {
        prompt: &request.prompt,
        lora: request.lora.as_deref(),
        salt: record.blocks.salt(),
        priority: share.priority(),
    };
    let embedding = embed(engine, input).await?;
    record.load.note_finish(Tokens(0));
    engine.outputs.deliver([Output {
        ticket: request.ticket.0,
        reuse: Some(Reuse::default()),
        finish: Finish::EndToken.into(),
        embedding,
        ..Output::default()
    }]);
    Ok(())
}

/// A request of the worker's own.
pub async fn probe(engine: &ExternalEngine, length: Tokens) -> Result<()> {
    let input = EmbeddingInput {
        prompt: &vec![0; length.0],
        lora: None,
        salt: None,
        priority: None,
    };
    embed(engine, input).await.map(drop)
}

/// Gives routers a rate from the start.
pub async fn warm_up(engine: &ExternalEngine, length: Tokens) -> Result<()> {
    // The first request pays for compiling, so its time says nothing.
    probe(engine, Tokens(1)).await?;
    let started = Instant::now();
    probe(engine, length).await?;
    engine
        .load
        .set_token_time(started.elapsed() / length.0 as u32);
    Ok(())
}

async fn embed(engine: &ExternalEngine, input: EmbeddingInput<'_>) -> Result<Vec<f32>> {
    let vector = engine.adapter.embed(input).await?;
    engine.traffic.token_chunks.fetch_add(1, Relaxed);
    ensure!(!vector.is_empty(), "the engine gave an empty vector");
    Ok(vector)
}
