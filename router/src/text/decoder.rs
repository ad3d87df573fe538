//! Assembles text from tokens' bytes. The result does not depend on where the tokens' boundaries fall.

#[derive(Default)]
pub struct TextDecoder {
    stops: Vec<String>,
    /// The start of a character whose other bytes have not come.
    partial: Vec<u8>,
    /// Text that may be the start of a stop string.
    held: String,
}

impl TextDecoder {
    pub fn new(mut stops: Vec<String>) -> Self {
        stops.retain(|stop| !stop.is_empty());
        Self {
            stops,
            ..Self::default()
        }
    }

    /// Appends the text that is now certain to `text`. Returns true if a stop string has ended the answer.
    pub fn push(&mut self, bytes: &[u8], text: &mut String) -> bool {
        self.partial.extend_from_slice(bytes);
        let mut unfinished = 0;
        let mut chunks = self.partial.utf8_chunks().peekable();
        while let Some(chunk) = chunks.next() {
            self.held.push_str(chunk.valid());
            match std::str::from_utf8(chunk.invalid()) {
                Ok(_) => {}
                Err(error) if error.error_len().is_none() && chunks.peek().is_none() => {
                    unfinished = chunk.invalid().len()
                }
                Err(_) => self.held.push(char::REPLACEMENT_CHARACTER),
            }
        }
        self.partial.drain(..self.partial.len() - unfinished);

        // The stop string that ends first wins, as it would if the text came a character at a time.
        let matches = self.stops.iter().filter_map(|stop| {
            self.held
                .find(stop)
                .map(|start| (start + stop.len(), start))
        });
        if let Some((_, start)) = matches.min() {
            text.push_str(&self.held[..start]);
            *self = Self::default();
            return true;
        }
        let mut starts = self.held.char_indices().map(|(start, _)| start);
        let doubtful = starts.find(|start| {
            self.stops
                .iter()
                .any(|stop| stop.starts_with(&self.held[*start..]))
        });
        text.push_str(
            self.held
                .drain(..doubtful.unwrap_or(self.held.len()))
                .as_str(),
        );
        false
    }

    /// Appends whatever was being held back.
    pub fn finish(&mut self, text: &mut String) {
        text.push_str(&std::mem::take(&mut self.held));
        text.push_str(&String::from_utf8_lossy(&std::mem::take(&mut self.partial)));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_way_of_splitting_gives_the_same_text() {
        let cases: [(&[u8], &[&str], &str, bool); 6] = [
            ("a🙂é".as_bytes(), &[], "a🙂é", false),
            (
                b"a\xf0\x9fb\xff\xf0\x9f",
                &[],
                "a\u{fffd}b\u{fffd}\u{fffd}",
                false,
            ),
            (b"aaab then", &["aab"], "a", true),
            (b"the EN", &["END", ""], "the EN", false),
            (b"xabcd", &["abcd", "bc"], "xa", true),
            ("é🙂🙃!".as_bytes(), &["🙃"], "é🙂", true),
        ];
        for (bytes, stops, expected, stops_early) in cases {
            for cuts in 0..1u32 << (bytes.len() - 1) {
                let mut decoder =
                    TextDecoder::new(stops.iter().map(|stop| stop.to_string()).collect());
                let (mut text, mut position) = (String::new(), 0);
                let mut pieces = bytes.split_inclusive(|_| {
                    position += 1;
                    cuts >> (position - 1) & 1 == 1
                });
                let stopped = pieces.any(|piece| decoder.push(piece, &mut text));
                decoder.finish(&mut text);
                assert_eq!(
                    (text.as_str(), stopped),
                    (expected, stops_early),
                    "cuts {cuts:b}"
                );
            }
        }
    }
}
