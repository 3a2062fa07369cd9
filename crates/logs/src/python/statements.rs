//! Joins lines into statements, and screens each before it is parsed.
//!
//! Walking or dropping a syntax tree recurses, so the screen bounds the tree's depth from the
//! text. It refuses the constructs whose depth it can't see, none of which FX prints.

use ruff_python_ast::{Expr, Stmt};

use super::types::abbreviated_dtype;
use crate::brackets;
use crate::error::{Fault, Limit};
use crate::text::Line;

/// Python between two line breaks outside brackets, or a comment on a line of its own.
pub struct Statement<'a> {
    /// Its first line.
    pub line: Line<'a>,
    /// Its text on one line, without comments.
    pub code: String,
    /// The comment on its last line, after the `#`.
    pub comment: &'a str,
    /// Whether no line follows it.
    pub is_last: bool,
    fault: Option<Fault>,
}

/// A bound on the depth of the tree inside one pair of brackets.
#[derive(Clone, Copy, Default)]
struct Level {
    /// The operators of the current item.
    operators: usize,
    /// The deepest brackets in the current item.
    inner: usize,
    /// The deepest item before it.
    earlier: usize,
}

impl Level {
    fn depth(self) -> usize {
        self.earlier.max(self.operators + self.inner)
    }
}

#[derive(Default)]
struct Screen {
    level: Level,
    outer: Vec<Level>,
    items: usize,
    code: String,
}

fn construct(keyword: &str) -> Option<&'static str> {
    Some(match keyword {
        "import" | "from" => "an import",
        "for" | "while" => "a loop",
        "if" | "elif" | "else" => "a condition",
        "lambda" => "a lambda",
        "with" => "a `with` block",
        "try" | "except" | "finally" | "raise" => "exception handling",
        "class" => "a class",
        "yield" | "await" | "async" => "a coroutine",
        _ => return None,
    })
}

/// The length of the string that `text` starts with.
fn string_length(text: &str) -> Result<usize, Fault> {
    let bytes = text.as_bytes();
    if bytes.starts_with(&[bytes[0]; 3]) {
        return Err(Fault::unsupported("a triple-quoted string"));
    }
    let mut at = 1;
    while let Some(found) = bytes.get(at..).and_then(|rest| memchr::memchr2(bytes[0], b'\\', rest))
    {
        if bytes[at + found] != b'\\' {
            return Ok(at + found + 1);
        }
        at += found + 2;
    }
    Err(Fault::syntax(text))
}

impl Screen {
    /// Adds a line to the statement, and gives its comment.
    fn add<'a>(&mut self, line: &'a str) -> Result<&'a str, Fault> {
        let mut rest = line;
        while let Some(&byte) = rest.as_bytes().first() {
            let length = match byte {
                b'#' => return Ok(rest[1..].trim()),
                b'"' | b'\'' => string_length(rest)?,
                _ if byte.is_ascii_alphanumeric() || byte == b'_' || !byte.is_ascii() => {
                    rest = self.word(rest)?;
                    continue;
                }
                _ => self.punctuation(byte).map(|()| 1)?,
            };
            self.code.push_str(&rest[..length]);
            rest = &rest[length..];
        }
        Ok("")
    }

    /// Adds the word that `text` starts with, and gives what follows.
    fn word<'a>(&mut self, text: &'a str) -> Result<&'a str, Fault> {
        let ends = |byte: u8| byte.is_ascii() && !byte.is_ascii_alphanumeric() && byte != b'_';
        let (word, rest) = text.split_at(text.bytes().position(ends).unwrap_or(text.len()));
        if rest.starts_with(['"', '\'']) && word.contains(['f', 'F', 't', 'T']) {
            return Err(Fault::unsupported("an f-string"));
        }
        if let Some(what) = construct(word) {
            return Err(Fault::unsupported(what));
        }
        // In 2023 annotations had no quotes, and `f32[]` is not Python.
        if self.code.ends_with(": ")
            && (word == "Sym" || abbreviated_dtype(word).is_some())
            && let Some((inside, after)) = brackets::enclosed(rest)
            && !inside.contains(['"', '\'', '\\'])
        {
            self.code.extend(["\"", &text[..text.len() - after.len()], "\""]);
            return Ok(after);
        }
        // A keyword may also follow a number without a space, as in `1if`.
        let after_number = word.starts_with(|c: char| c.is_ascii_digit() || !c.is_ascii());
        if after_number && ["if", "else", "for", "lambda"].iter().any(|tail| word.ends_with(tail)) {
            return Err(Fault::syntax(word));
        }
        if matches!(word, "not" | "and" | "or" | "in" | "is" | "def") || !word.is_ascii() {
            self.punctuation(b'+')?;
        }
        self.code.push_str(word);
        Ok(rest)
    }

    fn punctuation(&mut self, byte: u8) -> Result<(), Fault> {
        match byte {
            b' ' | b'\t' => return Ok(()),
            b'=' => self.items += 1,
            b',' | b';' => {
                self.level = Level { earlier: self.level.depth(), ..Level::default() };
                self.items += 1;
            }
            b'(' | b'[' | b'{' => self.outer.push(std::mem::take(&mut self.level)),
            b')' | b']' | b'}' => {
                let inside = self.level.depth();
                self.level = self.outer.pop().ok_or_else(|| Fault::syntax(&self.code))?;
                self.level.inner = self.level.inner.max(inside);
                self.level.operators += 1;
            }
            _ => self.level.operators += 1,
        }
        Limit::StatementItems.check(self.items)?;
        Limit::Nesting.check(self.outer.len() + self.level.depth())
    }
}

/// The statements of `lines`.
pub fn statements<'a>(
    lines: impl Iterator<Item = Line<'a>>,
) -> impl Iterator<Item = Statement<'a>> {
    let mut lines = lines.peekable();
    std::iter::from_fn(move || {
        let first = lines.next()?;
        let mut screen = Screen::default();
        let mut added = screen.add(first.code);
        while added.is_ok() && !screen.outer.is_empty() {
            // What a bracket holds is indented, so a line that isn't shows this one to be broken.
            let continues = |next: &Line| {
                next.indent() > first.indent() || next.code.starts_with([')', ']', '}'])
            };
            screen.code.push(' ');
            added = match lines.next_if(continues) {
                Some(next) => screen.add(next.code),
                None => Err(Fault::syntax(first.code)),
            };
        }
        Some(Statement {
            line: first,
            code: screen.code,
            comment: added.clone().unwrap_or_default(),
            is_last: lines.peek().is_none(),
            fault: added.err(),
        })
    })
}

impl Statement<'_> {
    /// The parts between semicolons, whose ranges refer to `code`. A `def` is given an empty body.
    pub fn parse(&self) -> Result<Vec<Stmt>, Fault> {
        if let Some(fault) = &self.fault {
            return Err(fault.clone());
        }
        let parsed = if self.code.starts_with("def ") {
            ruff_python_parser::parse_module(&format!("{} pass", self.code))
        } else {
            ruff_python_parser::parse_module(&self.code)
        };
        let parsed = parsed.map_err(|_| Fault::syntax(self.line.code))?;
        Ok(parsed.into_suite().into_iter().collect())
    }

    /// Whether it is only a comment.
    pub fn is_comment(&self) -> bool {
        self.line.code.starts_with('#')
    }
}

/// The statement that is the whole of one line.
pub fn parse_line<'a>(line: Line<'a>) -> Option<(Stmt, Statement<'a>)> {
    let statement = statements(std::iter::once(line)).next()?;
    Some((statement.parse().ok()?.into_iter().next()?, statement))
}

/// An expression, and the text that its ranges refer to.
pub fn parse_expression(text: &str) -> Result<(Expr, String), Fault> {
    let mut screen = Screen::default();
    screen.add(text.trim())?;
    if !screen.outer.is_empty() {
        return Err(Fault::syntax(text));
    }
    let parsed = ruff_python_parser::parse_expression(&screen.code);
    Ok((parsed.map_err(|_| Fault::syntax(text))?.into_expr(), screen.code))
}
