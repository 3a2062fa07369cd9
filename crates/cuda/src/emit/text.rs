//! Indented C text, and the helpers that it needs from the prelude.

use std::fmt::Display;

const PRELUDE: &str = include_str!("prelude.cuh");

pub struct Text {
    text: String,
    depth: usize,
}

impl Text {
    pub fn new(depth: usize) -> Text {
        Text { text: String::new(), depth }
    }

    pub fn line(&mut self, line: impl Display) {
        self.text += &format!("{}{line}\n", "    ".repeat(self.depth));
    }

    /// Opens a block after `head`, which is empty or ends in a space.
    pub fn open(&mut self, head: impl Display) {
        self.line(format_args!("{head}{{"));
        self.depth += 1;
    }

    pub fn otherwise(&mut self) {
        self.close_with("} else {");
        self.depth += 1;
    }

    pub fn close(&mut self) {
        self.close_with("}");
    }

    pub fn close_with(&mut self, end: &str) {
        self.depth -= 1;
        self.line(end);
    }

    pub fn finish(self) -> String {
        self.text
    }
}

/// A product, without needless factors and brackets.
pub fn times(term: &str, factor: impl Display) -> String {
    match factor.to_string() {
        factor if factor == "1" || term == "0" => term.into(),
        factor if term.contains(['+', '-']) => format!("({term}) * {factor}"),
        factor => format!("{term} * {factor}"),
    }
}

/// The head of a statement that runs only if all these hold.
pub fn guard(tests: &[String]) -> String {
    if tests.is_empty() { String::new() } else { format!("if ({}) ", tests.join(" && ")) }
}

/// A sum, without terms of 0.
pub fn sum(terms: impl IntoIterator<Item = String>) -> String {
    terms
        .into_iter()
        .filter(|term| term != "0")
        .reduce(|sum, term| format!("{sum} + {term}"))
        .unwrap_or_else(|| "0".into())
}

/// The name that a paragraph of the prelude defines: the word before its first bracket.
fn defined(paragraph: &str) -> Option<&str> {
    let head = paragraph.lines().filter(|line| !line.starts_with("//")).find(|line| {
        line.contains("__device__") || line.starts_with("#define") || line.contains("struct")
    })?;
    let end = if head.contains("struct") { head.find(" {")? } else { head.find('(')? };
    head[..end].rsplit(' ').next()
}

/// The paragraphs that `function` uses, directly or through others.
pub fn prelude_for(function: &str) -> String {
    let mut used = String::new();
    for paragraph in PRELUDE.trim_end().rsplit("\n\n") {
        let calls = |name: &str, text: &str| {
            ["(", "<"].iter().any(|bracket| text.contains(&format!("{name}{bracket}")))
        };
        if defined(paragraph).is_some_and(|name| calls(name, function) || calls(name, &used)) {
            used = format!("{paragraph}\n\n{used}");
        }
    }
    used
}
