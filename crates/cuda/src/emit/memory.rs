//! Loads and stores, as wide as each stream's layout and alignment allow.

use qfuse_ir::DType;
use qfuse_plan::{Access, Axis, AxisSet, Buffer, ValueId};

use super::ops::{extend, memory_type};
use super::positions::Origin;
use super::text::{guard, sum, times};
use super::{Emitter, Parameter};
use crate::select::Lane;
use crate::streams::{Direction, Stream, Transfer, varies_with_batch};

/// Results up to this size can stay in the L2 cache for whatever uses them, if what is read for the
/// last time makes way. That costs a few percent where they can't.
const CACHED_RESULTS: i64 = 24 << 20;

/// The elements of a stream that a thread moves in one statement.
struct Run {
    /// The heads of the loops around it.
    loops: String,
    /// It begins at this offset from this pointer, in a stage if that has a swizzle.
    base: String,
    offset: String,
    swizzle: Option<u32>,
    /// The tests that it lies inside the tensor.
    inside: Vec<String>,
    /// Its axis and the positions that it has along that, if it has several.
    along: Option<(Axis, i64)>,
}

impl Run {
    fn address(&self, bytes: i64) -> String {
        let offset = sum([self.offset.clone(), bytes.to_string()]);
        match self.swizzle {
            Some(bit) => format!("{} + swizzled<{bit}>({offset})", self.base),
            None => format!("{} + ({offset})", self.base),
        }
    }

    /// The start of a call that moves it in pieces.
    fn in_pieces(&self, name: &str, bytes: i64, align: i64) -> String {
        match self.swizzle {
            Some(bit) => format!("{name}<{bytes}, {align}, {bit}>({}, {}", self.base, self.offset),
            None => format!("{name}<{bytes}, {align}>({}, 0", self.address(0)),
        }
    }
}

impl Emitter<'_> {
    /// With `__restrict__`, a load could be moved ahead of the wait for the kernel before.
    pub(super) fn pointer(&mut self, name: String, access: &Access, is_written: bool) -> String {
        let c_type = if is_written { "char*" } else { "const char*" };
        self.parameter(c_type, name, Parameter::Address(access.buffer, access.at.offset))
    }

    pub(super) fn access_step(&mut self, number: usize, access: &Access, axis: Axis) -> String {
        let step = access.at.step(axis);
        let varies = varies_with_batch(&access.at, axis);
        let name = if let Buffer::Product(_) = access.buffer {
            "product".into()
        } else {
            access.buffer.to_string()
        };
        self.step(format!("{name}_{number}_step{axis}"), step, varies)
    }

    fn run(&mut self, number: usize, stream: &Stream) -> Run {
        let stage =
            self.stages.iter().enumerate().find(|entry| entry.1.group.members.contains(&number));
        let along = stream
            .contiguous_axis()
            .zip(self.transfers[number].word_vector().filter(|&vector| vector > 1));
        let place = stage.map(|(_, stage)| stage.footprint.place(&stage.group, stream));
        let steps = place.as_ref().unwrap_or(&stream.access.at).terms();
        let origin = match (stage, stream.is_written()) {
            (Some(_), true) => Origin::Block,
            (Some(_), false) => Origin::BlockClamped,
            (None, true) => Origin::Tensor,
            (None, false) => Origin::TensorClamped,
        };
        let (mut loops, mut inside, mut terms) = (String::new(), Vec::new(), Vec::new());
        for &(axis, step) in steps {
            let split = self.splits[axis];
            // A stage has room for all of a block's positions, but not within a record.
            let is_guarded = stage.is_none_or(|(_, stage)| stage.group.inner.has(axis));
            let position = if stream.direction == Direction::Partial && self.kernel.tile().has(axis)
            {
                if split.blocked { format!("block{axis}") } else { continue }
            } else if along.is_some_and(|along| along.0 == axis) {
                loops += &format!("FOR(u, {}) ", split.unroll);
                inside.extend(self.inside(axis, "u").filter(|_| is_guarded));
                self.position(axis, "u", origin)
            } else {
                loops += &self.each(AxisSet::of(axis));
                inside.extend(self.inside_in_loop(axis).filter(|_| is_guarded));
                self.position_in_loop(axis, origin)
            };
            terms.push(match stage {
                Some(_) => times(&position, step),
                None => times(&position, self.access_step(number, &stream.access, axis)),
            });
        }
        if let Some(row) = stream.row {
            let across = stream.axes() - stream.access.at.axes();
            loops += &self.each(across);
            if stream.is_written() {
                inside.extend(across.iter().filter_map(|axis| self.inside_in_loop(axis)));
                let name = format!("{}_{number}_rows", stream.access.buffer);
                let length = self.parameter("unsigned", name, Parameter::Number(row.length));
                inside.push(format!("(unsigned){} < {length}", self.value(row.position)));
            }
            let step = self.step(format!("{}_{number}_row", stream.access.buffer), row.step, false);
            terms.push(times(&format!("({}){}", self.index, self.value(row.position)), step));
        }
        let base = match stage {
            Some((number, _)) => format!("stage{number}"),
            None => self.pointer(
                format!("{}_{number}", stream.access.buffer),
                &stream.access,
                stream.is_written(),
            ),
        };
        terms.extend(place.map(|place| place.offset.to_string()));
        Run {
            loops,
            base,
            offset: sum(terms),
            swizzle: stage.map(|entry| entry.1.swizzle),
            inside,
            along,
        }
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
        let Some(words) = self.loaded_words(number, stream, &run) else {
            for (phase, &id) in (0..).zip(&stream.values) {
                let address = run.address(phase * dtype.size());
                self.out.line(format!(
                    "{} = *(const {}*)({address});",
                    self.value(id),
                    memory_type(dtype)
                ));
            }
            return self.out.close();
        };
        self.out.line(format!("const auto run = {words};"));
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
            // A reduction must see nothing from past the end.
            if let Some((axis, vector)) = run.along.filter(|along| self.kernel.tile().has(along.0))
                && let Some(test) = self.is_tail(axis, "u")
            {
                let tail = self.splits[axis].tail;
                let [past, last] = [format!("{tail} + lane"), (tail - 1).to_string()]
                    .map(|lane| self.in_run(id, &run, &lane));
                self.out.line(format!("if ({test}) FOR(lane, {}) {past} = {last};", vector - tail));
            }
        }
        self.out.close();
    }

    /// The words of a run, if it is loaded as words.
    fn loaded_words(&mut self, number: usize, stream: &Stream, run: &Run) -> Option<String> {
        let (bytes, address) =
            (stream.unit() * self.transfers[number].word_vector()?, run.address(0));
        Some(match self.transfers[number] {
            Transfer::Skewed { chunk, align, skew, .. } => {
                let tail = run
                    .along
                    .and_then(|(axis, _)| Some((self.is_tail(axis, "u")?, self.splits[axis].tail)));
                let inside = tail.map_or(bytes.to_string(), |(test, tail)| {
                    format!("{test} ? {} : {bytes}", tail * stream.unit())
                });
                format!(
                    "load_skewed<{bytes}, {chunk}, {align}, {}>({address}, {inside})",
                    skew.unwrap_or(-1)
                )
            }
            Transfer::Words { align: align @ 4.., .. } if run.swizzle.is_none() => {
                let is_last = stream.access.at.axes() == self.kernel.axes()
                    && !stream.read_later
                    && !self.kernel.updates(stream.access.buffer);
                let words = format!("(const Words<{}, {align}>*)({address})", bytes / 4);
                if is_last && self.kernel.bytes_written() <= CACHED_RESULTS {
                    format!("load_once({words})")
                } else {
                    format!("*{words}")
                }
            }
            Transfer::Words { align, .. } => run.in_pieces("load_run", bytes, align) + ")",
            Transfer::Elements { .. } => return None,
        })
    }

    /// Of the blocks that differ only along these axes and so have the same element, the first writes it.
    pub(super) fn first_block_only(&self, others: AxisSet) -> Vec<String> {
        let blocked = others.iter().filter(|&axis| self.splits[axis].blocked);
        blocked.map(|axis| format!("block{axis} == 0")).collect()
    }

    /// And so does the first of a block's threads that have it.
    pub(super) fn first_thread_only(&self, others: AxisSet) -> Vec<String> {
        let copies = others.iter().filter(|&axis| self.splits[axis].threads > 1);
        copies.map(|axis| format!("thread{axis} == 0")).collect()
    }

    pub(super) fn store(&mut self, number: usize, stream: &Stream) {
        let mut run = self.run(number, stream);
        let varying = if stream.direction == Direction::Partial {
            self.kernel[stream.values[0]].axes
        } else {
            stream.axes()
        };
        run.inside.extend(self.first_thread_only(self.kernel.axes() - varying));
        run.inside.extend(self.first_block_only(self.kernel.axes() - stream.axes()));
        if let Transfer::Words { vector, align } = self.transfers[number] {
            // The words come before the guard, where those of other stores can share their work.
            let bytes = stream.unit() * vector;
            let is_plain = align >= 4 && run.swizzle.is_none();
            let words = format!("Words<{}, {}>", (bytes + 3) / 4, if is_plain { align } else { 4 });
            self.out.open(&run.loops);
            self.out.open(format!("const {words} run = "));
            for word in self.selector.words(stream, vector) {
                let element = |(id, lane): Lane| self.in_run(id, &run, &lane.to_string());
                self.out.line(format!("{},", word.spell(&element)));
            }
            self.out.close_with("};");
            let store = match is_plain {
                true => format!("*({words}*)({}) = run;", run.address(0)),
                false => run.in_pieces("store_run", bytes, align) + ", run);",
            };
            self.out.line(guard(&run.inside) + &store);
        } else {
            self.out.open(format!("{}{}", run.loops, guard(&run.inside)));
            for (phase, &id) in (0..).zip(&stream.values) {
                let address = run.address(phase * stream.dtype.size());
                self.out.line(format!(
                    "*({}*)({address}) = {};",
                    memory_type(stream.dtype),
                    self.value(id)
                ));
            }
        }
        self.out.close();
    }
}
