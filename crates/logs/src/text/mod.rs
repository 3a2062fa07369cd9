//! From bytes to the lines that PyTorch wrote, whatever they were wrapped in on the way.

mod decode;
mod json;
mod markup;
mod prefix;
mod start;

pub use decode::{Decoder, Piece};
use prefix::Prefixes;
pub use prefix::Writer;
pub use start::pattern;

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
    json: json::Json,
    margins: start::Margins,
}

/// Where a line is, and who is given it.
struct Sink<'a> {
    number: usize,
    /// Whether it comes from a string of JSON.
    is_quoted: bool,
    emit: &'a mut dyn FnMut(Writer, Line),
}

impl Unwrapper {
    /// Gives `emit` what PyTorch wrote in `raw`: a line, or none, or in HTML and JSON several.
    pub fn unwrap(&mut self, raw: &str, number: usize, emit: &mut dyn FnMut(Writer, Line)) {
        let sink = &mut Sink { number, is_quoted: false, emit };
        // A file that was cut short while it was open starts with zeros.
        let raw = raw.trim_start_matches('\0');
        if !self.unquote(raw, Writer::default(), sink) {
            self.peel(raw, &mut Prefixes::default(), 0, sink);
        }
    }

    /// Gives `emit` what is left at the end of the file.
    pub fn finish(&mut self, number: usize, emit: &mut dyn FnMut(Writer, Line)) {
        if let Some((writer, text)) = self.json.finish() {
            self.read_quoted(&text, writer, &mut Sink { number, is_quoted: true, emit });
        }
    }

    /// Reads the log in a line of JSON, and says whether it is one.
    fn unquote(&mut self, line: &str, outer: Writer, sink: &mut Sink) -> bool {
        let Some(pieces) = self.json.open(line, sink.number) else { return false };
        let sink = &mut Sink { number: sink.number, is_quoted: true, emit: sink.emit };
        pieces.iter().for_each(|(writer, text)| self.read_quoted(text, outer.with(*writer), sink));
        true
    }

    fn read_quoted(&mut self, text: &str, writer: Writer, sink: &mut Sink) {
        for line in text.split(['\n', '\r']) {
            self.peel(line, &mut Prefixes { writer, ..Prefixes::default() }, 0, sink);
        }
    }

    /// Removes colours, tags and entities, from the outside in.
    fn peel(&mut self, text: &str, prefixes: &mut Prefixes, escapings: usize, sink: &mut Sink) {
        if memchr::memchr3(markup::ESCAPE, b'<', b'&', text.as_bytes()).is_none() {
            return self.deliver(text, prefixes, sink);
        }
        let text = &*markup::without_colours(text);
        if self.tags_at.is_none() && markup::starts_html(text) {
            self.tags_at = Some(escapings);
        }
        let untagged = (self.tags_at == Some(escapings)).then(|| markup::without_tags(text));
        for (position, row) in untagged.as_deref().unwrap_or(text).split('\n').enumerate() {
            // What stands before the first row stands before them all.
            let mut copy = *prefixes;
            let prefixes = if position == 0 { &mut *prefixes } else { &mut copy };
            match markup::without_entities(row) {
                Some(plain) if escapings < ESCAPINGS => {
                    self.peel(&plain, prefixes, escapings + 1, sink)
                }
                _ => self.deliver(row, prefixes, sink),
            }
        }
    }

    #[inline]
    fn deliver(&mut self, row: &str, prefixes: &mut Prefixes, sink: &mut Sink) {
        let row = row.trim_ascii_end();
        if row.is_empty() {
            return;
        }
        let text = self.margins.strip(row, prefixes);
        let may_be_record = text.len() < row.len()
            && !prefixes.is_message
            && !sink.is_quoted
            && text.starts_with("{\"");
        let line = Line { from_jit: prefixes.from_jit, ..Line::new(text, sink.number) };
        if !(line.code.is_empty() || (may_be_record && self.unquote(text, prefixes.writer, sink))) {
            (sink.emit)(prefixes.writer, line);
        }
    }
}
