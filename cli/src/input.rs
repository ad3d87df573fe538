//! Text files as people save them.

use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result};

/// `-` is standard input. Windows PowerShell writes UTF-16 when output is redirected, and kubectl reads that.
pub fn read_text(path: &Path) -> Result<String> {
    let mut bytes = Vec::new();
    if path == Path::new("-") {
        std::io::stdin().read_to_end(&mut bytes)?;
    } else {
        bytes = std::fs::read(path)?;
    }
    let utf16 = |unit: fn([u8; 2]) -> u16| {
        String::from_utf16(
            &bytes
                .as_chunks()
                .0
                .iter()
                .map(|pair| unit(*pair))
                .collect::<Vec<_>>(),
        )
        .ok()
    };
    let text = match bytes[..] {
        [0xff, 0xfe, ..] => utf16(u16::from_le_bytes),
        [0xfe, 0xff, ..] => utf16(u16::from_be_bytes),
        _ => String::from_utf8(bytes).ok(),
    };
    Ok(text
        .context("it is neither UTF-8 nor UTF-16 text")?
        .trim_start_matches('\u{feff}')
        .to_owned())
}
