//! Gathers the lines of each graph into a [`Block`], keeping the lines of each process apart.
//!
//! Nothing is parsed here, so that a block that was seen before costs only its hash.

use std::collections::{BTreeMap, HashMap};
use std::hash::Hash;
use std::sync::Arc;

use xxhash_rust::xxh3::Xxh3Default;

use crate::context::{Context, Tensors, Title};
use crate::error::{Fault, Limit, excerpt};
use crate::formats::{self, Collector, Format, Step};
use crate::graph::{Graph, Kind};
use crate::text::{Line, Writer};

/// The most processes that are followed at once.
const MOST_WRITERS: usize = 1 << 14;
/// How much may wait behind an untyped graph for its guards.
const HELD_BYTES: usize = 8 << 20;
const HELD_BLOCKS: usize = 32;
/// How far apart two statements in a row may be.
const COMMENT_LINES: usize = 4;

/// The lines of one graph, and what the log says about it.
pub struct Block {
    pub format: &'static Format,
    pub file: Arc<str>,
    pub line: usize,
    pub title: Option<Title>,
    /// The class that the line above declared.
    pub class: Option<String>,
    pub hints: Arc<BTreeMap<String, i64>>,
    pub tensors: Tensors,
    /// Each line, followed by a line feed.
    pub text: String,
    numbers: Vec<usize>,
    /// The lines that are not comments. Counting them refuses a huge graph before it is parsed.
    statements: usize,
    /// The limit that a line went over. No later line is kept.
    overflow: Option<(Limit, usize)>,
    /// The first line among its own that looks like one of them, but wasn't kept.
    stray: Option<(String, usize)>,
}

impl Block {
    pub fn lines(&self) -> impl Iterator<Item = Line<'_>> {
        self.text.split('\n').zip(&self.numbers).map(|(text, &number)| Line::new(text, number))
    }

    fn push(&mut self, text: &str, number: usize) {
        if self.overflow.is_some() {
            return;
        }
        self.statements += usize::from(!text.trim_ascii_start().starts_with('#'));
        let bytes = self.text.len() + text.len() + size_of_val(&self.numbers[..]);
        let amounts = [(Limit::GraphBytes, bytes), (Limit::GraphCalls, self.statements)];
        if let Some((limit, _)) =
            amounts.into_iter().find(|(limit, amount)| *amount > limit.value())
        {
            (self.text, self.numbers) = Default::default();
            self.overflow = Some((limit, number));
            return;
        }
        self.text.push_str(text);
        self.text.push('\n');
        self.numbers.push(number);
    }

    /// Whether this is a Dynamo graph from before they had types.
    fn awaits_types(&self) -> bool {
        self.text.split('\n').next().is_some_and(|first| first.contains("_ : torch."))
    }

    /// Equal for blocks that parse to the same graphs.
    pub fn digest(&self) -> u128 {
        let mut hasher = Xxh3Default::new();
        (&self.text, &self.stray, self.overflow.map(|(_, line)| line)).hash(&mut hasher);
        // These decide whether the text counts as a graph, and of which stage.
        (self.title.as_ref().map(|title| title.kind), &self.class).hash(&mut hasher);
        if self.awaits_types() {
            self.tensors.hash(&mut hasher);
        }
        hasher.digest128()
    }

    /// What its graph is called, unless that says itself.
    pub fn name(&self) -> &str {
        let title = self.title.as_ref().map(|title| &title.name).or(self.class.as_ref());
        title.map_or(self.format.name, String::as_str)
    }

    pub fn parse(&self) -> Vec<Graph> {
        let mut graphs = match self.overflow {
            Some((limit, line)) => vec![Graph {
                kind: self.title.as_ref().and_then(|title| title.kind).unwrap_or(self.format.kind),
                problem: Some(format!("line {line}: {}", Fault::Limit(limit))),
                ..Graph::default()
            }],
            None => (self.format.parse)(self),
        };
        for graph in &mut graphs {
            graph.file = self.file.to_string();
            if graph.line == 0 {
                graph.line = self.line;
            }
            if graph.name.is_empty() {
                graph.name = self.name().to_owned();
            }
            if let Some((text, line)) = &self.stray {
                graph.problem = Some(format!("line {line}: {}", Fault::Stray(text.clone())));
            }
            self.tensors.apply(graph);
        }
        graphs
    }
}

struct Open {
    block: Block,
    collector: Box<dyn Collector>,
    /// How many lines in a row were not the block's.
    strays: usize,
    /// The first of them that looks like it.
    suspect: Option<(String, usize)>,
}

impl Open {
    fn suspect(&mut self, line: &Line) -> bool {
        let resembles = self.collector.resembles(line);
        if resembles && self.suspect.is_none() {
            self.suspect = Some((excerpt(line.code, 80), line.number));
        }
        resembles
    }

    /// The graph goes on, so any suspect line was inside it.
    fn keep(&mut self, text: &str, number: usize) {
        self.strays = 0;
        self.block.stray = self.block.stray.take().or(self.suspect.take());
        self.block.push(text, number);
    }
}

/// The state of one process's lines.
#[derive(Default)]
struct Stream {
    context: Context,
    open: Option<Open>,
    /// An untyped graph, whose guards come after the later stages, and the blocks since.
    held: Vec<Block>,
}

impl Stream {
    /// Says whether the line is part of a graph, or announces one.
    #[inline]
    fn read(&mut self, line: &Line, file: &Arc<str>, done: &mut Vec<Block>) -> bool {
        if let Some(open) = &mut self.open {
            match open.collector.step(line) {
                Step::Keep(text) => open.keep(text, line.number),
                Step::Skip => {}
                Step::Last(text) => {
                    open.keep(text, line.number);
                    self.close(done);
                }
                Step::Foreign => {
                    let is_suspect = open.suspect(line);
                    open.strays += 1;
                    if open.strays > open.block.format.patience {
                        self.close(done);
                    }
                    return self.read_outside(line, file, done) || is_suspect;
                }
            }
            return true;
        }
        self.read_outside(line, file, done)
    }

    #[inline]
    fn read_outside(&mut self, line: &Line, file: &Arc<str>, done: &mut Vec<Block>) -> bool {
        if let Some((format, collector)) = formats::opening(line) {
            self.close(done);
            let block = self.start(format, line, file);
            let open = self.open.insert(Open { block, collector, strays: 0, suspect: None });
            match open.collector.step(line) {
                Step::Keep(text) | Step::Last(text) => open.block.push(text, line.number),
                Step::Skip | Step::Foreign => {}
            }
        } else if self.context.observe(line.code) {
            self.close(done);
        } else {
            self.held.first_mut().map(|untyped| untyped.tensors.observe(line.code));
            return false;
        }
        true
    }

    fn start(&mut self, format: &'static Format, line: &Line, file: &Arc<str>) -> Block {
        let (title, class) = self.context.take_title(line);
        Block {
            format,
            file: file.clone(),
            line: line.number,
            title,
            class,
            hints: self.context.hints.clone(),
            tensors: self.context.take_tensors(),
            text: String::new(),
            numbers: Vec::new(),
            statements: 0,
            overflow: None,
            stray: None,
        }
    }

    fn close(&mut self, done: &mut Vec<Block>) {
        let Some(Open { block, .. }) = self.open.take() else { return };
        let untyped = block.awaits_types();
        let bytes: usize = self.held.iter().map(|block| block.text.len()).sum();
        let next_frame = block.title.as_ref().is_some_and(|title| title.kind == Some(Kind::Dynamo));
        if untyped || next_frame || bytes > HELD_BYTES || self.held.len() >= HELD_BLOCKS {
            done.append(&mut self.held);
        }
        if untyped || !self.held.is_empty() { self.held.push(block) } else { done.push(block) }
    }
}

/// Finds the blocks of one file.
pub struct Scanner {
    file: Arc<str>,
    streams: Vec<Stream>,
    positions: HashMap<Writer, usize>,
    /// The last line's writer, and the position of its stream.
    last: (Writer, usize),
    /// The writer of the latest line that was part of a graph.
    busy: Writer,
    pub has_graph: bool,
    /// The first of several statements in a row that are part of no graph, and the latest such line.
    pub headless: Option<usize>,
    loose: Option<usize>,
}

impl Scanner {
    /// `title` is that of a graph at the very start of the file.
    pub fn new(file: &str, title: Option<Title>) -> Self {
        let mut plain = Stream::default();
        if let Some(title) = title {
            plain.context.entitle(title);
        }
        let last = (Writer::default(), 0);
        Self {
            file: file.into(),
            streams: vec![plain],
            positions: HashMap::from([last]),
            last,
            busy: last.0,
            has_graph: false,
            headless: None,
            loose: None,
        }
    }

    /// Reads a line, and adds to `done` the blocks that it completes.
    #[inline]
    pub fn read(&mut self, writer: Writer, line: &Line, done: &mut Vec<Block>) {
        if writer != self.last.0 {
            self.switch_to(writer, done);
        }
        let stream = &mut self.streams[self.last.1];
        if !stream.read(line, &self.file, done) {
            self.note_loose(line);
        } else if stream.open.is_some() {
            (self.busy, self.has_graph, self.loose) = (writer, true, None);
        }
    }

    /// A statement outside every graph may be one whose prefix was misread, or one whose graph was missed.
    fn note_loose(&mut self, line: &Line) {
        if line.from_jit || !formats::is_statement(line.code) {
            return;
        }
        let open = self.positions.get(&self.busy).and_then(|&at| self.streams[at].open.as_mut());
        if !open.is_some_and(|open| open.suspect(line)) {
            let earlier = self
                .loose
                .replace(line.number)
                .filter(|earlier| line.number - earlier <= COMMENT_LINES);
            self.headless = self.headless.or(earlier);
        }
    }

    fn switch_to(&mut self, writer: Writer, done: &mut Vec<Block>) {
        if self.streams.len() >= MOST_WRITERS && !self.positions.contains_key(&writer) {
            self.forget_idle(done);
        }
        let position = *self.positions.entry(writer).or_insert_with(|| {
            self.streams.push(Stream::default());
            self.streams.len() - 1
        });
        self.last = (writer, position);
    }

    /// Makes room for more writers. Numbered lines of other output look like one writer each.
    fn forget_idle(&mut self, done: &mut Vec<Block>) {
        let is_busy = |stream: &Stream| stream.open.is_some() || !stream.held.is_empty();
        if self.streams.iter().filter(|stream| is_busy(stream)).count() > MOST_WRITERS / 2 {
            self.finish(done);
        }
        let mut old = std::mem::take(&mut self.streams);
        self.positions.retain(|_, position| {
            let busy = is_busy(&old[*position]);
            if busy {
                self.streams.push(std::mem::take(&mut old[*position]));
                *position = self.streams.len() - 1;
            }
            busy
        });
    }

    /// Notes a line that was too long to read. It may belong to the graph that is being gathered.
    pub fn skip_line(&mut self, number: usize) {
        if let Some(open) = &mut self.streams[self.last.1].open
            && open.strays == 0
        {
            open.block.overflow.get_or_insert((Limit::LineBytes, number));
        }
    }

    /// Adds to `done` the blocks that the end of the file completes.
    pub fn finish(&mut self, done: &mut Vec<Block>) {
        let start = done.len();
        for stream in &mut self.streams {
            stream.close(done);
            done.append(&mut stream.held);
        }
        done[start..].sort_by_key(|block| block.line);
    }
}
