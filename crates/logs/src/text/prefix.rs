//! Strips what PyTorch's own loggers put before a line, in any order.
//!
//! Every line of a log passes through here, so the first byte chooses which prefixes are tried.

use xxhash_rust::xxh3::xxh3_64_with_seed;

/// Which process wrote a line, as far as its prefixes tell.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Writer(u64);

impl Writer {
    /// A writer within this one, such as a rank of a host.
    pub fn within(self, label: &[u8]) -> Writer {
        Writer(xxh3_64_with_seed(label, self.0))
    }

    /// The same for a label that has been made a writer.
    pub fn with(self, inner: Writer) -> Writer {
        Writer(self.0.rotate_left(u32::from(inner.0 != 0)) ^ inner.0)
    }
}

/// What the prefixes of a line have said.
#[derive(Clone, Copy, Default)]
pub struct Prefixes {
    pub writer: Writer,
    /// Whether a logger's header has been passed, so that the rest is its message.
    pub is_message: bool,
    pub from_jit: bool,
}

/// No label or logger name is longer, which bounds the search for the end of one.
const LABEL: usize = 256;

/// The text after `pattern`, in which `#` stands for any digit.
fn after_shape<'a>(text: &'a str, pattern: &str) -> Option<&'a str> {
    let fits = |(byte, wanted): (&u8, u8)| match wanted {
        b'#' => byte.is_ascii_digit(),
        _ => *byte == wanted,
    };
    let start = text.as_bytes().get(..pattern.len())?;
    start.iter().zip(pattern.bytes()).all(fits).then(|| &text[pattern.len()..])
}

/// Splits after the leading bytes that are `wanted`, all of which are ASCII.
fn span(text: &str, wanted: impl Fn(u8) -> bool) -> (&str, &str) {
    text.split_at(text.bytes().position(|byte| !wanted(byte)).unwrap_or(text.len()))
}

fn digits(text: &str) -> Option<(&str, &str)> {
    Some(span(text, |byte| byte.is_ascii_digit())).filter(|(number, _)| !number.is_empty())
}

/// The text after the name of one of PyTorch's loggers.
fn after_name(text: &str) -> Option<&str> {
    let is_part = |byte: u8| byte.is_ascii_alphanumeric() || byte == b'_' || byte == b'.';
    Some(span(text.strip_prefix("torch.")?, is_part).1)
}

fn until(text: &str, end: u8) -> Option<(&str, &str)> {
    let at = memchr::memchr(end, &text.as_bytes()[..text.len().min(LABEL)])?;
    Some((&text[..at], &text[at + 1..]))
}

fn after_space(text: &str) -> &str {
    text.strip_prefix(' ').unwrap_or(text)
}

fn is_level(word: &str) -> bool {
    matches!(word, "DEBUG" | "INFO" | "WARNING" | "ERROR" | "CRITICAL")
}

/// `DEBUG:torch._inductor.graph:`, as Python's logging writes by default.
fn after_level(text: &str) -> Option<&str> {
    let (level, rest) = span(text, |byte| byte.is_ascii_uppercase());
    after_name(rest.strip_prefix(':').filter(|_| is_level(level))?)?.strip_prefix(':')
}

/// `torch._dynamo.output_graph: [DEBUG] `, as PyTorch wrote in 2023.
fn after_logger(text: &str) -> Option<&str> {
    let (level, rest) = until(after_name(text)?.strip_prefix(": [")?, b']')?;
    is_level(level).then(|| after_space(rest))
}

impl Prefixes {
    /// The text after its prefixes.
    #[inline]
    pub fn strip<'a>(&mut self, mut text: &'a str) -> &'a str {
        while let Some(rest) = self.strip_one(text.trim_ascii_start()) {
            text = rest;
        }
        text
    }

    #[inline]
    fn strip_one<'a>(&mut self, text: &'a str) -> Option<&'a str> {
        match text.as_bytes().first()? {
            b'[' => self.after_bracketed(text),
            b'V' | b'D' | b'I' | b'W' | b'E' | b'C' | b'F' => {
                self.after_glog(text).or_else(|| after_level(text))
            }
            b't' => after_logger(text),
            _ => None,
        }
    }

    /// `V1225 05:14:00.044000 5239 file.py:3279] `
    fn after_glog<'a>(&mut self, text: &'a str) -> Option<&'a str> {
        let (_, rest) = digits(after_shape(&text[1..], "#### ##:##:##.")?)?;
        let (process, rest) = digits(rest.trim_ascii_start())?;
        let rest = after_space(&rest[memchr::memchr(b']', rest.as_bytes())? + 1..]);
        // The payload of a TORCH_TRACE record has no prefix, and must stay with its header.
        if !rest.starts_with("{\"") {
            self.writer = self.writer.within(process.as_bytes());
        }
        self.is_message = true;
        Some(rest)
    }

    /// `[0/0] `, `[__aot_graphs] `, `[DUMP file.cpp:12] ` and `[rank0]:`.
    fn after_bracketed<'a>(&mut self, text: &'a str) -> Option<&'a str> {
        let (label, rest) = until(&text[1..], b']')?;
        let is_compile_id = |byte: u8| byte.is_ascii_digit() || b"/_!-".contains(&byte);
        if label.starts_with("__") || (label.bytes().all(is_compile_id) && label.contains('/')) {
            return Some(after_space(rest));
        }
        if ["DUMP ", "DEBUG ", "UPDATE "].iter().any(|level| label.starts_with(level)) {
            self.from_jit = label.contains(".cpp:") || label.contains(".h:");
            return self.from_jit.then(|| after_space(rest));
        }
        digits(label.strip_prefix("rank")?).filter(|(_, more)| more.is_empty())?;
        self.writer = self.writer.within(label.as_bytes());
        Some(rest.strip_prefix(':').unwrap_or(rest))
    }
}
