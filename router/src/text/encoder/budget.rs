//! What tokenising may cost: tokens per prompt, and work per request.

/// Work is counted in steps of about 60 ns.
#[derive(Clone, Copy)]
pub enum Work {
    /// Producing this many tokens, which are then hashed and sent. It covers finding a word that
    /// is one token.
    Tokens(usize),
    /// Merging a word of this many bytes into tokens.
    Merge(usize),
    /// Passing this many bytes through `tokenizers`.
    Fallback(usize),
}

/// Under a second of CPU, and well above what any ordinary text of [`BASE_CONTEXT`] tokens takes.
const STEPS_PER_REQUEST: usize = 12_000_000;
/// A longer context gets more steps in proportion.
const BASE_CONTEXT: usize = 128 << 10;
/// A longer word costs more per byte, since its merges no longer fit the processor's caches.
const SHORT_WORD_BYTES: usize = 256;

impl Work {
    fn steps(self) -> usize {
        match self {
            Self::Tokens(count) => 2 * count,
            Self::Merge(bytes) if bytes <= SHORT_WORD_BYTES => 4 + 3 * bytes,
            Self::Merge(bytes) => 12 * bytes,
            Self::Fallback(bytes) => 32 + 12 * bytes,
        }
    }
}

#[derive(Debug, PartialEq)]
pub enum EncodeError {
    /// The text has at least this many tokens.
    TooManyTokens(usize),
    /// The request's text would take too long to tokenise.
    TooMuchWork,
    Failed(String),
}

/// One request's, for all of its prompts.
pub struct Budget {
    pub(super) tokens_per_prompt: usize,
    pub(super) steps_left: usize,
}

impl Budget {
    pub fn for_context(context: usize) -> Self {
        let steps = context.saturating_mul(STEPS_PER_REQUEST) / BASE_CONTEXT;
        Self {
            tokens_per_prompt: context,
            steps_left: steps.max(STEPS_PER_REQUEST),
        }
    }

    /// Lets a prompt have this many tokens, for no more work.
    pub fn allow_tokens(&mut self, tokens: usize) {
        self.tokens_per_prompt = self.tokens_per_prompt.max(tokens);
    }
}

/// Text is tried in windows of this size, to learn early that it cannot fit.
const WINDOW_BYTES: usize = 8 << 10;
/// This many windows tell how dense a text's tokens are.
const SAMPLE_WINDOWS: usize = 4;
/// More than cutting a window out of a text could add to its tokens.
const CUT_ALLOWANCE: usize = 48;

/// A prompt's ids so far, kept within a budget.
pub struct PromptIds<'a> {
    pub ids: Vec<u32>,
    pub budget: &'a mut Budget,
}

impl PromptIds<'_> {
    /// To be called before the work is done, where its size is known.
    pub fn pay(&mut self, work: Work) -> Result<(), EncodeError> {
        let left = self.budget.steps_left.checked_sub(work.steps());
        self.budget.steps_left = left.ok_or(EncodeError::TooMuchWork)?;
        Ok(())
    }

    pub fn extend(&mut self, ids: &[u32]) -> Result<(), EncodeError> {
        self.ids.extend(ids);
        if self.ids.len() > self.budget.tokens_per_prompt {
            return Err(EncodeError::TooManyTokens(self.ids.len()));
        }
        Ok(())
    }

    /// Appends the ids of `text`, from an encoder that cannot be stopped midway.
    pub fn extend_with(
        &mut self,
        text: &str,
        encode: impl Fn(&str) -> tokenizers::Result<Vec<u32>>,
    ) -> Result<(), EncodeError> {
        let encode = |text: &str| encode(text).map_err(|e| EncodeError::Failed(e.to_string()));
        let limit = self.budget.tokens_per_prompt;
        let room = limit.saturating_sub(self.ids.len());
        if text.len() > room.max(SAMPLE_WINDOWS * WINDOW_BYTES) && overflows(text, room, encode)? {
            return Err(EncodeError::TooManyTokens(limit + 1));
        }
        let ids = encode(text)?;
        self.extend(&ids)?;
        self.pay(Work::Tokens(ids.len()))
    }
}

/// Whether `text` surely has more than `room` tokens. It counts them window by window, for as long
/// as that looks likely. The order is random, so that no text can look sparser than it is.
fn overflows(
    text: &str,
    room: usize,
    encode: impl Fn(&str) -> Result<Vec<u32>, EncodeError>,
) -> Result<bool, EncodeError> {
    let mut starts: Vec<usize> = (0..text.len()).step_by(WINDOW_BYTES).collect();
    fastrand::shuffle(&mut starts);
    let mut tokens = 0;
    for (windows_seen, start) in (1..).zip(&starts) {
        let end = text.floor_char_boundary(start + WINDOW_BYTES);
        let window = &text[text.floor_char_boundary(*start)..end];
        tokens += encode(window)?.len().saturating_sub(CUT_ALLOWANCE);
        if tokens > room {
            return Ok(true);
        }
        let expected = tokens * starts.len() / windows_seen;
        if windows_seen >= SAMPLE_WINDOWS && expected <= room + room / 4 {
            break;
        }
    }
    Ok(false)
}
