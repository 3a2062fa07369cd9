//! Loads and stores, as wide as each stream's layout and alignment allow.

use qfuse_ir::DType;
use qfuse_plan::{Axis, AxisSet, ValueId};

use super::ops::{extend, memory_type};
use super::positions::Origin;
use super::text::{guard, sum, times};
use super::{Emitter, Parameter, stage};
use crate::select::Lane;
use crate::streams::{Direction, Stream};

/// Results up to this size can stay in the L2 cache for whatever uses them, if what is read for the
/// last time makes way. That costs a few percent where they can't.
const CACHED_RESULTS: i64 = 24 << 20;

/// The elements of a stream that a thread moves in one statement.
struct Run {
    /// The heads of the loops around it.
    loops: String,
    address: String,
    /// The tests that it lies inside the tensor.
    inside: Vec<String>,
    /// Its axis and the positions that it has along that, if it has several.
    along: Option<(Axis, i64)>,
    /// The type that holds it, if it moves as words.
    words: Option<String>,
}

impl Emitter<'_> {
    /// With `__restrict__`, a load could be moved ahead of the wait for the kernel before.
    pub(super) fn pointer(&mut self, number: usize, stream: &Stream) -> String {
        let (access, c_type) =
            (&stream.access, if stream.is_written() { "char*" } else { "const char*" });
        let name = format!("{}_{number}", access.buffer);
        self.parameter(c_type, name, Parameter::Address(access.buffer, access.at.offset))
    }

    pub(super) fn stream_step(&mut self, number: usize, stream: &Stream, axis: Axis) -> String {
        let (access, step) = (&stream.access, stream.access.at.step(axis));
        // A step over the outermost axis holds that axis's extent, which varies with the batch.
        let varies = axis > 0 && (1..step).contains(&access.at.step(0));
        self.step(format!("{}_{number}_step{axis}", access.buffer), step, varies)
    }

    fn run(&mut self, number: usize, stream: &Stream) -> Run {
        let (vector, stage) = (stream.word_vector(self.splits), &self.stages[number]);
        let words = vector.map(|vector| {
            format!("Words<{}, {}>", stream.unit() * vector / 4, stream.align(vector))
        });
        let along = stream.contiguous_axis().zip(vector.filter(|&vector| vector > 1));
        let (origin, steps) = match stage {
            Some(stage) => (Origin::Block, &stage.steps[..]),
            None if stream.is_written() => (Origin::Tensor, stream.access.at.terms()),
            None => (Origin::TensorClamped, stream.access.at.terms()),
        };
        let (mut loops, mut inside, mut terms) = (String::new(), Vec::new(), Vec::new());
        for &(axis, step) in steps {
            let split = self.splits[axis];
            let position = if stream.direction == Direction::Partial && self.kernel.tile().has(axis)
            {
                if split.blocked { format!("block{axis}") } else { continue }
            } else if along.is_some_and(|along| along.0 == axis) {
                loops += &format!("FOR(u, {}) ", split.unroll);
                inside.extend(self.inside(axis, "u"));
                self.position(axis, "u", origin)
            } else {
                loops += &self.each(AxisSet::of(axis));
                inside.extend(self.inside(axis, &self.parts(axis).0));
                self.position_in_loop(axis, origin)
            };
            terms.push(match stage {
                Some(_) => times(&position, step),
                None => times(&position, self.stream_step(number, stream, axis)),
            });
        }
        if let Some(row) = stream.row {
            let across = stream.axes() - stream.access.at.axes();
            loops += &self.each(across);
            if stream.is_written() {
                inside.extend(
                    across.iter().filter_map(|axis| self.inside(axis, &self.parts(axis).0)),
                );
                let name = format!("{}_{number}_rows", stream.access.buffer);
                let length = self.parameter("unsigned", name, Parameter::Number(row.length));
                inside.push(format!("(unsigned){} < {length}", self.value(row.position)));
            }
            let step = self.step(format!("{}_{number}_row", stream.access.buffer), row.step, false);
            terms.push(times(&format!("({}){}", self.index, self.value(row.position)), step));
        }
        let address = match stage {
            Some(stage) => {
                inside.clear();
                stage::address(number, stage, &sum(terms))
            }
            None => format!("{} + ({})", self.pointer(number, stream), sum(terms)),
        };
        Run { loops, address, inside, along, words }
    }

    /// The element of `id` that is at `lane` of a run.
    fn in_run(&self, id: ValueId, run: &Run, lane: &str) -> String {
        self.element(id, |axis| match run.along {
            Some((along, vector)) if along == axis => sum([times("u", vector), lane.into()]),
            _ => format!("i{axis}"),
        })
    }

    pub(super) fn load(&mut self, number: usize, stream: &Stream) {
        let (dtype, phases) = (stream.dtype, stream.values.len());
        stream.values.iter().for_each(|&id| self.declare(id));
        if stream.direction == Direction::Host {
            let parameter = Parameter::HostValue(stream.access.buffer, dtype.size());
            let name =
                self.parameter(memory_type(dtype), stream.access.buffer.to_string(), parameter);
            return self.out.line(format!("{} = {name};", self.value(stream.values[0])));
        }
        let run = self.run(number, stream);
        self.out.open(&run.loops);
        let Some(words) = &run.words else {
            for (phase, &id) in stream.values.iter().enumerate() {
                self.out.line(format!(
                    "{} = ((const {}*)({}))[{phase}];",
                    self.value(id),
                    memory_type(dtype),
                    run.address
                ));
            }
            return self.out.close();
        };
        let is_last = stream.access.at.axes() == self.kernel.axes()
            && !stream.read_later
            && !self.kernel.updates(stream.access.buffer);
        self.out.line(if is_last && self.kernel.bytes_written() <= CACHED_RESULTS {
            format!("const auto run = load_once((const {words}*)({}));", run.address)
        } else {
            format!("const auto run = *(const {words}*)({});", run.address)
        });
        for (phase, &id) in stream.values.iter().enumerate() {
            let n = sum([times("lane", phases), phase.to_string()]);
            let element = match dtype {
                DType::F32 => format!("__int_as_float(run.word[{n}])"),
                DType::I32 => format!("run.word[{n}]"),
                DType::F64 => format!("__longlong_as_double(long_of(run.word, {n}))"),
                DType::I64 => format!("long_of(run.word, {n})"),
                _ => {
                    let raw = format!(
                        "{}(run.word, {n})",
                        if dtype.size() == 1 { "byte_of" } else { "half_of" }
                    );
                    if matches!(dtype, DType::I8 | DType::I16) { extend(dtype, &raw) } else { raw }
                }
            };
            self.out.line(format!(
                "FOR(lane, {}) {} = {element};",
                run.along.map_or(1, |along| along.1),
                self.in_run(id, &run, "lane")
            ));
        }
        self.out.close();
    }

    /// Of the blocks that have the same element, the first writes it.
    pub(super) fn first_block_only(&self, stream: &Stream) -> Vec<String> {
        let others = self.kernel.axes() - stream.axes();
        let blocked = others.iter().filter(|&axis| self.splits[axis].blocked);
        blocked.map(|axis| format!("block{axis} == 0")).collect()
    }

    pub(super) fn store(&mut self, number: usize, stream: &Stream) {
        let mut run = self.run(number, stream);
        // And so does the first of its threads that have it.
        let varying = if stream.direction == Direction::Partial {
            self.kernel[stream.values[0]].axes
        } else {
            stream.axes()
        };
        let copies =
            (self.kernel.axes() - varying).iter().filter(|&axis| self.splits[axis].threads > 1);
        run.inside.extend(copies.map(|axis| format!("thread{axis} == 0")));
        run.inside.extend(self.first_block_only(stream));
        self.out.open(format!("{}{}", run.loops, guard(&run.inside)));
        match &run.words {
            Some(words) => {
                self.out.open(format!("*({words}*)({}) = ", run.address));
                for word in self.selector.words(stream, run.along.map_or(1, |along| along.1)) {
                    let element = |(id, lane): Lane| self.in_run(id, &run, &lane.to_string());
                    self.out.line(format!("{},", word.spell(&element)));
                }
                self.out.close_with("};");
            }
            None => {
                for (phase, &id) in stream.values.iter().enumerate() {
                    self.out.line(format!(
                        "(({}*)({}))[{phase}] = {};",
                        memory_type(stream.dtype),
                        run.address,
                        self.value(id)
                    ));
                }
            }
        }
        self.out.close();
    }
}
