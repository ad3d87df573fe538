use baton_protocol::StorageKey;
use crc_fast::{CrcAlgorithm, Digest};

/// CRC-64/NVME of the key and then the bytes, so that a sound block under the wrong name fails too.
pub(crate) fn checksum(key: StorageKey, bytes: &[u8]) -> u64 {
    let mut digest = Digest::new(CrcAlgorithm::Crc64Nvme);
    digest.update(&key.0);
    digest.update(bytes);
    digest.finalize()
}
