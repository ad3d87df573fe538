//! A model for tests. Its "KV" for a position is one byte that depends on all bytes before it, read
//! from the blocks. A wrong, stale or misplaced block therefore changes the answer.

use baton_protocol::BlockSize;

use super::sequence::Sequence;
use super::step_time::StepTime;

/// In tokens, and so in bytes.
pub const BLOCK_SIZE: usize = 4;
/// Slow enough that every tier and every peer is worth asking.
pub const STEP_TIME: StepTime = StepTime {
    step: 1.0,
    token: 1.0,
    context_token: 1.0,
};

pub fn block_size() -> BlockSize {
    BlockSize::new(BLOCK_SIZE).unwrap()
}

fn next_kv(earlier: &[u8], token: u32) -> u8 {
    let sum = earlier.iter().copied().fold(0, u8::wrapping_add);
    sum.rotate_left(3).wrapping_mul(37) ^ token as u8
}

/// Worked out without any blocks. The next token is always the last position's KV.
pub fn expected_answer(prompt: &[u32], length: usize) -> Vec<u32> {
    let mut kv = Vec::new();
    for token in prompt {
        kv.push(next_kv(&kv, *token));
    }
    let mut answer = Vec::new();
    while answer.len() < length {
        let token = u32::from(kv[kv.len() - 1]);
        answer.push(token);
        kv.push(next_kv(&kv, token));
    }
    answer
}

/// Computes the sequence's share of a step, and returns its next token if it asks for one.
pub fn compute(sequence: &mut Sequence) -> Option<u32> {
    let mut kv = Vec::new();
    for block in sequence.sealed.iter() {
        kv.extend_from_slice(block.bytes());
    }
    for block in &mut sequence.open {
        kv.extend_from_slice(block.bytes_mut());
    }
    kv.truncate(sequence.computed);
    for position in sequence.computed..sequence.computed + sequence.scheduled {
        kv.push(next_kv(&kv, sequence.tokens[position]));
        let block = &mut sequence.open[position / BLOCK_SIZE - sequence.sealed.len()];
        block.bytes_mut()[position % BLOCK_SIZE] = kv[position];
    }
    sequence.sampling()?;
    Some(kv[kv.len() - 1].into())
}
