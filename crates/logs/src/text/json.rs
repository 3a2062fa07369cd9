//! Takes a log out of the strings of a notebook, or of JSON records with one on each line.
//!
//! No names of fields are assumed: a field holds the log once any of its strings has PyTorch's text.

use std::collections::HashMap;
use std::sync::LazyLock;

use regex::bytes::Regex;
use serde_bytes::ByteBuf;

use super::prefix::Writer;
use super::start::{has_anchor, pattern};
use crate::error::Limit;

const MOST_FIELDS: usize = 64;
/// A container's runtime cuts a long line into several records, of at least this many bytes.
const PIECE: usize = 4096;

/// The fields of a record that tell processes apart.
static SOURCE: LazyLock<Regex> = LazyLock::new(|| {
    pattern(
        r#"(?i)"\w*(rank|pid|process|host|node|pod|container|stream)(_?name|_id)?":\s*("[^"]*"|\d+)"#,
    )
});

#[derive(Default)]
pub struct Json {
    /// Whether the file is a document that spans many lines.
    in_document: bool,
    /// The field that the next string belongs to.
    field: String,
    /// Those that hold the log, and whether a string of each has ended with a line feed.
    holding: HashMap<String, bool>,
    /// The start of a line that the next record goes on with.
    unfinished: Option<(Writer, String)>,
}

/// Each string of a line, and whether it names a field.
fn strings(mut line: &str) -> impl Iterator<Item = (String, bool)> {
    std::iter::from_fn(move || {
        line = &line[line.find('"')?..];
        // As bytes, a string may have half of a surrogate pair.
        let mut values = serde_json::Deserializer::from_str(line).into_iter::<ByteBuf>();
        let text = String::from_utf8_lossy(&values.next()?.ok()?).into_owned();
        line = &line[values.byte_offset()..];
        Some((text, line.trim_ascii_start().starts_with(':')))
    })
}

impl Json {
    /// The pieces of the log in a line, each of whole lines. It is `None` if the line is other text.
    pub fn open(&mut self, line: &str, number: usize) -> Option<Vec<(Writer, String)>> {
        match line.trim_ascii_end() {
            "{" | "[" if number == 1 => self.in_document = true,
            // All but its first and last lines are indented.
            _ if !line.starts_with([' ', '\t', '"']) => self.in_document = false,
            _ => {}
        }
        let is_record = line.strip_prefix(['[', ',']).unwrap_or(line).starts_with("{\"");
        if !(is_record
            || (self.in_document && line.trim_ascii_start().starts_with(['"', '{', '}', '[', ']'])))
        {
            return None;
        }
        let mut texts = Vec::new();
        let mut has_line_ends = false;
        for (text, is_field) in strings(line) {
            if is_field {
                self.field = text;
                continue;
            } else if !self.holding.contains_key(&self.field)
                && self.holding.len() < MOST_FIELDS
                && has_anchor(&text)
            {
                self.holding.insert(self.field.clone(), false);
            }
            if let Some(has_ended) = self.holding.get_mut(&self.field) {
                *has_ended |= text.ends_with('\n');
                has_line_ends = *has_ended;
                texts.push(text);
            }
        }
        if texts.is_empty() {
            return self.in_document.then(Vec::new);
        }
        let is_alone = is_record && matches!(&texts[..], [text] if text.len() >= PIECE);
        let sources = SOURCE.find_iter(line.as_bytes()).filter(|_| is_record);
        let writer = sources.fold(Writer::default(), |writer, it| writer.within(it.as_bytes()));
        let mut pieces: Vec<_> = texts.into_iter().map(|text| (writer, text)).collect();
        match self.unfinished.take() {
            Some((own, start)) if own == writer => pieces[0].1 = start + &pieces[0].1,
            other => _ = pieces.splice(..0, other),
        }
        let goes_on = |piece: &mut (Writer, String)| {
            !piece.1.ends_with('\n') && (PIECE..Limit::LineBytes.value()).contains(&piece.1.len())
        };
        self.unfinished = pieces.pop_if(|piece| is_alone && has_line_ends && goes_on(piece));
        Some(pieces)
    }

    /// What is left at the end of the file.
    pub fn finish(&mut self) -> Option<(Writer, String)> {
        self.unfinished.take()
    }
}
