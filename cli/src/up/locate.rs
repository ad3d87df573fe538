//! Says where in a YAML file a mistake is, and what may have been meant.

use std::cell::Cell;
use std::fmt;

use serde::de::{DeserializeSeed, Deserializer, Error, IgnoredAny, MapAccess, SeqAccess, Visitor};

/// The line of the field at `path`, such as `items[1].spec.role`, or else of the nearest field
/// above it. `document` counts the documents of `text` from 0.
pub fn line_of(text: &str, document: usize, path: &str) -> Option<usize> {
    let mut steps: Vec<_> = path.split(['.', '[', ']']).collect();
    steps.retain(|step| !step.is_empty());
    while !steps.is_empty() {
        let document = serde_yaml::Deserializer::from_str(text).nth(document)?;
        let found = Cell::new(false);
        let seek = Seek {
            steps: &steps,
            found: &found,
        };
        // The parser tells positions only in errors, so a search that succeeds ends in one.
        if let Err(error) = seek.deserialize(document)
            && found.get()
            && let Some(location) = error.location()
        {
            return Some(location.line());
        }
        steps.pop();
    }
    None
}

/// The nearest known name, for serde's "unknown field `a`, expected one of `b`, `c`" and its like
/// for variants.
pub fn suggestion(message: &str) -> Option<&str> {
    let pieces = message.strip_prefix("unknown ")?.split('`');
    let mut quoted = pieces.skip(1).step_by(2);
    let written = quoted.next()?.to_lowercase();
    let distance = |known: &str| strsim::damerau_levenshtein(&written, &known.to_lowercase());
    let nearest = quoted.min_by_key(|known| (distance(known), *known))?;
    let is_near_enough = distance(nearest) <= nearest.len().div_ceil(3);
    is_near_enough.then_some(nearest)
}

/// Walks a document along `steps`, which are keys of maps and indexes of lists.
#[derive(Clone, Copy)]
struct Seek<'a> {
    steps: &'a [&'a str],
    found: &'a Cell<bool>,
}

/// Says whether a key is the next step.
struct Key<'a>(Seek<'a>);

impl Seek<'_> {
    fn onward(self) -> Self {
        Self {
            steps: &self.steps[1..],
            ..self
        }
    }
}

impl<'de> DeserializeSeed<'de> for Seek<'_> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<(), D::Error> {
        deserializer.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for Seek<'_> {
    type Value = ();

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("a map or a list")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<(), A::Error> {
        while let Some(is_next) = map.next_key_seed(Key(self))? {
            if is_next {
                map.next_value_seed(self.onward())?;
            } else {
                map.next_value::<IgnoredAny>()?;
            }
        }
        Ok(())
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<(), A::Error> {
        let index = self.steps.first().and_then(|step| step.parse().ok());
        let index: usize = index.ok_or(A::Error::custom("no index"))?;
        for _ in 0..index {
            items.next_element::<IgnoredAny>()?;
        }
        items.next_element_seed(self.onward())?;
        Ok(())
    }
}

impl<'de> DeserializeSeed<'de> for Key<'_> {
    type Value = bool;

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<bool, D::Error> {
        deserializer.deserialize_str(self)
    }
}

impl Visitor<'_> for Key<'_> {
    type Value = bool;

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("a key")
    }

    fn visit_str<E: Error>(self, key: &str) -> Result<bool, E> {
        let Self(seek) = self;
        if seek.steps == [key] {
            seek.found.set(true);
            return Err(E::custom("found"));
        }
        Ok(seek.steps.first() == Some(&key))
    }
}
