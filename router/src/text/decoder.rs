//! Assembles text from tokens' bytes, and ends a text at a stop string. Neither depends on where the
//! tokens' boundaries fall.

use std::sync::Arc;

/// What ends a choice's text. It is compiled once per request, and its choices share it.
#[derive(Clone)]
pub struct Stops {
    strings: Arc<[StopString]>,
    /// A choice ends, as it does at its last token, once its text has this many bytes.
    pub max_text_bytes: usize,
}

impl Stops {
    pub fn new(strings: &[String], max_text_bytes: usize) -> Self {
        let strings = strings.iter().filter(|string| !string.is_empty());
        Self {
            strings: strings.map(|string| StopString::new(string)).collect(),
            max_text_bytes,
        }
    }
}

/// A Knuth-Morris-Pratt matcher, so that a byte of text costs the same however long the string is.
struct StopString {
    bytes: Vec<u8>,
    /// `fallbacks[n]` is how many bytes still match when a match of `n` bytes cannot go on.
    fallbacks: Vec<usize>,
}

impl StopString {
    fn new(string: &str) -> Self {
        let mut stop = Self {
            bytes: string.into(),
            fallbacks: vec![0, 0],
        };
        let mut matched = 0;
        for index in 1..stop.bytes.len() {
            matched = stop.advance(matched, stop.bytes[index]);
            stop.fallbacks.push(matched);
        }
        stop
    }

    /// How many of its bytes match after `byte`, if `matched` did before it.
    fn advance(&self, mut matched: usize, byte: u8) -> usize {
        loop {
            #[cfg(test)]
            tests::COMPARISONS.set(tests::COMPARISONS.get() + 1);
            if self.bytes[matched] == byte {
                return matched + 1;
            }
            if matched == 0 {
                return 0;
            }
            matched = self.fallbacks[matched];
        }
    }
}

#[derive(Default)]
pub struct TextDecoder {
    /// The start of a character whose other bytes have not come.
    partial: Vec<u8>,
}

impl TextDecoder {
    /// Appends the characters that are now whole to `text`.
    pub fn push(&mut self, bytes: &[u8], text: &mut String) {
        self.partial.extend_from_slice(bytes);
        let mut unfinished = 0;
        let mut chunks = self.partial.utf8_chunks().peekable();
        while let Some(chunk) = chunks.next() {
            text.push_str(chunk.valid());
            match std::str::from_utf8(chunk.invalid()) {
                Ok(_) => {}
                Err(error) if error.error_len().is_none() && chunks.peek().is_none() => {
                    unfinished = chunk.invalid().len();
                }
                Err(_) => text.push(char::REPLACEMENT_CHARACTER),
            }
        }
        self.partial.drain(..self.partial.len() - unfinished);
    }

    /// Appends whatever was being held back.
    pub fn finish(&mut self, text: &mut String) {
        text.push_str(&String::from_utf8_lossy(&std::mem::take(&mut self.partial)));
    }
}

pub struct StopFinder {
    stops: Arc<[StopString]>,
    /// Per stop string, how many of its bytes the text ends with.
    matched: Vec<usize>,
    /// Text that may be the start of a stop string.
    held: String,
    /// The index of the stop string that has ended the text.
    found: Option<usize>,
}

impl StopFinder {
    pub fn new(stops: &Stops) -> Self {
        Self {
            stops: stops.strings.clone(),
            matched: vec![0; stops.strings.len()],
            held: String::new(),
            found: None,
        }
    }

    /// Replaces the new text, which starts at `from`, with the text that is now certain. Returns
    /// true if a stop string has ended the answer, after which only [`Self::finish`] may be called.
    pub fn filter(&mut self, text: &mut String, from: usize) -> bool {
        if self.stops.is_empty() {
            return false;
        }
        let searched = self.held.len();
        self.held.push_str(text.drain(from..).as_str());
        if let Some(start) = self.find_stop(searched) {
            text.push_str(&self.held[..start]);
            self.held.clear();
            return true;
        }
        let doubtful = self.matched.iter().copied().max().unwrap_or(0);
        let certain = self.held.len() - doubtful;
        text.push_str(self.held.drain(..certain).as_str());
        false
    }

    /// Appends whatever was being held back.
    pub fn finish(&mut self, text: &mut String) {
        text.push_str(&std::mem::take(&mut self.held));
    }

    /// The stop string that has ended the text, if any has.
    pub fn found(&self) -> Option<String> {
        Some(String::from_utf8_lossy(&self.stops[self.found?].bytes).into_owned())
    }

    /// Where a stop string starts in the held text, of which `searched` bytes have been seen
    /// before. The one that ends first wins, as it would if the text came a character at a time.
    fn find_stop(&mut self, searched: usize) -> Option<usize> {
        for (index, &byte) in self.held.as_bytes().iter().enumerate().skip(searched) {
            let mut longest_found = None;
            for (number, (stop, matched)) in self.stops.iter().zip(&mut self.matched).enumerate() {
                *matched = stop.advance(*matched, byte);
                if *matched == stop.bytes.len() {
                    longest_found = longest_found.max(Some((*matched, number)));
                }
            }
            if let Some((length, number)) = longest_found {
                self.found = Some(number);
                return Some(index + 1 - length);
            }
        }
        None
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use super::*;

    thread_local! {
        pub static COMPARISONS: Cell<usize> = const { Cell::new(0) };
    }

    #[derive(Debug, PartialEq)]
    enum Decoded {
        Whole(String),
        Stopped(String),
    }

    fn compile(strings: &[impl ToString]) -> Stops {
        let strings: Vec<_> = strings.iter().map(ToString::to_string).collect();
        Stops::new(&strings, 1 << 20)
    }

    fn decode<'a>(stops: &Stops, pieces: impl IntoIterator<Item = &'a [u8]>) -> Decoded {
        let mut decoder = TextDecoder::default();
        let mut finder = StopFinder::new(stops);
        let mut text = String::new();
        for piece in pieces {
            let from = text.len();
            decoder.push(piece, &mut text);
            if finder.filter(&mut text, from) {
                finder.finish(&mut text);
                return Decoded::Stopped(text);
            }
        }
        finder.finish(&mut text);
        decoder.finish(&mut text);
        Decoded::Whole(text)
    }

    fn assert_every_split_gives(bytes: &[u8], stops: &[&str], expected: Decoded) {
        let stops = compile(stops);
        // Bit `n` says whether there is a cut after byte `n`.
        for cuts in 0..1u32 << (bytes.len() - 1) {
            let mut position = 0;
            let pieces = bytes.split_inclusive(|_| {
                let is_cut = cuts & (1 << position) != 0;
                position += 1;
                is_cut
            });
            assert_eq!(decode(&stops, pieces), expected, "cuts {cuts:b}");
        }
    }

    #[test]
    fn every_way_of_splitting_gives_the_same_text() {
        let whole = |text: &str| Decoded::Whole(text.into());
        let stopped = |text: &str| Decoded::Stopped(text.into());
        assert_every_split_gives("a🙂é".as_bytes(), &[], whole("a🙂é"));
        assert_every_split_gives(
            b"a\xf0\x9fb\xff\xf0\x9f",
            &[],
            whole("a\u{fffd}b\u{fffd}\u{fffd}"),
        );
        assert_every_split_gives(b"aaab then", &["aab"], stopped("a"));
        assert_every_split_gives(b"the EN", &["END", ""], whole("the EN"));
        assert_every_split_gives(b"xabcd", &["abcd", "bc"], stopped("xa"));
        assert_every_split_gives("é🙂🙃!".as_bytes(), &["🙃"], stopped("é🙂"));
    }

    #[test]
    fn random_stop_strings_are_found_where_a_naive_search_finds_them() {
        let mut random = fastrand::Rng::with_seed(1);
        let mut word = |lengths: std::ops::Range<usize>| -> String {
            (0..random.usize(lengths))
                .map(|_| random.choice(['a', 'é', 'è']).unwrap())
                .collect()
        };
        for _ in 0..5000 {
            let strings = [word(1..7), word(3..7), word(3..7)];
            let text = word(0..30);
            let first_to_end = strings
                .iter()
                .filter_map(|stop| text.find(stop).map(|start| start..start + stop.len()))
                .min_by_key(|found| (found.end, found.start));
            let expected = match first_to_end {
                Some(found) => Decoded::Stopped(text[..found.start].into()),
                None => Decoded::Whole(text.clone()),
            };
            let decoded = decode(&compile(&strings), text.as_bytes().chunks(3));
            assert_eq!(decoded, expected, "{strings:?} in {text}");
        }
    }

    #[test]
    fn a_byte_costs_two_comparisons_per_stop_string_whatever_their_length() {
        let text = "a".repeat(4000);
        for length in [4, 1024] {
            let stops = compile(&vec!["a".repeat(length - 1) + "b"; 64]);
            COMPARISONS.set(0);
            let decoded = decode(&stops, text.as_bytes().chunks(4));
            assert_eq!(decoded, Decoded::Whole(text.clone()));
            assert!(COMPARISONS.get() <= 2 * 64 * text.len());
        }
    }
}
