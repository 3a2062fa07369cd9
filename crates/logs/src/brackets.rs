//! Finds the extent of bracketed text, for the formats that are not Python. Nothing here recurses.

/// The bytes of `text` outside quotes, each with its offset and the number of brackets open after
/// it.
fn depths(text: &str) -> impl Iterator<Item = (usize, u8, isize)> {
    let (mut depth, mut quote, mut escaped) = (0, None, false);
    text.bytes().enumerate().filter_map(move |(at, byte)| {
        if let Some(opening) = quote {
            if byte == opening && !escaped {
                quote = None;
            }
            escaped = byte == b'\\' && !escaped;
            return None;
        }
        match byte {
            b'"' | b'\'' => quote = Some(byte),
            b'(' | b'[' | b'{' => depth += 1,
            b')' | b']' | b'}' => depth -= 1,
            _ => {}
        }
        Some((at, byte, depth))
    })
}

/// How many more brackets a line opens than it closes, before any `#` comment.
pub fn balance(line: &str) -> isize {
    depths(line).take_while(|&(_, byte, _)| byte != b'#').last().map_or(0, |(_, _, depth)| depth)
}

/// For text that starts with a bracket: what is inside it, and what follows its partner.
pub fn enclosed(text: &str) -> Option<(&str, &str)> {
    if !text.starts_with(['(', '[', '{']) {
        return None;
    }
    let (end, ..) = depths(text).find(|&(_, _, depth)| depth == 0)?;
    Some((&text[1..end], &text[end + 1..]))
}

/// The text on either side of the first `separator` outside brackets and quotes.
pub fn split_once(text: &str, separator: u8) -> Option<(&str, &str)> {
    let (at, ..) = depths(text).find(|&(_, byte, depth)| byte == separator && depth == 0)?;
    Some((text[..at].trim(), text[at + 1..].trim()))
}

/// The items between commas outside brackets and quotes, trimmed, without the empty ones.
pub fn items(text: &str) -> impl Iterator<Item = &str> {
    let commas = depths(text).filter(|&(_, byte, depth)| byte == b',' && depth == 0);
    let mut start = 0;
    commas
        .map(|(at, ..)| at)
        .chain([text.len()])
        .map(move |end| text[std::mem::replace(&mut start, end + 1)..end].trim())
        .filter(|item| !item.is_empty())
}
