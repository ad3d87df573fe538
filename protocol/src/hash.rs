//! Block hashes and storage keys. Each is derived from all that a block's bytes depend on.

use serde::{Deserialize, Serialize};

use crate::wire::{CacheIdentity, CacheScope, Image};

/// Names a block's tokens and everything before them: the earlier tokens, the weights and the
/// scope.
#[derive(Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct BlockHash(pub [u8; 16]);

/// An image that reaches into a block.
#[derive(Debug, Clone, PartialEq)]
pub struct ImageInBlock {
    pub digest: String,
    /// From the block's first token to the image's. It is negative if the image began earlier.
    pub offset: i64,
}

impl BlockHash {
    /// The parent of a sequence's first block.
    pub fn root(weights_digest: &[u8], scope: &CacheScope) -> Self {
        let fields = [
            weights_digest,
            scope.adapter.as_bytes(),
            scope.tenant.as_bytes(),
            scope.salt.as_bytes(),
        ];
        Self(truncate(digest_fields("baton block root v1", &fields)))
    }

    /// The block after this one. The number of tokens is part of the hash, so a partial block has
    /// its own name.
    pub fn child(self, tokens: &[u32]) -> Self {
        self.child_using(&mut Vec::new(), tokens)
    }

    /// The hashes of the complete blocks of `tokens`, after this one.
    pub fn chain(self, tokens: &[u32], block_size: usize) -> Vec<Self> {
        let mut hashes = Vec::with_capacity(tokens.len() / block_size);
        let mut buffer = Vec::new();
        let mut parent = self;
        for block in tokens.chunks_exact(block_size) {
            parent = parent.child_using(&mut buffer, block);
            hashes.push(parent);
        }
        hashes
    }

    /// As [`Self::child`]. The tokens that stand for an image are the same for every image, so
    /// they alone would name one picture's block as another's.
    pub fn child_with_images(self, tokens: &[u32], images: &[ImageInBlock]) -> Self {
        let mut hash = self.child(tokens);
        for image in images {
            let fields = [
                hash.0.as_slice(),
                image.digest.as_bytes(),
                &image.offset.to_le_bytes(),
            ];
            hash = Self(truncate(digest_fields("baton block image v1", &fields)));
        }
        hash
    }

    /// As [`Self::chain`], for a prompt that may have images. They must be in its order.
    pub fn chain_with_images(
        self,
        tokens: &[u32],
        block_size: usize,
        images: &[Image],
    ) -> Vec<Self> {
        if images.is_empty() {
            return self.chain(tokens, block_size);
        }
        let mut hashes = Vec::with_capacity(tokens.len() / block_size);
        let mut parent = self;
        let mut unfinished = images;
        for (index, block) in tokens.chunks_exact(block_size).enumerate() {
            let start = (index * block_size) as i64;
            while let [first, rest @ ..] = unfinished
                && i64::from(first.offset) + i64::from(first.length) <= start
            {
                unfinished = rest;
            }
            let in_block: Vec<_> = unfinished
                .iter()
                .take_while(|image| i64::from(image.offset) < start + block_size as i64)
                .map(|image| ImageInBlock {
                    digest: image.digest.clone(),
                    offset: i64::from(image.offset) - start,
                })
                .collect();
            parent = parent.child_with_images(block, &in_block);
            hashes.push(parent);
        }
        hashes
    }

    fn child_using(self, buffer: &mut Vec<u8>, tokens: &[u32]) -> Self {
        buffer.clear();
        buffer.extend_from_slice(&self.0);
        buffer.extend(tokens.iter().flat_map(|token| token.to_le_bytes()));
        Self(truncate(blake3::hash(buffer).into()))
    }

    /// Enough to tell blocks apart where a collision costs a worse route, never a wrong answer.
    pub fn short(self) -> u64 {
        u128::from_le_bytes(self.0) as u64
    }

    /// Reads hashes laid end to end, as messages carry them.
    pub fn unpack(bytes: &[u8]) -> impl ExactSizeIterator<Item = Self> {
        bytes.as_chunks().0.iter().copied().map(Self)
    }
}

impl std::fmt::Debug for BlockHash {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(formatter, "{:032x}", u128::from_be_bytes(self.0))
    }
}

/// The cache identity: everything that two workers must agree on to exchange a block's bytes.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Identity(pub [u8; 32]);

impl Identity {
    pub fn new(weights_digest: &[u8], cache: &CacheIdentity) -> Self {
        Self(digest_fields(
            "baton cache identity v1",
            &[
                weights_digest,
                cache.dtype.as_bytes(),
                cache.layout.as_bytes(),
            ],
        ))
    }

    /// For a worker that spans nodes: that of one follower's part of each block.
    pub fn of_follower(&self, member: usize) -> Self {
        let fields = [self.0.as_slice(), &(member as u64).to_le_bytes()];
        Self(digest_fields("baton follower identity v1", &fields))
    }

    /// Enough of it to name files and keys by.
    pub fn name(&self) -> String {
        format!("{:032x}", u128::from_be_bytes(truncate(self.0)))
    }

    pub fn key(&self, hash: BlockHash) -> StorageKey {
        StorageKey(truncate(blake3::keyed_hash(&self.0, &hash.0).into()))
    }
}

/// Names a block's bytes, wherever they are stored or sent.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct StorageKey(pub [u8; 16]);

/// Each field follows its length, so that neighbours cannot run together.
pub(crate) fn digest_fields(context: &str, fields: &[&[u8]]) -> [u8; 32] {
    let mut hasher = blake3::Hasher::new_derive_key(context);
    for field in fields {
        hasher
            .update(&(field.len() as u64).to_le_bytes())
            .update(field);
    }
    hasher.finalize().into()
}

fn truncate(digest: [u8; 32]) -> [u8; 16] {
    *digest.first_chunk().expect("32 bytes hold 16")
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;

    fn root(weights: u8, adapter: &str, tenant: &str, salt: &str) -> BlockHash {
        BlockHash::root(
            &[weights; 32],
            &CacheScope {
                adapter: adapter.into(),
                tenant: tenant.into(),
                salt: salt.into(),
            },
        )
    }

    fn identity(weights: u8, dtype: &str, layout: &str) -> Identity {
        Identity::new(
            &[weights; 32],
            &CacheIdentity {
                dtype: dtype.into(),
                layout: layout.into(),
                ..CacheIdentity::default()
            },
        )
    }

    /// Stored blocks are found by these values, so they may never change.
    #[test]
    fn test_vectors() {
        let root = root(7, "adapter", "tenant", "salt");
        let chain = root.chain(&[1, 2, 3, 4, 70_000], 2);
        let key = identity(7, "bf16", "layout").key(chain[1]);
        assert_eq!(format!("{root:?}"), "442b0ee309e924dcded30325496b0f69");
        assert_eq!(
            format!("{chain:?}"),
            "[47a1d29f2e77cdda260ee788a24c9678, b997fb7f7e86698977483b9df213d40d]"
        );
        assert_eq!(
            format!("{:?}", chain[1].child(&[70_000])),
            "6acc32eb3d21c3459c6531167950a3e9"
        );
        assert_eq!(
            format!("{:032x}", u128::from_be_bytes(key.0)),
            "70030dbd10517dba41082a78fe4ea41a"
        );
    }

    #[test]
    fn every_part_of_the_scope_changes_the_hash_and_none_run_together() {
        let roots = [
            root(1, "", "", ""),
            root(2, "", "", ""),
            root(1, "a", "", ""),
            root(1, "", "a", ""),
            root(1, "", "", "a"),
            root(1, "", "ab", "c"),
            root(1, "", "a", "bc"),
        ];
        assert_eq!(
            roots
                .iter()
                .map(|root| root.child(&[1]))
                .collect::<HashSet<_>>()
                .len(),
            roots.len()
        );
    }

    #[test]
    fn an_image_changes_the_names_from_its_first_block_on() {
        let tokens = [9; 12];
        let chain = |digest: &str, offset| {
            let image = Image {
                digest: digest.into(),
                offset,
                length: 2,
            };
            root(1, "", "", "").chain_with_images(&tokens, 4, &[image])
        };
        let plain = root(1, "", "", "").chain(&tokens, 4);
        let red = chain("red", 4);
        assert_eq!(red, chain("red", 4));
        assert_eq!(red[0], plain[0]);
        for other in [plain, chain("blue", 4), chain("red", 5)] {
            assert_ne!(red[1], other[1]);
            assert_ne!(red[2], other[2]);
        }
    }

    #[test]
    fn keys_differ_by_weights_dtype_and_layout() {
        let identities = [
            identity(1, "bf16", "a"),
            identity(2, "bf16", "a"),
            identity(1, "fp8", "a"),
            identity(1, "bf16", "b"),
        ];
        assert_eq!(
            identities
                .iter()
                .map(|identity| identity.key(BlockHash([0; 16])))
                .collect::<HashSet<_>>()
                .len(),
            4
        );
    }
}
