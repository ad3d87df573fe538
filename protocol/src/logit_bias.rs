//! `Sampling.packed_logit_bias`. A map of thousands of entries is slow to copy and encode, and that
//! is done once for each of a request's choices.

use std::collections::HashMap;

/// In order of token, so that equal biases give equal bytes.
pub fn pack(by_token: &HashMap<u32, f32>) -> Vec<u8> {
    let mut entries = Vec::from_iter(by_token);
    entries.sort_unstable_by_key(|(token, _)| **token);
    let mut packed = Vec::new();
    for (token, bias) in entries {
        packed.extend_from_slice(&token.to_le_bytes());
        packed.extend_from_slice(&bias.to_le_bytes());
    }
    packed
}

/// Each token with its bias.
pub fn unpack(packed: &[u8]) -> impl ExactSizeIterator<Item = (u32, f32)> {
    let (words, _) = packed.as_chunks::<4>();
    let (entries, _) = words.as_chunks::<2>();
    entries
        .iter()
        .map(|[token, bias]| (u32::from_le_bytes(*token), f32::from_le_bytes(*bias)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn biases_are_packed_in_order_of_token_and_read_back() {
        let packed = pack(&HashMap::from([(258, -2.0), (1, 1.0)]));
        assert_eq!(
            packed,
            [1, 0, 0, 0, 0, 0, 128, 63, 2, 1, 0, 0, 0, 0, 0, 192]
        );
        assert_eq!(Vec::from_iter(unpack(&packed)), [(1, 1.0), (258, -2.0)]);
    }
}
