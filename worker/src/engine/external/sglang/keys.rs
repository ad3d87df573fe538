//! The keys by which SGLang's linker names a prompt's pages: a chain of SHA-256 digests.

use baton_protocol::BlockSize;
use ring::digest::{Context, Digest, SHA256};

use crate::engine::external::connector::{PageKey, PromptPages};

pub fn of_prompt(
    prompt: &[u32],
    lora_id: Option<&str>,
    salt: Option<&str>,
    size: BlockSize,
) -> PromptPages {
    let mut parent = lora_id.or(salt).map(|_| seed([lora_id, salt]));
    let mut keys = Vec::new();
    for page in prompt.chunks_exact(size.get()) {
        let mut context = Context::new(&SHA256);
        if let Some(parent) = parent {
            context.update(parent.as_ref());
        }
        let bytes: Vec<u8> = page.iter().flat_map(|token| token.to_le_bytes()).collect();
        context.update(&bytes);
        let digest = context.finish();
        let start = digest.as_ref().first_chunk().expect("it has 32 bytes");
        keys.push(PageKey::from_be_bytes(*start));
        parent = Some(digest);
    }
    PromptPages { keys, size }
}

fn seed(parts: [Option<&str>; 2]) -> Digest {
    let mut context = Context::new(&SHA256);
    context.update(b"sglang-cache-namespace-v1");
    for part in parts {
        context.update(&[part.is_some().into()]);
        if let Some(text) = part {
            context.update(&(text.len() as u64).to_le_bytes());
            context.update(text.as_bytes());
        }
    }
    context.finish()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn keys_are_those_that_sglang_gave_its_linker() {
        let prompt = [
            1, 9690, 198, 2683, 359, 253, 5356, 5646, 11173, 3365, 3511, 308, 34519, 28, 7018, 411,
            407, 19712, 8182, 2, 198, 1, 4093, 198, 1780, 314, 260, 3575, 282, 4649, 47, 2, 198,
        ];
        let keys = |salt| of_prompt(&prompt, None, salt, BlockSize::new(16).unwrap()).keys;
        let recorded = [
            0xfa363df56c93c7b9b808f0fcaeebe82d,
            0x31082253b847ecb29382837b4b231f3e,
        ];
        assert_eq!(keys(None), recorded);
        assert_ne!(keys(Some("a")), keys(Some("b")));
    }
}
