//! Decompresses and decodes a stream a chunk at a time, and splits it into lines.

use std::io::{self, Cursor, Read};

use encoding_rs::UTF_8;
use flate2::read::MultiGzDecoder;

use crate::error::{Error, Limit};

pub type Bytes = Box<dyn Read + Send>;

const CHUNK: usize = 128 << 10;
/// How much of a stream's start shows how it is packed, and how its lines end.
const HEAD: usize = 4096;
const GZIP: &[u8] = b"\x1f\x8b";
/// A download may compress a compressed file again.
const GZIP_LAYERS: usize = 3;
const PACKINGS: [(&[u8], &str); 4] = [
    (b"PK\x03\x04", "zip"),
    (b"\x28\xb5\x2f\xfd", "zstd"),
    (b"\xfd7zXZ\0", "xz"),
    (b"BZh91AY", "bzip2"),
];

/// What the stream holds next, with its line number.
pub enum Piece<'a> {
    Line(&'a str, usize),
    /// A line over the limit, which is skipped.
    TooLong(usize),
}

pub struct Decoder {
    bytes: Bytes,
    /// The error that ended the stream while its start was being examined.
    failure: Option<io::Error>,
    decoder: encoding_rs::Decoder,
    /// Whether it has no bytes.
    pub is_empty: bool,
    /// Whether there has been a NUL character, which no text has.
    pub has_zeros: bool,
    chunk: Vec<u8>,
    text: String,
    lines: Splitter,
}

/// Reads the start of `bytes`, and gives the error that cut it short, if any.
fn head(
    bytes: &mut Bytes,
    proceed: &mut dyn FnMut() -> bool,
) -> Result<(Vec<u8>, Option<io::Error>), Error> {
    let (mut head, mut filled, mut failure) = (vec![0; HEAD], 0, None);
    while filled < HEAD && failure.is_none() {
        match bytes.read(&mut head[filled..]) {
            Ok(0) => break,
            Ok(count) => filled += count,
            Err(cause) if cause.kind() != io::ErrorKind::Interrupted => failure = Some(cause),
            Err(_) if proceed() => {}
            Err(_) => return Err(Error::Interrupted),
        }
    }
    head.truncate(filled);
    Ok((head, failure))
}

/// Drops what stray bytes and editors leave behind, and makes every space a plain one.
fn scrub(text: &mut String) {
    if !text.is_ascii() {
        let mut clean = String::with_capacity(text.len());
        let mut start = 0;
        let suspects = memchr::memchr2_iter(0xc2, 0xef, text.as_bytes());
        for (at, c) in suspects.filter_map(|at| Some((at, text[at..].chars().next()?))) {
            if matches!(c, '\u{a0}' | '\u{feff}' | '\u{fffd}') {
                clean.push_str(&text[start..at]);
                clean.extend((c == '\u{a0}').then_some(' '));
                start = at + c.len_utf8();
            }
        }
        clean.push_str(&text[start..]);
        *text = clean;
    }
}

impl Decoder {
    /// Examines the start of `bytes`. `proceed` is asked whenever a signal interrupts a read.
    pub fn new(
        mut bytes: Bytes,
        file: &str,
        proceed: &mut dyn FnMut() -> bool,
    ) -> Result<Self, Error> {
        let (mut start, mut failure) = head(&mut bytes, proceed)?;
        for _ in 0..GZIP_LAYERS {
            if start.starts_with(GZIP) {
                bytes = Box::new(MultiGzDecoder::new(Cursor::new(start).chain(bytes)));
                (start, failure) = head(&mut bytes, proceed)?;
            }
        }
        if let Some(cause) = failure.take_if(|_| start.is_empty()) {
            return Err(Error::Unreadable { file: file.to_owned(), cause });
        }
        if let Some(&(_, packing)) = PACKINGS.iter().find(|(magic, _)| start.starts_with(magic)) {
            return Err(Error::Packed { file: file.to_owned(), packing });
        }
        let returns_only = !start.contains(&b'\n');
        Ok(Self {
            is_empty: start.is_empty(),
            has_zeros: false,
            bytes: match failure {
                Some(_) => Box::new(Cursor::new(start)),
                None => Box::new(Cursor::new(start).chain(bytes)),
            },
            failure,
            // A byte order mark makes it UTF-16.
            decoder: UTF_8.new_decoder(),
            chunk: vec![0; CHUNK],
            text: String::new(),
            lines: Splitter { number: 1, returns_only, ..Splitter::default() },
        })
    }

    /// The number of the line that it has reached.
    pub fn line(&self) -> usize {
        self.lines.number
    }

    /// Gives `emit` the lines of one more chunk, and says whether there may be more. An error ends
    /// the stream, after every line before it was given.
    pub fn advance(&mut self, emit: &mut impl FnMut(Piece)) -> io::Result<bool> {
        let count = match self.bytes.read(&mut self.chunk) {
            Err(cause) if cause.kind() == io::ErrorKind::Interrupted => return Ok(true),
            Err(cause) => {
                self.failure = Some(cause);
                0
            }
            Ok(count) => count,
        };
        self.text.clear();
        self.text.reserve(self.decoder.max_utf8_buffer_length(count).unwrap_or(4 * CHUNK));
        _ = self.decoder.decode_to_string(&self.chunk[..count], &mut self.text, false);
        self.has_zeros |= self.text.contains('\0');
        scrub(&mut self.text);
        self.lines.split(&self.text, emit);
        if count > 0 {
            return Ok(true);
        }
        self.lines.end_line("", emit);
        self.failure.take().map_or(Ok(false), Err)
    }
}

/// Splits at line feeds and at carriage returns, which progress bars write before other output.
#[derive(Default)]
struct Splitter {
    /// The start of a line that the last chunk ended in.
    partial: String,
    skipping: bool,
    number: usize,
    /// Whether no line feed has been seen, so that carriage returns count as lines.
    returns_only: bool,
}

impl Splitter {
    fn split(&mut self, text: &str, emit: &mut impl FnMut(Piece)) {
        let mut start = 0;
        for end in memchr::memchr2_iter(b'\n', b'\r', text.as_bytes()) {
            self.end_line(&text[start..end], emit);
            let feed = text.as_bytes()[end] == b'\n';
            if feed && self.returns_only {
                (self.returns_only, self.number) = (false, 1);
            }
            self.number += usize::from(feed || self.returns_only);
            start = end + 1;
        }
        self.extend(&text[start..], emit);
    }

    fn extend(&mut self, text: &str, emit: &mut impl FnMut(Piece)) {
        if self.partial.len() + text.len() > Limit::LineBytes.value() {
            (self.partial, self.skipping) = (String::new(), true);
            emit(Piece::TooLong(self.number));
        } else if !self.skipping {
            self.partial.push_str(text);
        }
    }

    #[inline]
    fn end_line(&mut self, end: &str, emit: &mut impl FnMut(Piece)) {
        if !self.partial.is_empty() {
            self.extend(end, emit);
            emit(Piece::Line(&std::mem::take(&mut self.partial), self.number));
        } else if !self.skipping && !end.is_empty() {
            emit(Piece::Line(end, self.number));
        }
        self.skipping = false;
    }
}
