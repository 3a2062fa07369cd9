//! Logs read the same however they were passed around.

use std::io::{Cursor, Read, Write};

use flate2::Compression;
use flate2::write::GzEncoder;
use qfuse_logs::{Error, Graph, Reader};
use serde_json::json;

use crate::{every_log, forward, read, render};

fn each_line(text: &str, change: impl Fn(&str) -> String) -> String {
    text.lines().map(|line| change(line) + "\n").collect()
}

fn prefixed(text: &str, prefix: &str) -> String {
    each_line(text, |line| format!("{prefix}{line}"))
}

fn escaped(text: &str) -> String {
    html_escape::encode_quoted_attribute(text).into_owned()
}

fn coloured(text: &str) -> String {
    each_line(text, |line| format!("\x1b[1;32m{}\x1b[K", line.replace(" = ", "\x1b[0m = \x1b(B")))
}

fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

fn utf16(text: &str, order: fn(u16) -> [u8; 2]) -> Vec<u8> {
    text.encode_utf16().flat_map(order).collect()
}

fn windows(text: &str) -> Vec<u8> {
    utf16(&format!("\u{feff}{}", text.replace('\n', "\r\n")), u16::to_le_bytes)
}

fn numbered(text: &str, change: impl Fn(usize, &str) -> String) -> String {
    text.lines().enumerate().map(|(n, line)| change(n, line) + "\n").collect()
}

/// Hex digits that are different on each line.
fn id(line: usize, digits: usize) -> String {
    let hash = (line as u128 + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15_f39c_c060_5ced_c835);
    format!("{hash:032x}")[..digits].into()
}

fn uuid(line: usize) -> String {
    let digits = id(line, 32);
    [0..8, 8..12, 12..16, 16..20, 20..32].map(|part| &digits[part]).join("-")
}

fn record(field: &str, text: &str) -> String {
    json!({"level": "info", field: text, "time": "2 Jan 03:04:05"}).to_string()
}

fn notebook(text: &str) -> serde_json::Value {
    let lines: Vec<&str> = text.split_inclusive('\n').collect();
    let output = json!({"name": "stderr", "output_type": "stream", "text": lines});
    json!({"cells": [{"cell_type": "code", "outputs": [output], "source": ["model(x)"]}], "nbformat": 4})
}

fn with_stray_bytes(text: &str) -> Vec<u8> {
    text.as_bytes().chunks(97).flat_map(|chunk| [b"\x80\xff\xfe", chunk].concat()).collect()
}

const PREFIXES: [&str; 21] = [
    "trainer-1  | ",
    "Jan 02 03:04:05 host python[123]: ",
    "node01: ",
    "[pod/train-0/main] ",
    "12.3s 45 ",
    "Epoch 2:  50%|\u{2588}\u{2588}\u{258c}     | 5/10 [00:01<00:01,  4.20it/s, loss=0.31]",
    "# ",
    "\u{65e5}\u{5fd7} ~~ ",
    "2024-05-10T00:56:18.9971234Z ",
    "[2024-05-10T00:56:18.997Z] ",
    "2024-05-10 00:56:18,997 ",
    "00:56:18  ",
    "2024-05-10T00:56:18.997123Z 01O ",
    "test (linux)\tRun tests\t2024-05-10T00:56:18.9971234Z ",
    "[rank3]:",
    "[default0]:[rank0]: ",
    "[1,0]<stderr>:",
    " 7: ",
    "(Worker pid=42) ",
    "> > ",
    "    ",
];

/// Forms of a log that keep its line numbers.
fn wrappings(text: &str) -> Vec<(&'static str, Vec<u8>)> {
    let crlf = text.replace('\n', "\r\n");
    let all = prefixed(&coloured(&prefixed(text, "[rank0]:")), "> 2024-05-10T00:56:18Z ");
    let mut forms = vec![
        ("CRLF", crlf.into()),
        ("CR CR LF", text.replace('\n', "\r\r\n").into()),
        ("CR", text.replace('\n', "\r").into()),
        ("BOM", format!("\u{feff}{text}").into()),
        ("UTF-16 with a BOM", windows(text)),
        ("zeros first", format!("\0\0\0\0{text}").into()),
        ("big-endian UTF-16", utf16(&format!("\u{feff}{text}"), u16::to_be_bytes)),
        ("colours", coloured(text).into()),
        ("entities", escaped(text).into()),
        ("entities twice", escaped(&escaped(&prefixed(text, "> "))).into()),
        ("no-break spaces", text.replace("  ", "\u{a0} ").into()),
        ("tabs as spaces", text.replace('\t', "    ").into()),
        ("trailing spaces", each_line(text, |line| format!("{line}  ")).into()),
        ("gzip twice", gzip(&gzip(text.as_bytes()))),
        ("stray bytes", with_stray_bytes(text)),
        ("everything", gzip(&windows(&escaped(&all)))),
        ("counters", numbered(text, |n, line| format!("{}.{}s {n} {line}", n * 7, n % 10)).into()),
        ("ids", numbered(text, |n, line| format!("event={} {line}", id(n, 8))).into()),
        ("ids first", numbered(text, |n, line| format!("{} node01: {line}", id(n, 16))).into()),
        ("UUIDs", numbered(text, |n, line| format!("[{}] {line}", uuid(n))).into()),
        ("JSON lines", each_line(text, |line| record("log", &format!("{line}\n"))).into()),
        ("JSON lines with no ends", each_line(text, |line| record("any name", line)).into()),
        (
            "JSON lines of a service",
            prefixed(&each_line(text, |line| record("msg", line)), "web-1 | ").into(),
        ),
    ];
    forms.extend(PREFIXES.map(|prefix| (prefix, prefixed(text, prefix).into())));
    forms
}

#[test]
fn wrapping_changes_nothing() {
    for (name, text) in every_log() {
        let plain = read(&text);
        assert!(!plain.is_empty(), "{name}");
        for (form, bytes) in wrappings(&text) {
            assert!(read(bytes) == plain, "{name} reads differently with {form:?}");
        }
    }
}

/// What tells the graphs apart, other than their lines.
fn contents(graphs: &[Graph]) -> Vec<String> {
    let of = |graph: &Graph| format!("{:?} {} {}", graph.kind, graph.name, graph.fingerprint);
    graphs.iter().map(of).collect()
}

#[test]
fn markdown_pages_and_notebooks_change_only_line_numbers() {
    for (name, text) in every_log().into_iter().filter(|(name, _)| !name.ends_with(".html")) {
        let row = |line: &str| format!("<span id=\"L1\">{}</span>", escaped(line));
        for wrapped in [
            notebook(&text).to_string(),
            serde_json::to_string_pretty(&notebook(&text)).unwrap(),
            record("message", &text),
            prefixed(&format!("It fails:\n```python\n{text}\n```\nAny idea?"), "> "),
            format!("<html><body><pre><code>{}</code></pre></body></html>", escaped(&text)),
            format!("<pre>{}</pre>", text.lines().map(row).collect::<String>()),
        ] {
            assert_eq!(
                contents(&read(&wrapped)),
                contents(&read(&text)),
                "{name} in {wrapped:.40}"
            );
        }
    }
}

#[test]
fn interleaved_ranks_are_read_apart() {
    let logs = every_log();
    let texts = logs.iter().filter(|(name, _)| !name.ends_with(".html")).map(|(_, text)| text);
    let texts: Vec<_> = texts.collect();
    let fingerprints = |log: &str| {
        let mut all: Vec<_> = read(log).into_iter().map(|graph| graph.fingerprint).collect();
        all.sort();
        all
    };
    let labels = [
        ["[rank0]:", "[rank1]:"],
        ["node01: ", "node02: "],
        ["alpha: ", "beta: "],
        ["3f4ab92c1d0e | ", "77cd01e5a4b6 | "],
        ["8.1s w-1 | ", "8.1s w-2 | "],
        ["[pod/job-ab/main] ", "[pod/job-xy/main] "],
    ];
    for (pair, labels) in texts.windows(2).flat_map(|pair| labels.map(|labels| (pair, labels))) {
        let ranks = [prefixed(pair[0], labels[0]), prefixed(pair[1], labels[1])];
        let mut lines: Vec<_> =
            ranks.iter().flat_map(|log| log.split_inclusive('\n').enumerate()).collect();
        lines.sort_by_key(|&(number, _)| number);
        let mixed: String = lines.into_iter().map(|(_, line)| line).collect();
        assert_eq!(fingerprints(&mixed), fingerprints(&ranks.concat()), "{labels:?}");
    }
}

#[test]
fn a_progress_bar_may_precede_a_graph_or_interrupt_it() {
    let text = forward("f32[2]", "a = x.abs()\ny = a.neg();  a = None");
    assert_eq!(read(prefixed(&text, " 50%|#####     | 5/10\r"))[0].calls, read(text)[0].calls);
}

#[test]
fn a_progress_bar_before_any_one_line_loses_nothing() {
    const BAR: &str = "fine-tune:  50%|#####     | 5/10 [00:01<00:01,  4.20it/s]";
    let plain =
        forward("f32[2]", "b = x\na = b.abs()\nclamp_ = a.clamp_(0, 1)\ny = a.neg();  a = None");
    let logged = prefixed(&plain, "V1225 05:14:00.044000 5239 file.py:3279] [0/0] [__graph_code] ");
    for text in [prefixed(&logged, "node01: "), prefixed(&plain, "node01: "), logged, plain] {
        for barred in 0..text.lines().count() {
            let log = numbered(&text, |n, line| {
                let (host, rest) = line.split_at(if line.starts_with("node") { 8 } else { 0 });
                format!("{host}{}{rest}", if n == barred { BAR } else { "" })
            });
            assert_eq!(read(&log), read(&text), "{log}");
        }
    }
}

#[test]
fn a_line_of_a_graph_that_cannot_be_placed_is_reported() {
    let text =
        forward("f32[2]", "a = x.abs()\nclamp_ = a.clamp_(0, 1);  clamp_ = None\ny = a.neg()");
    let unindented = text.replace("        clamp_", "saved!clamp_");
    let of_another_rank =
        prefixed(&text, "[rank0]:").replace("0]:        clamp_", "7]:        clamp_");
    for log in [unindented, of_another_rank] {
        let problem = read(log).remove(0).problem.unwrap();
        assert!(
            problem.starts_with("line 4: cannot tell") && problem.contains("clamp_"),
            "{problem}"
        );
    }
}

#[test]
fn a_graph_that_has_lost_its_first_line_is_warned_of() {
    let text = forward("f32[2]", "a = x.abs();  x = None\ny = a.neg();  a = None");
    let mut reader = Reader::from_text(&text.replace("forward", "for"));
    assert!(reader.next().is_none());
    assert!(matches!(reader.warnings(), [warning] if warning.contains("line 3 is in a graph")));
}

#[test]
fn json_records_are_joined_only_where_a_long_line_was_cut() {
    let text = forward("f32[2]", &format!("y = x.f([{}])", "1, ".repeat(3000)));
    let pieces = text.split_inclusive('\n').flat_map(|line| line.as_bytes().chunks(4096));
    let cut: String = pieces.map(|it| record("log", str::from_utf8(it).unwrap()) + "\n").collect();
    assert_eq!(contents(&read(cut)), contents(&read(&text)));
    let short = forward("f32[2]", "y = x.abs()");
    let messages = [&text[..]].into_iter().chain(short.lines()).map(|it| record("log", it) + "\n");
    let log = messages.collect::<String>().replace("info", "\\udc80");
    assert_eq!(contents(&read(log)), contents(&read(text + &short)));
}

#[test]
fn lines_that_are_repeated_or_cut_short_are_reported() {
    let line = "add_ = torch.ops.aten.add_.Tensor(a, 1)";
    let problem = |lines: String| {
        read(forward("f32[2]", &format!("a = x.abs()\n{lines}\ny = a.neg()"))).remove(0).problem
    };
    assert_eq!(problem(line.into()), None);
    assert!(problem(format!("{line}\n{line}")).unwrap().contains("defined twice"));
    for end in 1..line.len() {
        assert!(problem(line[..end].into()).is_some(), "{}", &line[..end]);
    }
}

#[test]
fn markup_in_a_plain_log_is_text() {
    let graph = &read(forward("f32[2]", "y = x.f('<b>a & b</b>')"))[0];
    assert!(render::graph(graph).contains("<b>a & b</b>"));
}

/// A pipe that gives three bytes at a time.
struct Trickle(Cursor<Vec<u8>>);

impl Read for Trickle {
    fn read(&mut self, buffer: &mut [u8]) -> std::io::Result<usize> {
        (&mut self.0).take(3).read(buffer)
    }
}

#[test]
fn characters_may_be_split_between_reads() {
    let text = "-\r\n".repeat(2000) + &forward("f32[2]", "y = x.f('\u{3b1}\u{1f600}')");
    for bytes in [text.clone().into_bytes(), utf16(&format!("\u{feff}{text}"), u16::to_le_bytes)] {
        let reader = Reader::from_bytes("log", Trickle(Cursor::new(bytes)));
        assert_eq!(reader.map(Result::unwrap).collect::<Vec<_>>(), read(&text));
    }
}

#[test]
fn a_truncated_gzip_gives_what_it_holds_and_a_warning() {
    let text: String = (0..2000).map(|n| forward("f32[2]", &format!("y = x + {n}"))).collect();
    let mut bytes = gzip(text.as_bytes());
    bytes.truncate(bytes.len() / 2);
    let mut reader = Reader::from_bytes("log", Cursor::new(bytes));
    assert!((500..2000).contains(&reader.by_ref().filter(Result::is_ok).count()));
    assert!(matches!(reader.warnings(), [warning] if warning.contains("truncated")));
}

#[test]
fn unreadable_input_is_an_error() {
    let first =
        |bytes: &'static [u8]| Reader::from_bytes("log", bytes).next().unwrap().unwrap_err();
    assert!(matches!(first(b"\x1f\x8bnot gzip at all"), Error::Unreadable { .. }));
    assert!(matches!(first(b"PK\x03\x04"), Error::Packed { packing: "zip", .. }));
    assert!(matches!(first(b"d\0e\0f\0 \0"), Error::NotText { .. }));
    let missing = Reader::open("no/such.log").err().unwrap();
    assert!(missing.to_string().starts_with("cannot read no/such.log: "));
}

#[test]
fn an_endless_log_can_be_interrupted() {
    let mut asked = 0;
    let stopped = Reader::from_bytes("log", std::io::repeat(b'\n')).next_while(|| {
        asked += 1;
        asked < 5
    });
    assert!(matches!(stopped, Err(Error::Interrupted)));
}
