//! Finds where PyTorch's text starts in a line, whatever stands before it.
//!
//! Some text is surely PyTorch's wherever it stands, such as a logger's header or the first line of
//! a graph. What precedes such an *anchor* is a *margin*. The lines that follow may have no anchor,
//! so a margin is remembered, and is taken off every line that has it with other numbers.

use std::cell::LazyCell;
use std::sync::LazyLock;

use regex::bytes::{Regex, RegexBuilder};

use super::prefix::{Prefixes, Writer};

/// How many margins are remembered, and the bytes of the longest.
const MARGINS: usize = 32;
const LONGEST: usize = 1024;

pub fn pattern(text: &str) -> Regex {
    let built = RegexBuilder::new(text).unicode(false).ignore_whitespace(true).build();
    built.expect("the patterns are constants")
}

static ANCHOR: LazyLock<Regex> = LazyLock::new(|| {
    pattern(
        r#"\[rank\d+\] | [VDIWECF]\d{4}\ \d\d:\d\d:\d\d\.\d | \[\d+/\d[\d/_!-]*\]\ (\[__|torch\.) | \[__\w+\]
        | torch\.[\w.]+:\ \[[A-Z]+\] | [A-Z]+:torch\.[\w.]+: | \[(DUMP|DEBUG|UPDATE)\ \w+\.(cpp|h):
        | \{"\w+": | ={5,}\ .*\ ===== | TRACED\ GRAPH | ExportedProgram: | create_symbol\ [su]\d
        | <eval_with_key> | ([\w./\\-]+\.py\ )?class\ [\w<>]+\(torch\.nn\.Module\):
        | def\ (forward|load_args)\( | \#\ File:\  | \bargs\ =\ \[\(\(
        | %\S+\ :\ .*=\ placeholder\[target= | opcode\ +name\ +target 
        | (placeholder|get_attr|call_(function|method|module)|output)\ \ +\w+\ \ +\S.*\ [(\[].*\{.*\}$
        | \bgraph\((%|\):) | with\ prim:: | <GRAPH_EXPORT>
        | \#\ AOT\ ID: | \#\ Graph\ fragment: | async_compile\ =\ AsyncCompile | def\ call\((self,\ )?args\):
        | void\ (AOTInductorModel::run_impl|inductor_entry_impl)\("#,
    )
});

/// A statement of a graph, with its indentation. A comment is one as a whole.
static STATEMENT: LazyLock<Regex> = LazyLock::new(|| {
    pattern(
        r#"^\s*(\#|\w+\ =\ ) | (^\s*|\ {4,})(\w+:\ "\w+[\[(] | \w+\ =\ [\w.]+[(\[] | \w+\ \S*=\ .*;\ \ \w+\ =
        | \w+\ =\ \w+$ | reader\.\w+\( | return\b | %\S+\ :\ )"#,
    )
});

/// The parts of a margin that tell processes apart, such as `node01`, `python[123]` and Slurm's `3:`.
static NAME: LazyLock<Regex> = LazyLock::new(|| {
    pattern(
        r"[A-Za-z]{2,}([-_]\w+|\[?\d+)+ | \b[A-Za-z]-\d+ | pid=\d+ | ^\s*\d+:(\s|$) | ^\[\d+,\d+\]
        | ^\s*[A-Za-z][\w.]*\s*[:|](\s|$)",
    )
});

/// An event's id in hex, which is a number like any other, and the mark that makes it a label.
static ID: LazyLock<Regex> = LazyLock::new(|| {
    pattern(&format!(r"\b[[:xdigit:]]{{{ID_DIGITS},}}(-[[:xdigit:]]+)*\b(?<label>\s*\||:\s)?"))
});
const ID_DIGITS: usize = 8;

/// A margin with `0` for each number, and a space for each run of spaces.
struct Margin {
    shape: Vec<u8>,
    /// Whether a space parts it from the text.
    is_spaced: bool,
}

fn class(byte: u8) -> u8 {
    match byte {
        b'0'..=b'9' => b'0',
        b'\t' => b' ',
        _ => byte,
    }
}

/// The class and the length of the number, the spaces or the other byte that some text starts with.
fn token(text: &[u8]) -> (u8, usize) {
    let is_id = text.get(..ID_DIGITS).is_some_and(|it| it.iter().all(u8::is_ascii_hexdigit));
    let first = if is_id { b'0' } else { class(text[0]) };
    let is_digit = |at: usize| {
        text.get(at).is_some_and(|it| it.is_ascii_digit() || (is_id && it.is_ascii_hexdigit()))
    };
    let goes_on = |&at: &usize| match first {
        b'0' => {
            is_digit(at) || ((text[at] == b'.' || (is_id && text[at] == b'-')) && is_digit(at + 1))
        }
        b' ' => class(text[at]) == b' ',
        _ => false,
    };
    (first, 1 + (1..text.len()).take_while(goes_on).count())
}

/// The process that a margin names.
fn writer_of(margin: &str) -> Writer {
    // A progress bar has a label too, which is no process's.
    if margin.contains("%|") {
        return Writer::default();
    }
    let bytes = margin.as_bytes();
    let ids = LazyCell::new(|| {
        let unlabelled = ID.captures_iter(bytes).filter(|id| id.name("label").is_none());
        unlabelled.map(|id| id.get_match().range()).collect::<Vec<_>>()
    });
    let names =
        NAME.find_iter(bytes).filter(|name| !ids.iter().any(|id| id.contains(&name.start())));
    names.fold(Writer::default(), |writer, name| writer.within(name.as_bytes().trim_ascii()))
}

impl Margin {
    fn new(text: &str) -> Margin {
        let (mut shape, mut rest) = (Vec::new(), text.trim_ascii().as_bytes());
        while !rest.is_empty() {
            let (class, length) = token(rest);
            shape.push(class);
            rest = &rest[length..];
        }
        // Spaces that come in fours are the text's own.
        let spaces = text.len() - text.trim_ascii_end().len();
        Margin { shape, is_spaced: !spaces.is_multiple_of(4) }
    }

    /// Where it ends in a line that has it.
    fn end(&self, line: &str) -> Option<usize> {
        let mut rest = line.trim_ascii_start().as_bytes();
        for &wanted in &self.shape {
            let (_, length) = rest.first().map(|_| token(rest)).filter(|it| it.0 == wanted)?;
            rest = &rest[length..];
        }
        let is_parted = rest.first().is_none_or(|&byte| class(byte) == b' ');
        (is_parted || !self.is_spaced).then(|| line.len() - rest.len())
    }
}

/// The margins of one file.
#[derive(Default)]
pub struct Margins {
    /// The latest comes first.
    known: Vec<Margin>,
    /// A margin may stand before the first line alone, as `Out[3]:` does. So its writer is that of
    /// the lines with none, and another takes its place if it doesn't come again.
    first: Option<Writer>,
    is_first_settled: bool,
    follows_plain_line: bool,
}

impl Margins {
    /// PyTorch's text in a line.
    #[inline]
    pub fn strip<'a>(&mut self, line: &'a str, prefixes: &mut Prefixes) -> &'a str {
        let line = prefixes.strip(line);
        if prefixes.is_message {
            self.follows_plain_line = true;
            return line;
        }
        let is_statement = |found: regex::bytes::Match| {
            found.start() == 0 && !line.trim_ascii_start().starts_with('#')
        };
        if line.starts_with("    ")
            && STATEMENT.find(line.as_bytes()).is_some_and(is_statement)
            && !line.contains("graph(")
        {
            self.follows_plain_line = true;
            return line;
        }
        // One string may quote all of a graph's lines.
        let is_quoted =
            |&at: &usize| line[..at].contains(['"', '\'']) && line[at..].contains("\\n");
        let anchor =
            ANCHOR.find(line.as_bytes()).map(|found| found.start()).filter(|at| !is_quoted(at));
        let before = &line[..anchor.unwrap_or(line.len())];
        let (mut end, mut writer) = self.recall(line, before.len());
        if anchor.is_some() {
            let rest = before[end..].trim_ascii();
            if rest.is_empty() {
                self.forget_marks_after(&before[..end]);
            } else if before.len() <= LONGEST {
                let new = Margin::new(before);
                // The first line had more before it than the others have.
                self.follows_plain_line |=
                    self.known.iter().any(|it| it.shape.starts_with(&new.shape));
                self.known.truncate(MARGINS - 2);
                // A quotation mark stands before the first line alone.
                let unquoted = before.trim_end_matches(['"', '\'']);
                if unquoted.len() < before.len() && !unquoted.trim_ascii().is_empty() {
                    self.known.insert(0, Margin::new(unquoted));
                }
                self.known.insert(0, new);
                (end, writer) = self.recall(line, before.len());
            } else {
                end = before.trim_ascii_end().len();
            }
        }
        if end == 0 {
            self.follows_plain_line = true;
        } else if !self.is_first(writer) {
            prefixes.writer = prefixes.writer.with(writer);
        }
        let text = prefixes.strip(&line[end..]);
        // What stands before one statement alone, such as a progress bar, ends at its indentation.
        let is_behind = anchor.is_none() && text.trim_ascii_start().contains("    ");
        let statement = is_behind.then(|| STATEMENT.find(text.as_bytes())).flatten();
        &text[statement.map_or(0, |found| found.start())..]
    }

    /// The end of the line's longest margin within `most` bytes, and the writer that the shortest names.
    fn recall(&mut self, line: &str, most: usize) -> (usize, Writer) {
        let found = self.known.iter().enumerate().filter_map(|(place, margin)| {
            margin.end(line).filter(|&end| end <= most).map(|end| (end, place))
        });
        let mut found: Vec<(usize, usize)> = found.collect();
        found.sort_unstable();
        let Some(&(end, place)) = found.last() else { return (0, Writer::default()) };
        let mut named = found.iter().map(|&(end, _)| writer_of(&line[..end]));
        let writer = named.find(|&writer| writer != Writer::default());
        self.known[..=place].rotate_right(1);
        let is_spaced = self.known[0].is_spaced && end < most;
        (end + usize::from(is_spaced), writer.unwrap_or_default())
    }

    /// A graph that isn't quoted or commented out has begun, so a `#` is its own again.
    fn forget_marks_after(&mut self, margin: &str) {
        let shape = Margin::new(margin).shape;
        let is_mark = |more: &[u8]| !more.is_empty() && !more.iter().any(u8::is_ascii_alphanumeric);
        self.known.retain(|other| !other.shape.strip_prefix(&shape[..]).is_some_and(is_mark));
    }

    fn is_first(&mut self, writer: Writer) -> bool {
        let follows_plain_line = std::mem::take(&mut self.follows_plain_line);
        if writer == Writer::default() {
            return true;
        } else if self.first == Some(writer) {
            self.is_first_settled = true;
        } else if self.first.is_none() || (follows_plain_line && !self.is_first_settled) {
            self.first = Some(writer);
        }
        self.first == Some(writer)
    }
}

/// Whether some text has anything that is surely PyTorch's.
pub fn has_anchor(text: &str) -> bool {
    ANCHOR.is_match(text.as_bytes())
}
