//! One step of a schedule, and how it runs on a chunk.

use std::fmt;
use std::sync::Arc;

use qfuse_plan::AxisSet;

use super::copy::{Grid, Rows, copy};
use super::loops::{Loop, Memory, join_short_run, nest};
use super::windows::Window;
use crate::chunk::{Chunk, Chunks};
use crate::library::{Elements, Function};
use crate::x86::Code;
use crate::{Addresses, FailedCheck};

/// What a step does to the rows and columns of its operands.
pub enum Action {
    /// Calls generated code.
    Run(Arc<Code>),
    /// Applies a function to the operands after the first, and writes that one.
    Call(Function),
    /// Copies elements of this size from the second operand to the first.
    Copy(usize),
    /// The same from rows of a table, which the third operand has the `I32` positions of.
    Pick(Rows),
    /// The same from the first operand to rows of a table.
    Put(Rows),
    /// Copies this many adjacent bytes from the second operand to the first.
    Fetch(usize),
    /// Fills this many 64-bit words of scratch memory with these bits.
    Fill(usize, u64),
    /// Writes the first operand with the `I32` that the second one's offsets count. The first's
    /// columns are adjacent.
    Index,
    /// Fails the check at this position if a byte is zero. Its columns are adjacent.
    Check(usize),
}

struct Stream {
    memory: Memory,
    /// The bytes that each loop steps.
    steps: Vec<i64>,
}

pub struct Step {
    action: Action,
    loops: Vec<Loop>,
    streams: Vec<Stream>,
    /// Only the chunk that leads along these axes takes the step.
    repeated: AxisSet,
    /// The part of the chunk that it is taken on, if not all.
    pub window: Option<Window>,
}

#[derive(Clone, Copy)]
#[repr(align(64))]
struct Line(#[allow(dead_code)] [u8; 64]);

/// A thread's working memory.
#[derive(Default)]
pub struct Frame {
    scratch: Vec<Line>,
    spills: Vec<Line>,
    addresses: Vec<i64>,
    arguments: Vec<i64>,
}

fn reserve(lines: &mut Vec<Line>, bytes: usize) {
    if lines.len() * 64 < bytes {
        lines.resize(bytes.div_ceil(64), Line([0; 64]));
    }
}

impl Frame {
    pub fn reserve(&mut self, scratch_bytes: usize) {
        reserve(&mut self.scratch, scratch_bytes);
    }
}

impl Step {
    pub fn new(action: Action, loops: Vec<Loop>, memories: Vec<Memory>) -> Step {
        let repeated = match memories.first() {
            Some(Memory::Buffer(destination)) if matches!(action, Action::Copy(_)) => {
                destination.repeated
            }
            _ => AxisSet::EMPTY,
        };
        let stream = |memory: Memory| Stream {
            steps: loops.iter().map(|level| level.step(memory.at())).collect(),
            memory,
        };
        Step {
            action,
            streams: memories.into_iter().map(stream).collect(),
            loops,
            repeated,
            window: None,
        }
    }

    /// A step whose loops are not a chunk's. Each memory comes with the bytes that each loop steps.
    pub fn strided(action: Action, counts: &[i64], streams: Vec<(Memory, Vec<i64>)>) -> Step {
        let loops = counts.iter().map(|&count| Loop { count, ..Loop::ONCE }).collect();
        let streams = streams.into_iter().map(|(memory, steps)| Stream { memory, steps }).collect();
        Step { action, loops, streams, repeated: AxisSet::EMPTY, window: None }
    }

    /// A step that visits `axes` in their own order.
    pub fn over(chunks: &Chunks, axes: AxisSet, action: Action, memories: Vec<Memory>) -> Step {
        let loops = nest(chunks, axes.iter(), &memories.iter().map(Memory::at).collect::<Vec<_>>());
        Step::new(action, loops, memories)
    }

    /// A copy that writes along its columns and, where it transposes, reads along its rows.
    pub fn copy(chunks: &Chunks, axes: AxisSet, size: i64, to: Memory, from: Memory) -> Step {
        let mut order: Vec<usize> = axes.iter().collect();
        order.sort_by_key(|&axis| std::cmp::Reverse(to.at().step(axis)));
        let mut loops = nest(chunks, order.into_iter(), &[to.at(), from.at()]);
        let size = join_short_run(&mut loops, size, [to.at(), from.at()]);
        let cols = loops.len() - 1;
        if let Some(position) = loops[..cols].iter().position(|level| level.step(from.at()) == size)
        {
            loops[position..cols].rotate_left(1);
        }
        Step::new(Action::Copy(size as usize), loops, vec![to, from])
    }

    /// # Safety
    /// The addresses cover the kernel's accesses, and the frame has the schedule's scratch memory.
    pub unsafe fn run(
        &self,
        chunk: &Chunk,
        addresses: Addresses,
        frame: &mut Frame,
    ) -> Result<(), FailedCheck> {
        if !chunk.leads(self.repeated) {
            return Ok(());
        }
        let (skipped, length) = match &self.window {
            Some(Window { start, end }) => {
                (start.at(&chunk.start), end.at(&chunk.start) - start.at(&chunk.start))
            }
            None => (0, chunk.shape.first().copied().unwrap_or(1)),
        };
        if length <= 0 {
            return Ok(());
        }
        let scratch = frame.scratch.as_mut_ptr() as i64;
        frame.addresses.clear();
        frame.addresses.extend(self.streams.iter().enumerate().map(|(position, stream)| {
            let first = match &stream.memory {
                Memory::Scratch(at) if matches!(self.action, Action::Index) && position == 1 => {
                    at.at(&chunk.start)
                }
                Memory::Scratch(at) => {
                    scratch + at.offset + chunk.odd.map_or(0, |axis| at.step(axis))
                }
                Memory::Constants(bytes, at) => bytes.as_ptr() as i64 + at.at(&chunk.start),
                Memory::Buffer(place) => {
                    addresses(place.access.buffer) as i64 + place.offset(chunk)
                }
            };
            first + if skipped > 0 { skipped * stream.memory.at().step(0) } else { 0 }
        }));
        let extent = |axis: usize| if axis == 0 { length } else { chunk.shape[axis] };
        // SAFETY: the addresses are those of the first position, and a window lies inside the chunk.
        unsafe { self.run_from(0, &extent, frame) }
    }

    unsafe fn run_from(
        &self,
        level: usize,
        extent: &impl Fn(usize) -> i64,
        frame: &mut Frame,
    ) -> Result<(), FailedCheck> {
        let count = self.loops[level].count(extent);
        if level + 2 == self.loops.len() {
            // SAFETY: the outer loops have left the addresses at a row inside the chunk.
            return unsafe { self.act(count, self.loops[level + 1].count(extent), frame) };
        }
        let advance = |frame: &mut Frame, by: i64| {
            frame
                .addresses
                .iter_mut()
                .zip(&self.streams)
                .for_each(|(address, stream)| *address += by * stream.steps[level]);
        };
        for _ in 0..count {
            // SAFETY: as above, one loop further in.
            unsafe { self.run_from(level + 1, extent, frame)? };
            advance(frame, 1);
        }
        advance(frame, -count);
        Ok(())
    }

    unsafe fn act(&self, rows: i64, cols: i64, frame: &mut Frame) -> Result<(), FailedCheck> {
        let row = self.loops.len() - 2;
        let grid = |n: usize| {
            let steps = &self.streams[n].steps;
            Grid {
                address: frame.addresses[n] as *mut u8,
                row: steps[row] as isize,
                col: steps[row + 1] as isize,
                streamed: self.streams[n].memory.is_streamed(),
            }
        };
        // SAFETY: each grid lies in a buffer that the caller vouches for, or in scratch memory
        // that the schedule laid out for these loops and padded for whole vectors.
        unsafe {
            match &self.action {
                Action::Run(code) => {
                    let streams = frame
                        .addresses
                        .iter()
                        .zip(&self.streams)
                        .map(|(&address, stream)| (address, stream.steps[row]));
                    reserve(&mut frame.spills, code.spill_bytes());
                    let work = frame.spills.as_mut_ptr().cast();
                    code.call([rows, cols], streams, &mut frame.arguments, work);
                }
                Action::Call(function) => (0..rows as usize).for_each(|row| {
                    let elements = |n| Elements(grid(n).from(row, 0).address, grid(n).col);
                    let operands = [elements(1), elements(self.streams.len() - 1)];
                    function.apply(grid(0).from(row, 0).address, operands, cols as usize)
                }),
                Action::Copy(size) => copy(*size, grid(0), grid(1), rows as usize, cols as usize),
                Action::Pick(table) => {
                    table.pick([0, 1, 2].map(grid), rows as usize, cols as usize)
                }
                Action::Put(table) => table.put([0, 1, 2].map(grid), rows as usize, cols as usize),
                Action::Fetch(bytes) => grid(0).address.copy_from(grid(1).address, *bytes),
                Action::Fill(words, bits) => {
                    std::slice::from_raw_parts_mut(grid(0).address.cast(), *words).fill(*bits)
                }
                Action::Index => (0..rows as usize).for_each(|row| {
                    let (to, counted) = (grid(0).from(row, 0), grid(1).from(row, 0));
                    let places = std::slice::from_raw_parts_mut(to.address.cast(), cols as usize);
                    for (place, col) in places.iter_mut().zip(0i32..) {
                        *place = col
                            .wrapping_mul(counted.col as i32)
                            .wrapping_add(counted.address as i32);
                    }
                }),
                Action::Check(check) => {
                    let row = |n| std::slice::from_raw_parts(grid(0).from(n, 0).address, cols as _);
                    if (0..rows as usize).any(|n| row(n).contains(&0)) {
                        return Err(FailedCheck(*check));
                    }
                }
            }
        }
        Ok(())
    }
}

impl fmt::Display for Step {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let name = |stream: &Stream| match &stream.memory {
            Memory::Buffer(destination) => destination.access.to_string(),
            Memory::Scratch(at) => format!("scratch[{at}]"),
            Memory::Constants(_, at) => format!("constants[{at}]"),
        };
        let operands = self.streams.iter().map(name).collect::<Vec<_>>().join(", ");
        let counts: Vec<i64> = self.loops.iter().map(|level| level.count).collect();
        if let Some(Window { start, end }) = &self.window {
            writeln!(f, "; only where a0 is from {start} up to {end}:")?;
        }
        match &self.action {
            Action::Run(code) => {
                write!(f, "; loops {counts:?} on {operands}\n{}", code.disassembly())
            }
            Action::Call(function) => writeln!(f, "; call {function} {counts:?}: {operands}"),
            Action::Copy(size) => writeln!(f, "; copy {counts:?} of {size} bytes: {operands}"),
            Action::Pick(Rows { size, .. }) => {
                writeln!(f, "; pick {counts:?} of {size} bytes: {operands}")
            }
            Action::Put(Rows { size, .. }) => {
                writeln!(f, "; put {counts:?} of {size} bytes: {operands}")
            }
            Action::Fill(words, bits) => {
                writeln!(f, "; fill {words} words with {bits:#x}: {operands}")
            }
            Action::Fetch(bytes) => writeln!(f, "; fetch {bytes} bytes: {operands}"),
            Action::Index => writeln!(f, "; count {counts:?}: {operands}"),
            Action::Check(_) => writeln!(f, "; check {counts:?}: {operands}"),
        }
    }
}
