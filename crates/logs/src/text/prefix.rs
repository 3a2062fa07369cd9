//! Strips what loggers, launchers, CI systems and Markdown put before a line, in any order.
//!
//! Every line of a log passes through here, so the first byte chooses which prefixes are tried.

use xxhash_rust::xxh3::xxh3_64_with_seed;

/// Which process wrote a line, as far as its prefixes tell.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Writer(u64);

/// What the prefixes of a line have said.
#[derive(Clone, Copy, Default)]
pub struct Prefixes {
    pub writer: Writer,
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

fn dotted_name(text: &str) -> (&str, &str) {
    span(text, |byte| byte.is_ascii_alphanumeric() || byte == b'_' || byte == b'.')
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

/// `2024-05-10T00:56:18.997Z`, or its date or its time alone.
fn after_time(text: &str) -> Option<&str> {
    let date = after_shape(text, "####-##-##").or_else(|| after_shape(text, "####/##/##"));
    let clock = date.map_or(Some(text), |rest| rest.strip_prefix(['T', ' ', '_']))?;
    let rest = after_shape(clock, "##:##:##")?;
    let rest = rest.strip_prefix(['.', ',']).and_then(digits).map_or(rest, |(_, rest)| rest);
    let offset = rest.strip_prefix(['+', '-']);
    let zone = offset.and_then(|zone| after_shape(zone, "##:##").or(after_shape(zone, "####")));
    Some(zone.or(rest.strip_prefix('Z')).unwrap_or(rest))
}

/// `DEBUG:torch._inductor.graph:`, as Python's logging writes by default.
fn after_level(text: &str) -> Option<&str> {
    let (level, rest) = span(text, |byte| byte.is_ascii_uppercase());
    let (logger, rest) = dotted_name(rest.strip_prefix(':').filter(|_| is_level(level))?);
    rest.strip_prefix(':').filter(|_| !logger.is_empty())
}

/// `torch._dynamo.output_graph: [DEBUG] `, as PyTorch wrote in 2023.
fn after_logger(text: &str) -> Option<&str> {
    let (_, rest) = dotted_name(text.strip_prefix("torch.")?);
    let (level, rest) = until(rest.strip_prefix(": [")?, b']')?;
    is_level(level).then(|| after_space(rest))
}

/// `job<tab>step<tab>2024-05-10T00:56:18Z `, as GitHub's command line prints a run's log.
fn after_job(text: &str) -> Option<&str> {
    let (_, rest) = until(until(text, b'\t')?.1, b'\t')?;
    after_time(rest).map(after_space)
}

impl Prefixes {
    /// The text after its prefixes.
    #[inline]
    pub fn strip<'a>(&mut self, mut text: &'a str) -> &'a str {
        while let Some(rest) = self.strip_one(text) {
            text = rest;
        }
        text
    }

    fn written_by(&mut self, label: &str) {
        self.writer = Writer(xxh3_64_with_seed(label.as_bytes(), self.writer.0));
    }

    #[inline]
    fn strip_one<'a>(&mut self, line: &'a str) -> Option<&'a str> {
        let text = line.trim_ascii_start();
        let rest = match text.as_bytes().first()? {
            b'>' => Some(after_space(&text[1..])),
            b'[' => self.after_bracketed(text),
            b'(' => self.after_worker(text),
            b'0'..=b'9' => after_time(text).map(after_space).or_else(|| self.after_task(text)),
            b'V' | b'D' | b'I' | b'W' | b'E' | b'C' | b'F' => {
                self.after_glog(text).or_else(|| after_level(text))
            }
            b't' => after_logger(text),
            _ => None,
        };
        rest.or_else(|| if text.len() == line.len() { after_job(text) } else { None })
    }

    /// `V1225 05:14:00.044000 5239 file.py:3279] `
    fn after_glog<'a>(&mut self, text: &'a str) -> Option<&'a str> {
        let (_, rest) = digits(after_shape(&text[1..], "#### ##:##:##.")?)?;
        let (process, rest) = digits(rest.trim_ascii_start())?;
        let rest = after_space(&rest[memchr::memchr(b']', rest.as_bytes())? + 1..]);
        // The payload of a TORCH_TRACE record has no prefix, and must stay with its header.
        if !rest.starts_with("{\"") && !rest.starts_with("{&") {
            self.written_by(process);
        }
        Some(rest)
    }

    /// Slurm's `3: `, or the `00O ` that follows GitLab's timestamp.
    fn after_task<'a>(&mut self, text: &'a str) -> Option<&'a str> {
        let (task, rest) = digits(text)?;
        if let Some(rest) = rest.strip_prefix(['O', 'E']).filter(|_| task.len() == 2) {
            return rest.strip_prefix([' ', '+']);
        }
        let rest = rest.strip_prefix(": ")?;
        self.written_by(task);
        Some(rest)
    }

    /// `(Worker pid=123) `, from Ray and vLLM.
    fn after_worker<'a>(&mut self, text: &'a str) -> Option<&'a str> {
        let (label, rest) = until(text, b')').filter(|(label, _)| label.contains("pid="))?;
        self.written_by(label);
        Some(after_space(rest))
    }

    fn after_bracketed<'a>(&mut self, text: &'a str) -> Option<&'a str> {
        let (label, rest) = until(&text[1..], b']')?;
        let is_compile_id = |byte: u8| byte.is_ascii_digit() || b"/_!-".contains(&byte);
        if label.starts_with("__")
            || (label.bytes().all(is_compile_id) && label.contains('/'))
            || after_time(label).is_some()
            || is_level(label)
        {
            return Some(after_space(rest));
        }
        if ["DUMP ", "DEBUG ", "UPDATE "].iter().any(|level| label.starts_with(level)) {
            self.from_jit = label.contains(".cpp:") || label.contains(".h:");
            return Some(after_space(rest));
        }
        // `[rank0]:` from PyTorch, `[default0]:` from torchrun and `[1,0]<stdout>:` from MPI.
        let rest = rest.strip_prefix("<stdout>").or(rest.strip_prefix("<stderr>")).unwrap_or(rest);
        let rest = rest.strip_prefix(':').or(label.starts_with("rank").then_some(rest))?;
        label.ends_with(|c: char| c.is_ascii_digit()).then(|| {
            self.written_by(label);
            rest
        })
    }
}
