use baton_protocol::StorageKey;
use twox_hash::XxHash3_64;

/// XXH3 of the bytes, seeded with half of the key and XORed with the other half, so that a sound
/// block under the wrong name fails too. A CRC is slower than the copy that it would guard.
pub(crate) fn checksum(key: StorageKey, bytes: &[u8]) -> u64 {
    let key = u128::from_le_bytes(key.0);
    XxHash3_64::oneshot_with_seed(key as u64, bytes) ^ (key >> 64) as u64
}
