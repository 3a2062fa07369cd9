//! Writes a scheduled kernel as CUDA C with no headers.
//!
//! A value is an array over the positions that a thread holds of its axes, and every loop over
//! them is unrolled, so all of it lives in registers. Large extents and strides are parameters.

mod cluster;
mod compute;
mod constants;
mod fold;
mod loops;
mod memory;
mod ops;
mod positions;
mod quotient;
mod reduce;
mod root;
mod slots;
mod stage;
mod text;
mod timing;

use qfuse_ir::{Graph, Library, Op};
use qfuse_plan::{Axis, AxisSet, Buffer, Expr, Kernel, Section, Sink, ValueId};

use crate::driver::Shape;
use crate::schedule::{Schedule, Split, schedule};
use crate::select::{Form, Lane, Selector, Term};
use crate::staging::{SHARED, Stage};
use crate::streams::{Stream, Transfer};
use crate::{Architecture, Error, driver};
use text::Text;

/// What a launch passes for a parameter.
#[derive(Clone, Debug)]
pub enum Parameter {
    /// A buffer's address plus an offset.
    Address(Buffer, i64),
    /// The element of this size in a host buffer.
    HostValue(Buffer, i64),
    /// The keys of Philox's rounds, for the one in a host buffer.
    RoundKeys(Buffer),
    Number(i64),
    /// The bytes of a list of numbers.
    List(Box<[u8]>),
}

/// A kernel as CUDA C, and how it is launched.
pub struct Source {
    pub(crate) text: String,
    pub(crate) parameters: Vec<Parameter>,
    pub(crate) shape: Shape,
    /// How its schedule was chosen.
    remark: String,
}

impl Source {
    /// The CUDA C, after some lines on how it is launched and why.
    pub fn listing(&self) -> String {
        let Shape { grid, threads, cluster, .. } = self.shape;
        let together =
            if cluster > 1 { format!(", in clusters of {cluster}") } else { String::new() };
        format!(
            "// Launched as {grid:?} blocks of {threads} threads{together}.\n// {}\n{}",
            self.remark, self.text
        )
    }
}

/// How a kernel stands to its neighbours in a plan.
#[derive(Clone, Copy)]
pub struct Turn {
    /// It may run beside the kernel before it, and need only end after that one.
    pub is_independent: bool,
    pub has_next: bool,
}

/// A section, and a phase in it.
type When = (Section, u32);

struct Emitter<'a> {
    graph: &'a Graph,
    kernel: &'a Kernel,
    splits: &'a [Split],
    /// The axis along which the blocks of a cluster share a tile.
    cluster: Option<Axis>,
    /// Whether the others may still be reading this block's results.
    is_read_by_cluster: bool,
    /// The shared memory that those results take.
    exchanged_bytes: i64,
    selector: Selector<'a>,
    /// How each value is computed, or `None` if those that use it have taken it in.
    forms: &'a [Option<Form>],
    /// The values that each value's form reads, and then those that the effects read.
    inputs: Vec<Vec<ValueId>>,
    /// The values that each stream's store reads, and whether it has been made.
    stored_inputs: Vec<Vec<ValueId>>,
    is_stored: Vec<bool>,
    /// The most divisions on a path from memory to each value.
    depths: Vec<u32>,
    stages: &'a [Stage],
    /// How each stream is moved.
    transfers: &'a [Transfer],
    /// The C type of positions and offsets.
    index: &'static str,
    /// The declaration of each parameter.
    parameters: Vec<(String, Parameter)>,
    /// The values that live only inside the loop that computes them, and so are no arrays.
    local: Vec<bool>,
    /// The constants that are parameters.
    passed: Vec<ValueId>,
    /// When each value is computed.
    times: Vec<When>,
    /// When the block last waited for its loads.
    waited: Option<When>,
    /// The shared memory that reductions take, and that folds take.
    shared_bytes: i64,
    folding_bytes: i64,
    /// The part of the first that some thread may still be reading.
    offered_bytes: i64,
    out: Text,
}

pub fn emit(
    graph: &Graph,
    kernel: &Kernel,
    streams: &[Stream],
    turn: Turn,
    architecture: Architecture,
) -> Result<Source, Error> {
    for value in &kernel.values {
        if let Expr::Apply(op @ Op::Library(library, _), _) = value.expr
            && library != Library::Intrinsic
        {
            return Err(Error::Function(op));
        }
    }
    let Schedule { ref splits, cluster, ref stages, least_blocks, remark } =
        schedule(kernel, streams)?;
    let transfer = |(number, stream): (usize, &Stream)| {
        let stage = stages.iter().find(|stage| stage.group.members.contains(&number));
        stream.transfer(
            splits,
            stage.map(|stage| stage.footprint.align(&stage.group, stream, splits)),
        )
    };
    let transfers: &Vec<Transfer> = &streams.iter().enumerate().map(transfer).collect();
    let selector = Selector::new(kernel, splits, architecture);
    let stored_inputs = |(stream, transfer): (&Stream, &Transfer)| match transfer.word_vector() {
        _ if !stream.is_written() => Vec::new(),
        Some(vector) => {
            let words = selector.words(stream, vector);
            words.iter().flat_map(Term::inputs).chain(stream.row.map(|row| row.position)).collect()
        }
        None => stream.operands().collect(),
    };
    let stored_inputs: Vec<Vec<ValueId>> =
        streams.iter().zip(transfers).map(stored_inputs).collect();
    let (forms, inputs) = select(kernel, &selector, &stored_inputs);
    let padded: Vec<i64> = splits.iter().map(|split| split.blocks * split.span()).collect();
    let furthest =
        streams.iter().map(|stream| stream.reach(&padded)).chain(padded.iter().copied()).max();
    let index = if furthest.unwrap_or(0) < i32::MAX as i64 - 16 { "int" } else { "long long" };
    let local = vec![false; kernel.values.len()];
    let mut e = Emitter {
        graph,
        kernel,
        splits,
        cluster,
        is_read_by_cluster: false,
        exchanged_bytes: 0,
        selector,
        forms: &forms,
        inputs,
        stored_inputs,
        is_stored: vec![false; streams.len()],
        depths: quotient::depths(kernel),
        stages,
        transfers,
        index,
        parameters: Vec::new(),
        local,
        passed: Vec::new(),
        times: timing::times(kernel),
        waited: None,
        shared_bytes: 0,
        folding_bytes: 0,
        offered_bytes: 0,
        out: Text::new(1),
    };
    let grid = e.find_block()?;
    let waits = architecture >= Architecture::HOPPER;
    if waits && !turn.is_independent {
        e.out.line("await_turn();");
    }
    if waits && turn.has_next {
        e.out.line("release_next();");
    }
    e.pass_constants();
    e.body(streams);
    e.await_readers();
    if waits && turn.is_independent {
        e.out.line("await_turn();");
    }

    let staged: i64 = stages.iter().map(|stage| stage.footprint.bytes()).sum();
    if staged + e.shared_bytes + e.exchanged_bytes > SHARED {
        return Err(Error::Cluster);
    }

    let threads = e.threads();
    let declarations: Vec<&str> =
        e.parameters.iter().map(|parameter| parameter.0.as_str()).collect();
    let mut shared = if e.shared_bytes > 0 {
        format!("    __shared__ long long shared[{}];\n", e.shared_bytes / 8)
    } else {
        String::new()
    };
    if e.folding_bytes > 0 {
        shared += "    extern __shared__ __align__(16) char folding[];\n";
    }
    let bounds =
        if least_blocks > 1 { format!("{threads}, {least_blocks}") } else { threads.to_string() };
    let function = format!(
        "extern \"C\" __global__ void __launch_bounds__({bounds}) {}(\n    {}\n) {{\n{shared}{}}}\n",
        driver::ENTRY.to_string_lossy(),
        declarations.join(",\n    "),
        e.out.finish(),
    );
    let text = format!("// For sm_{}.\n{}{function}", architecture.0, text::prelude_for(&function));
    Ok(Source {
        text,
        remark,
        parameters: e.parameters.into_iter().map(|parameter| parameter.1).collect(),
        shape: Shape {
            grid,
            threads: threads as u32,
            cluster: cluster.map_or(1, |axis| splits[axis].blocks as u32),
            shared_bytes: e.folding_bytes as u32,
            waits,
        },
    })
}

/// Chooses a form for each value that is needed, starting from the effects.
fn select(
    kernel: &Kernel,
    selector: &Selector,
    stored: &[Vec<ValueId>],
) -> (Vec<Option<Form>>, Vec<Vec<ValueId>>) {
    let checked = kernel.effects.iter().filter(|effect| effect.access().is_none());
    let mut inputs = vec![Vec::new(); kernel.values.len()];
    let mut forms: Vec<Option<Form>> = kernel.values.iter().map(|_| None).collect();
    let mut waiting: Vec<ValueId> =
        stored.iter().flatten().copied().chain(checked.map(|effect| effect.value)).collect();
    inputs.push(waiting.clone());
    while let Some(id) = waiting.pop() {
        if forms[id.index()].is_none() {
            let form = forms[id.index()].insert(selector.form(id));
            inputs[id.index()] = selector.inputs(id, form);
            waiting.extend(&inputs[id.index()]);
        }
    }
    (forms, inputs)
}

impl Emitter<'_> {
    fn body(&mut self, streams: &[Stream]) {
        let kernel = self.kernel;
        for (number, stage) in self.stages.iter().enumerate() {
            let bytes = stage.footprint.bytes();
            self.out.line(format!("__shared__ __align__(16) char stage{number}[{bytes}];"));
        }
        self.hold_lists();
        self.copy_stages(false);
        for section in 0..=2 * kernel.loops().len() {
            kernel.steps_of(section).into_iter().for_each(|axis| self.open_loop(axis));
            self.section(section, streams);
            kernel.steps_of(section).into_iter().for_each(|axis| self.close_loop(axis));
        }
        self.copy_stages(true);
    }

    /// Moves the stages that are written, or those that are read, with a barrier between that and the threads' use.
    fn copy_stages(&mut self, written: bool) {
        let stages =
            self.stages.iter().enumerate().filter(|entry| entry.1.group.is_written == written);
        let barrier = stages.clone().next().map(|_| "__syncthreads();");
        barrier.filter(|_| written).into_iter().for_each(|line| self.out.line(line));
        stages.for_each(|(number, stage)| self.copy_stage(number, stage));
        barrier.filter(|_| !written).into_iter().for_each(|line| self.out.line(line));
    }

    fn when(&self, id: ValueId) -> When {
        self.times[id.index()]
    }

    /// Whether a value is computed then. One whose bits no store takes is never computed.
    fn is_due(&self, id: ValueId, when: When) -> bool {
        self.when(id) == when && self.forms[id.index()].is_some()
    }

    fn section(&mut self, section: Section, streams: &[Stream]) {
        let kernel = self.kernel;
        let times = (0..=kernel.values.iter().map(|value| value.phase).max().unwrap_or(0))
            .map(|phase| (section, phase));
        let reductions: Vec<ValueId> =
            times.clone().flat_map(|when| self.reductions(when)).collect();
        reductions.into_iter().for_each(|id| self.start_reduction(id));
        let mut trips = self.open_trips();
        for when in times {
            self.finish_reductions(&self.reductions(when));
            self.folds(when);
            for (number, stream) in streams.iter().enumerate() {
                let first = stream.values.iter().map(|&id| self.when(id)).min();
                if !stream.is_written() && stream.row.is_none() && first == Some(when) {
                    self.load(number, stream);
                }
            }
            self.compute(when, streams);
            self.stores(when, streams, &[]);
            for effect in &kernel.effects {
                if let Sink::Check(position) = effect.sink
                    && self.when(effect.value) == when
                {
                    self.check(effect.value, position);
                }
            }
            (0..std::mem::take(&mut trips)).for_each(|_| self.out.close());
        }
    }

    /// Makes the stores that need nothing which is `waiting` to be computed. One over what the kernel
    /// reads waits until the whole block has loaded that.
    fn stores(&mut self, when: When, streams: &[Stream], waiting: &[ValueId]) {
        for (number, stream) in streams.iter().enumerate().filter(|entry| entry.1.is_written()) {
            let may_be_early = self.stored_inputs[number].iter().all(|id| !waiting.contains(id))
                && !self.kernel.writes_inputs();
            if self.is_stored[number] || !(waiting.is_empty() || may_be_early) {
                continue;
            }
            let outside_loops = |when: When| if when.0 % 2 == 1 { (when.0 + 1, 0) } else { when };
            let last =
                |stream: &Stream| stream.operands().map(|id| outside_loops(self.when(id))).max();
            let read = streams
                .iter()
                .filter(|other| !other.is_written() && other.access.buffer == stream.access.buffer);
            let loaded = read.filter_map(last).max();
            if loaded.max(last(stream)) == Some(when) {
                if loaded > self.waited {
                    self.waited = Some(when);
                    self.out.line("__syncthreads();");
                }
                self.is_stored[number] = true;
                self.store(number, stream);
            }
        }
    }

    fn check(&mut self, holds: ValueId, position: usize) {
        let message = &self.graph.checks()[position].message;
        let plain: String = message
            .chars()
            .map(|c| if c.is_ascii_graphic() && !"\"\\?".contains(c) { c } else { ' ' })
            .collect();
        let line = format!(
            "{}if (!{}) __assertfail(\"{plain}\", \"qfuse\", 0, \"\", 1);",
            self.each(self.kernel[holds].axes),
            self.value(holds)
        );
        self.out.line(line);
    }

    fn threads(&self) -> i64 {
        self.splits.iter().map(|split| split.threads).product()
    }

    /// The axes among these along which a thread holds several positions.
    fn held(&self, axes: AxisSet) -> AxisSet {
        axes.iter().filter(|&axis| self.splits[axis].registers() > 1).collect()
    }

    /// The positions that a thread holds of these axes.
    fn count(&self, axes: AxisSet) -> i64 {
        axes.iter().map(|axis| self.splits[axis].registers()).product()
    }

    /// The heads of the loops over those positions.
    fn each(&self, axes: AxisSet) -> String {
        self.each_pair(axes, None)
    }

    /// The same, two at a time along `paired`.
    fn each_pair(&self, axes: AxisSet, paired: Option<Axis>) -> String {
        let head = |axis| {
            let name = if Some(axis) == paired { "FOR_PAIRS" } else { "FOR" };
            format!("{name}(i{axis}, {}) ", self.splits[axis].registers())
        };
        self.held(axes).iter().map(head).collect()
    }

    /// The element that is some lanes along `paired` from where the enclosing loops are.
    fn lane(&self, (id, lane): Lane, paired: Option<Axis>) -> String {
        let offset = |axis| if Some(axis) == paired { lane } else { 0 };
        self.element(id, |axis| text::sum([format!("i{axis}"), offset(axis).to_string()]))
    }

    /// The element of a value that the enclosing loops are at.
    fn value(&self, id: ValueId) -> String {
        self.lane((id, 0), None)
    }

    /// The element of a value with the register `register(axis)` along each axis.
    fn element(&self, id: ValueId, register: impl Fn(Axis) -> String) -> String {
        let value = &self.kernel[id];
        match value.expr {
            _ if self.passed.contains(&id) => id.to_string(),
            Expr::Last(ref pairs) => self.element(pairs[0], register),
            Expr::Const(bits) => ops::literal(value.dtype, bits),
            _ if self.local[id.index()] => id.to_string(),
            _ => format!("{id}[{}]", self.subscript(value.axes, register)),
        }
    }

    fn subscript(&self, axes: AxisSet, register: impl Fn(Axis) -> String) -> String {
        let (mut terms, mut step) = (Vec::new(), 1);
        for axis in self.held(axes).iter().rev() {
            terms.push(text::times(&register(axis), step));
            step *= self.splits[axis].registers();
        }
        terms.reverse();
        text::sum(terms)
    }

    fn declare(&mut self, id: ValueId) {
        let value = &self.kernel[id];
        self.out.line(format!("{} {id}[{}];", ops::c_type(value.dtype), self.count(value.axes)));
    }

    /// The name of a parameter, which is added unless it is there.
    fn parameter(&mut self, c_type: &str, name: String, value: Parameter) -> String {
        let declaration = format!("{c_type} {name}");
        if self.parameters.iter().all(|known| known.0 != declaration) {
            self.parameters.push((declaration, value));
        }
        name
    }

    /// A step: a literal if it is a small power of two, as those rarely vary, or else a parameter.
    fn step(&mut self, name: String, value: i64, varies: bool) -> String {
        if value <= 512 && value.count_ones() == 1 && !varies {
            value.to_string()
        } else {
            self.parameter(self.index, name, Parameter::Number(value))
        }
    }
}
