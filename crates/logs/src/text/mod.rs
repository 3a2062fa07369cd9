//! From bytes to the lines that PyTorch wrote, whatever they were wrapped in on the way.

mod decode;
mod markup;
mod prefix;

pub use decode::{Decoder, Piece};
pub use prefix::Writer;

/// A line without its wrapping. It is never blank.
#[derive(Clone, Copy)]
pub struct Line<'a> {
    /// The line with its indentation, which has meaning only beside that of its neighbours.
    pub text: &'a str,
    /// The line without its indentation.
    pub code: &'a str,
    /// Its number in the file, counted from 1.
    pub number: usize,
    /// Whether TorchScript's own logging wrote it.
    pub from_jit: bool,
}

impl<'a> Line<'a> {
    pub fn new(text: &'a str, number: usize) -> Self {
        Self { text, code: text.trim_ascii_start(), number, from_jit: false }
    }

    pub fn indent(&self) -> usize {
        self.text.len() - self.code.len()
    }
}

/// How many times a line may have been escaped for HTML.
const ESCAPINGS: usize = 3;

/// Removes the wrapping from the lines of one file.
#[derive(Default)]
pub struct Unwrapper {
    /// Once the file has proved to be HTML: how many times its tags were escaped. Elsewhere, text
    /// that looks like a tag is text.
    tags_at: Option<usize>,
}

impl Unwrapper {
    /// Gives `emit` what PyTorch wrote in `raw`: a line, or none, or in HTML several.
    pub fn unwrap(&mut self, raw: &str, number: usize, emit: &mut impl FnMut(Writer, Line)) {
        let mut prefixes = prefix::Prefixes::default();
        if memchr::memchr3(markup::ESCAPE, b'<', b'&', raw.as_bytes()).is_none() {
            let text = prefixes.strip(raw);
            return deliver(prefixes, text, number, emit);
        }
        let plain = markup::without_colours(raw);
        self.peel(&plain, prefixes, 0, &mut |prefixes, text| deliver(prefixes, text, number, emit));
    }

    /// Removes prefixes, tags and entities, from the outside in.
    fn peel(
        &mut self,
        text: &str,
        mut prefixes: prefix::Prefixes,
        escapings: usize,
        emit: &mut dyn FnMut(prefix::Prefixes, &str),
    ) {
        let text = prefixes.strip(text);
        if self.tags_at.is_none() && markup::starts_html(text) {
            self.tags_at = Some(escapings);
        }
        let untagged = (self.tags_at == Some(escapings)).then(|| markup::without_tags(text));
        let mut unescape = |text: &str, prefixes| match markup::without_entities(text) {
            Some(plain) if escapings < ESCAPINGS => {
                self.peel(&markup::without_colours(&plain), prefixes, escapings + 1, emit);
            }
            _ => emit(prefixes, text),
        };
        let Some(untagged) = untagged else { return unescape(text, prefixes) };
        for row in untagged.split('\n') {
            let mut prefixes = prefixes;
            unescape(prefixes.strip(row), prefixes);
        }
    }
}

fn deliver(
    prefixes: prefix::Prefixes,
    text: &str,
    number: usize,
    emit: &mut impl FnMut(Writer, Line),
) {
    let line = Line { from_jit: prefixes.from_jit, ..Line::new(text.trim_ascii_end(), number) };
    if !line.code.is_empty() {
        emit(prefixes.writer, line);
    }
}
