//! Text files as people save them.

use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result};

const BYTE_ORDER_MARK: char = '\u{feff}';

/// `-` is standard input. The text may be UTF-16, which Windows PowerShell writes when output is
/// redirected, and which kubectl reads.
pub fn read_text(path: &Path) -> Result<String> {
    let mut bytes = Vec::new();
    if path == Path::new("-") {
        std::io::stdin().read_to_end(&mut bytes)?;
    } else {
        bytes = std::fs::read(path)?;
    }
    let text = match bytes[..] {
        [0xff, 0xfe, ..] => from_utf16(&bytes, u16::from_le_bytes),
        [0xfe, 0xff, ..] => from_utf16(&bytes, u16::from_be_bytes),
        _ => String::from_utf8(bytes).ok(),
    };
    let text = text.context("it is neither UTF-8 nor UTF-16 text")?;
    Ok(text.trim_start_matches(BYTE_ORDER_MARK).to_owned())
}

fn from_utf16(bytes: &[u8], read_unit: fn([u8; 2]) -> u16) -> Option<String> {
    let (pairs, _odd_byte) = bytes.as_chunks();
    let units: Vec<u16> = pairs.iter().map(|pair| read_unit(*pair)).collect();
    String::from_utf16(&units).ok()
}
