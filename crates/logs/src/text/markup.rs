//! Removes terminal colours, HTML tags and HTML entities from a line.

use std::borrow::Cow;

pub const ESCAPE: u8 = 0x1b;

/// The length of the escape sequence whose bytes after the escape are `rest`.
fn sequence_length(rest: &[u8]) -> usize {
    let through = |last: fn(&u8) -> bool| rest[1..].iter().position(last).map_or(1, |at| at + 2);
    match rest.first() {
        Some(b'[') => through(|byte| !(0x20..0x40).contains(byte)),
        // A title or hyperlink, which ends at a bell or at the backslash of a terminator.
        Some(b']') => through(|&byte| byte == 0x07 || byte == b'\\'),
        Some(b'(' | b')') => 2,
        _ => 0,
    }
}

pub fn without_colours(text: &str) -> Cow<'_, str> {
    if memchr::memchr(ESCAPE, text.as_bytes()).is_none() {
        return Cow::Borrowed(text);
    }
    let mut pieces = text.split(char::from(ESCAPE));
    let mut plain = String::with_capacity(text.len());
    plain.extend(pieces.next());
    for piece in pieces {
        let length = if piece.starts_with('\\') { 1 } else { sequence_length(piece.as_bytes()) };
        plain.push_str(&piece[piece.ceil_char_boundary(length)..]);
    }
    Cow::Owned(plain)
}

/// The element of the tag whose text after `<` is `rest`. The list is closed because logs hold
/// `<lambda>`, `<eval_with_key>` and `<built-in function add>`.
fn element(rest: &str) -> Option<&str> {
    let rest = rest.strip_prefix('/').unwrap_or(rest);
    let length = rest.bytes().position(|byte| !byte.is_ascii_alphanumeric())?;
    let name = &rest[..length];
    let known = matches!(name, "span" | "pre" | "code" | "div" | "html" | "body" | "br" | "p")
        || matches!(name, "a" | "b" | "i" | "em" | "strong" | "font" | "li" | "tr" | "td");
    (known && rest[length..].starts_with([' ', '>', '/'])).then_some(name)
}

/// Whether a line starts with a tag, or has one with which a page or its text starts.
pub fn starts_html(text: &str) -> bool {
    memchr::memchr_iter(b'<', text.as_bytes()).any(|at| {
        let (is_first, rest) = (text[..at].trim_ascii_end().is_empty(), &text[at + 1..]);
        element(rest).is_some_and(|name| is_first || matches!(name, "html" | "pre"))
            || rest.get(..8).is_some_and(|tag| tag.eq_ignore_ascii_case("!doctype"))
    })
}

/// The text without its tags, and with a line feed for each that starts a new row on the page.
pub fn without_tags(text: &str) -> String {
    let mut plain = String::with_capacity(text.len());
    let mut start = 0;
    for open in memchr::memchr_iter(b'<', text.as_bytes()) {
        let rest = &text[open + 1..];
        // A highlighted page is mostly spans.
        let is_span = rest.starts_with("/span>") || rest.starts_with("span ");
        let name = if is_span { Some("span") } else { element(rest) };
        let Some(name) = name.filter(|_| open >= start) else { continue };
        let Some(close) = memchr::memchr(b'>', rest.as_bytes()) else { break };
        plain.push_str(&text[start..open]);
        if matches!(name, "br" | "pre" | "div" | "p" | "tr") || rest.starts_with("span id=\"L") {
            plain.push('\n');
        }
        start = open + close + 2;
    }
    plain.push_str(&text[start..]);
    plain
}

/// The text with its entities decoded, if it has any.
pub fn without_entities(text: &str) -> Option<String> {
    memchr::memchr(b'&', text.as_bytes())?;
    match html_escape::decode_html_entities(text) {
        Cow::Owned(plain) if plain.len() != text.len() => {
            let spacing = ['\u{a0}', '\n', '\r'];
            Some(if plain.contains(spacing) { plain.replace(spacing, " ") } else { plain })
        }
        _ => None,
    }
}
