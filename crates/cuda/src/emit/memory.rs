//! Loads and stores, as wide as each stream's layout and alignment allow.

use qfuse_ir::DType;
use qfuse_plan::{Axis, AxisSet, ValueId};

use super::ops::{extend, memory_type};
use super::text::{sum, times};
use super::{Emitter, Parameter};
use crate::select::Lane;
use crate::streams::{Direction, Stream};

/// The elements of a stream that a thread moves in one statement.
struct Run {
    /// The heads of the loops around it.
    loops: String,
    address: String,
    /// The tests that it lies inside the tensor.
    inside: Vec<String>,
    /// Its axis and the positions that it has along that, if it has several.
    along: Option<(Axis, i64)>,
    /// The count and the alignment of its words, if it moves as words.
    words: Option<String>,
}

impl Emitter<'_> {
    fn run(&mut self, number: usize, stream: &Stream) -> Run {
        let access = &stream.access;
        let vector = stream.word_vector(self.splits);
        let words = vector
            .map(|vector| format!("{}, {}", stream.unit() * vector / 4, stream.align(vector)));
        let along = stream.contiguous_axis().zip(vector.filter(|&vector| vector > 1));

        let name = format!("{}_{number}", access.buffer);
        // With `__restrict__`, a load could be moved ahead of the wait for the kernel before.
        let (clamped, pointer) =
            if stream.is_written() { (false, "char*") } else { (true, "const char*") };
        let mut terms = vec![self.parameter(
            pointer,
            name.clone(),
            Parameter::Address(access.buffer, access.at.offset),
        )];
        let (mut loops, mut inside) = (String::new(), Vec::new());
        for &(axis, step) in access.at.terms() {
            let split = self.splits[axis];
            let position = if stream.direction == Direction::Partial && self.kernel.tile().has(axis)
            {
                if split.blocked { format!("block{axis}") } else { continue }
            } else if along.is_some_and(|along| along.0 == axis) {
                loops += &format!("FOR(u, {}) ", split.unroll);
                inside.extend(self.inside(axis, "u"));
                self.position(axis, "u", clamped)
            } else {
                loops += &self.each(AxisSet::of(axis));
                inside.extend(self.inside(axis, &self.parts(axis).0));
                self.position_in_loop(axis, clamped)
            };
            // A step over the outermost axis holds that axis's extent, which varies with the batch.
            let varies = axis > 0 && (1..step).contains(&access.at.step(0));
            terms.push(times(&position, self.step(format!("{name}_step{axis}"), step, varies)));
        }
        let offset = sum(terms.split_off(1));
        Run { loops, address: format!("{} + ({offset})", terms[0]), inside, along, words }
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
        let is_large = stream.access.at.axes() == self.kernel.axes();
        let mode = if is_large && !stream.read_later { crate::knob("LOAD", 1) } else { 0 };
        self.out.line(format!("const auto run = load<{words}, {mode}>({});", run.address));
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

    pub(super) fn store(&mut self, number: usize, stream: &Stream) {
        let mut run = self.run(number, stream);
        // Of the threads and blocks that have the same element, the first writes it.
        let varying = if stream.direction == Direction::Partial {
            self.kernel[stream.values[0]].axes
        } else {
            stream.access.at.axes()
        };
        for axis in (self.kernel.axes() - varying).iter() {
            run.inside
                .extend((self.splits[axis].threads > 1).then(|| format!("thread{axis} == 0")));
            run.inside.extend(
                (self.splits[axis].blocked && !stream.access.at.axes().has(axis))
                    .then(|| format!("block{axis} == 0")),
            );
        }
        let guard = if run.inside.is_empty() {
            String::new()
        } else {
            format!("if ({}) ", run.inside.join(" && "))
        };
        self.out.open(format!("{}{guard}", run.loops));
        match &run.words {
            Some(words) => {
                let is_large = stream.access.at.axes() == self.kernel.axes();
                let mode = match crate::knob("STORE", 0) {
                    2 => self.kernel.backwards as i64,
                    n => n,
                } * (is_large && !stream.read_later) as i64;
                self.out.open(format!("store<{words}, {mode}>({}, ", run.address));
                for word in self.selector.words(stream, run.along.map_or(1, |along| along.1)) {
                    let element = |(id, lane): Lane| self.in_run(id, &run, &lane.to_string());
                    self.out.line(format!("{},", word.spell(&element)));
                }
                self.out.close_with("});");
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
