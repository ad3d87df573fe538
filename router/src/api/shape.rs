//! Refuses JSON that would take much memory or stack to hold, before it is parsed.

use crate::pipeline::{Error, ErrorKind};

/// Of a body without its images. It is about four million tokens of English.
const MAX_TEXT_BYTES: usize = 16 << 20;
const MAX_DEPTH: usize = 64;
/// With the names of fields. Each costs far more memory than the two bytes that may spell it.
const MAX_VALUES: usize = 500_000;
/// Objects and lists, each of which costs as much as several values.
const MAX_CONTAINERS: usize = 100_000;
/// Of JPEG, PNG, GIF and WebP, in base64.
const IMAGE_STARTS: [&[u8]; 4] = [b"/9j/", b"iVBOR", b"R0lGO", b"UklGR"];

#[derive(Debug, PartialEq)]
pub enum Excess {
    Text,
    Depth,
    Values,
    Containers,
}

impl std::fmt::Display for Excess {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        match self {
            Self::Text => write!(
                f,
                "is larger than {} MiB, apart from images",
                MAX_TEXT_BYTES >> 20
            ),
            Self::Depth => write!(f, "is nested more than {MAX_DEPTH} deep"),
            Self::Values => write!(f, "has more than {MAX_VALUES} values"),
            Self::Containers => write!(f, "has more than {MAX_CONTAINERS} objects and lists"),
        }
    }
}

impl From<Excess> for Error {
    fn from(excess: Excess) -> Self {
        let kind = match excess {
            Excess::Text => ErrorKind::BodyTooLarge,
            Excess::Depth | Excess::Values | Excess::Containers => ErrorKind::Invalid,
        };
        Self::new(kind, format_args!("The body {excess}."))
    }
}

/// How much JSON a request has: in its body, and in those of its strings that are parsed as JSON.
#[derive(Default)]
pub struct Shape {
    values: usize,
    containers: usize,
}

impl Shape {
    /// The numbers in the body's field `token_ids_field` are cheap to hold, and do not count.
    pub fn of_body(json: &[u8], token_ids_field: Option<&str>) -> Result<Self, Excess> {
        if json.len() > MAX_TEXT_BYTES && json.len() - image_bytes(json) > MAX_TEXT_BYTES {
            return Err(Excess::Text);
        }
        let mut shape = Self::default();
        shape.add(json, 0, token_ids_field)?;
        Ok(shape)
    }

    /// Counts JSON that will take the place of a string, `depth` levels down in the body.
    pub fn add_embedded(&mut self, json: &str, depth: usize) -> Result<(), Excess> {
        self.add(json.as_bytes(), depth, None)
    }

    /// A value is counted at the comma, colon or bracket before it.
    fn add(
        &mut self,
        json: &[u8],
        mut depth: usize,
        token_ids_field: Option<&str>,
    ) -> Result<(), Excess> {
        let mut in_token_ids = false;
        let mut position = 0;
        while let Some(&byte) = json.get(position) {
            position += 1;
            match byte {
                b'"' => {
                    let end = closing_quote(json, position);
                    if depth == 1 {
                        let name = &json[position..end];
                        in_token_ids = token_ids_field.map(str::as_bytes) == Some(name);
                    } else if in_token_ids {
                        self.values += 1;
                    }
                    position = end + 1;
                }
                b'[' | b'{' => {
                    depth += 1;
                    self.values += 1;
                    self.containers += 1;
                }
                b']' | b'}' => depth = depth.saturating_sub(1),
                b',' if in_token_ids && depth > 1 => continue,
                b',' | b':' => self.values += 1,
                _ => continue,
            }
            if depth > MAX_DEPTH {
                return Err(Excess::Depth);
            } else if self.values > MAX_VALUES {
                return Err(Excess::Values);
            } else if self.containers > MAX_CONTAINERS {
                return Err(Excess::Containers);
            }
        }
        Ok(())
    }
}

/// Of the data URLs in a field `url` or `image_url`, and of the images in a field `data`.
fn image_bytes(json: &[u8]) -> usize {
    let mut total = 0;
    let mut previous: &[u8] = b"";
    let mut position = 0;
    while let Some(rest) = json.get(position..)
        && let Some(quote) = memchr::memchr(b'"', rest)
    {
        let start = position + quote + 1;
        let end = closing_quote(json, start);
        let string = &json[start..end];
        let is_image = match previous {
            b"url" | b"image_url" => string.starts_with(b"data:"),
            b"data" => IMAGE_STARTS.iter().any(|start| string.starts_with(start)),
            _ => false,
        };
        if is_image {
            total += string.len();
        }
        previous = string;
        position = end + 1;
    }
    total
}

/// Of the string whose text begins at `start`. It is the end of `json` if the string has none.
fn closing_quote(json: &[u8], start: usize) -> usize {
    let mut position = start;
    while let Some(rest) = json.get(position..)
        && let Some(found) = memchr::memchr2(b'"', b'\\', rest)
    {
        if rest[found] == b'"' {
            return position + found;
        }
        // A backslash, and the character that it escapes.
        position += found + 2;
    }
    json.len()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn excess(json: &str) -> Option<Excess> {
        Shape::of_body(json.as_bytes(), Some("prompt")).err()
    }

    fn long_list(field: &str, item: &str) -> String {
        let items = format!("{item},").repeat(MAX_VALUES);
        format!(r#"{{"{field}": [{items}{item}]}}"#)
    }

    #[test]
    fn only_structure_counts_against_the_shape() {
        assert_eq!(excess(&long_list("prompt", "1")), None);
        let brackets = "[".repeat(99);
        assert_eq!(
            excess(&format!(r#"{{"a": "\\", "b": "\"{brackets}"}}"#)),
            None
        );
        assert_eq!(excess(r#"{"cut short: \"#), None);

        assert_eq!(excess(&long_list("other", "1")), Some(Excess::Values));
        assert_eq!(excess(&long_list("prompt", "\"\"")), Some(Excess::Values));
        assert_eq!(excess(&long_list("prompt", "[]")), Some(Excess::Containers));
        assert_eq!(excess(&"[".repeat(65)), Some(Excess::Depth));
    }

    #[test]
    fn only_images_may_take_a_body_past_the_limit_on_text() {
        let data = format!("data:image/png;base64,{}", "A".repeat(MAX_TEXT_BYTES));
        let image = format!(r#"{{"image_url": {{"url": "{data}"}}}}"#);
        assert_eq!(excess(&image), None);
        let text = format!(r#"{{"content": "{data}"}}"#);
        assert_eq!(excess(&text), Some(Excess::Text));
    }

    #[test]
    fn embedded_json_adds_to_the_body() {
        let shape = || Shape::of_body(b"{}", Some("prompt")).unwrap();
        let most_values = format!("[{}1]", "1,".repeat(MAX_VALUES * 2 / 3));
        let mut twice = shape();
        assert_eq!(twice.add_embedded(&most_values, 0), Ok(()));
        assert_eq!(twice.add_embedded(&most_values, 0), Err(Excess::Values));

        assert_eq!(shape().add_embedded(&"[".repeat(60), 5), Err(Excess::Depth));
        let as_token_ids = long_list("prompt", "1");
        assert_eq!(shape().add_embedded(&as_token_ids, 0), Err(Excess::Values));
    }
}
