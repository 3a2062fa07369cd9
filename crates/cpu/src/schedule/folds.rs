//! Folds. Each pass is generated code, whose columns are results that lie side by side.
//!
//! An array is `[rows][elements][columns]` in scratch memory. Once its passes are too narrow for a
//! vector, it is transposed, so that the rows become columns and any order costs the same.

use qfuse_ir::fold::{Pass, Turn, results};
use qfuse_ir::{DType, Op, Term, scalar};
use qfuse_plan::{Affine, AxisSet, Fold};

use super::loops::Memory;
use super::routine::{Node, Operand, Pattern, Routine, Sums, Write, lanes};
use super::step::{Action, Step};
use super::vectorize::Scratch;
use crate::chunk::{FEWEST_ABREAST, NARROW};
use crate::{Error, Isa, x86};

/// The most turns that are unrolled. A longer run is a loop.
const UNROLLED: i64 = 32;
/// The turns in a trip of that loop, through which a total stays in registers.
const TRIP: usize = 8;
/// The most totals that a stage keeps in registers, and the most nodes that it is unrolled to for that.
const SUMMED_VECTORS: i64 = 4;
const SUMMED_NODES: i64 = 2048;

/// An array in scratch memory, counted in elements.
#[derive(Clone)]
struct Array {
    /// The byte at which each part starts.
    parts: Vec<i64>,
    rows: i64,
    length: i64,
    pitch: i64,
    columns: i64,
}

pub struct Folder<'a, 'b> {
    pub isa: Isa,
    pub dtype: DType,
    pub scratch: &'a mut Scratch<'b>,
    pub steps: Vec<Step>,
}

/// Where a fold's operands must be written, and where the parts of its result then are.
pub struct Places {
    pub operands: Vec<Affine>,
    pub results: Vec<Affine>,
}

/// A routine under construction, with the bytes that each operand steps in each loop.
struct Block {
    routine: Routine,
    streams: Vec<(Memory, Vec<i64>)>,
    dtype: DType,
}

impl Block {
    fn node(&mut self, node: Node) -> usize {
        let nodes = &mut self.routine.nodes;
        nodes.iter().position(|known| *known == node).unwrap_or_else(|| {
            nodes.push(node);
            nodes.len() - 1
        })
    }

    fn number(&mut self, value: i64) -> usize {
        self.node(Node::Const(self.dtype, scalar::from_f64(self.dtype, value as f64)))
    }

    fn operand(&mut self, memory: Memory, pattern: Pattern, steps: Vec<i64>) -> usize {
        let padded = matches!(memory, Memory::Scratch(_));
        self.routine.operands.push(Operand { dtype: self.dtype, pattern, padded, streamed: false });
        self.streams.push((memory, steps));
        self.streams.len() - 1
    }

    /// The parts of an element, from an operand for each that there is.
    fn read(&mut self, operands: &[usize], phase: usize) -> [usize; 2] {
        [0, 1].map(|part| match operands.get(part) {
            Some(&operand) => self.node(Node::Read { operand, phase }),
            None => self.number(0),
        })
    }

    fn term(&mut self, term: &Term, leaf: &impl Fn(&Term) -> usize) -> usize {
        let Term::Apply(op, operands) = term else { return leaf(term) };
        let operands: Vec<usize> =
            operands.iter().map(|operand| self.term(operand, leaf)).collect();
        let mut args = [0; 3];
        for (arg, &operand) in args.iter_mut().zip(&operands) {
            let Node::Const(_, bits) = self.routine.nodes[operand] else {
                return self.node(Node::Apply(*op, operands));
            };
            *arg = bits;
        }
        self.node(Node::Const(self.dtype, scalar::eval(*op, self.dtype, args)))
    }

    fn take(&mut self, turn: &Turn, total: [usize; 2], next: [usize; 2], had: usize) -> [usize; 2] {
        if turn.is_copy() {
            return next;
        }
        let [zero, one, adds] = [0, 1, turn.run.weight].map(|value| self.number(value));
        let leaf = |term: &Term| match *term {
            Term::Total(part) => total[part],
            Term::Next(part) => next[part],
            Term::Had => had,
            Term::Adds => adds,
            _ => one,
        };
        [0, 1].map(|part| turn.run.rule.parts.get(part).map_or(zero, |term| self.term(term, &leaf)))
    }
}

fn at(offset: i64) -> Memory {
    Memory::Scratch(Affine::constant(offset))
}

/// How many of a pass's last dimensions lie side by side in what it reads, and their results.
fn adjacent(pass: &Pass) -> (usize, i64) {
    let mut width = 1;
    let follows = |&dim: &usize| {
        let follows = pass.shape[dim] == 1 || pass.runs.iter().all(|run| run.strides[dim] == width);
        width *= if follows { pass.shape[dim] } else { 1 };
        follows
    };
    ((0..pass.shape.len()).rev().take_while(follows).count(), width)
}

/// A pass's turns in groups that are each one routine, with the turns in a trip of it.
fn blocks(pass: &Pass, dtype: DType) -> Vec<(Vec<Turn<'_>>, usize)> {
    let mut blocks: Vec<(Vec<Turn>, usize)> = Vec::new();
    let all: Vec<Turn> = pass.turns().collect();
    for turns in all.chunk_by(|a, b| std::ptr::eq(a.run, b.run)) {
        // A list has the count at the start of each trip, and adding to that must be exact.
        let trip = if dtype == DType::F32 && pass.weight() > 1 << 24 { 1 } else { TRIP };
        let first = usize::from(turns[0].had == 0);
        let trips = if turns.len() as i64 > UNROLLED { (turns.len() - first) / trip } else { 0 };
        let (straight, looped) = turns.split_at(turns.len() - trips * trip);
        for &turn in straight {
            match blocks.last_mut() {
                Some((block, trip)) if *trip == block.len() && (*trip as i64) < UNROLLED => {
                    block.push(turn);
                    *trip += 1;
                }
                _ => blocks.push((vec![turn], 1)),
            }
        }
        blocks.extend((trips > 0).then(|| (looped.to_vec(), trip)));
    }
    blocks
}

impl Folder<'_, '_> {
    /// A fold's first level, if the stage that has its terms can make it in registers. That stage has
    /// about `ops` nodes.
    pub fn first_sums(&self, fold: &Fold, kept: AxisSet, ops: i64) -> Option<Sums> {
        let ([pass], &[(axis, 1)]) = (&fold.order.levels[0][..], fold.at.terms()) else {
            return None;
        };
        let ([run], lanes) = (&pass.runs[..], lanes(self.isa)) else { return None };
        let (width, turns) = (run.step, run.turns);
        let is_in_blocks = |result: i64| {
            let first = pass.turns().next().map(|turn| turn.place(&pass.shape, result));
            first == Some(result / width * width * turns + result % width)
        };
        let suits = fold.order.only_adds()
            && kept.iter().all(|other| other < axis)
            && (width * turns).count_ones() == 1
            && (lanes..=SUMMED_VECTORS * lanes).contains(&width)
            && width * turns / lanes * ops <= SUMMED_NODES
            && pass.results() * turns == fold.order.length
            && (0..pass.results()).all(is_in_blocks);
        (suits && turns > 1).then_some(Sums { width, turns })
    }

    /// Adds the steps of a fold of this many operands, whose result has these axes. It starts from
    /// the `sums` of its first level, if those are given.
    pub fn fold(
        &mut self,
        fold: &Fold,
        operands: usize,
        kept: AxisSet,
        sums: Option<Sums>,
    ) -> Result<Places, Error> {
        let (shape, size, order) = (self.scratch.chunks.shape(), self.dtype.size(), &fold.order);
        let last = fold.at.axes().iter().next_back();
        let inner: AxisSet = kept.iter().filter(|&axis| Some(axis) > last).collect();
        let (rows, columns) = ((kept - inner).volume(shape), inner.volume(shape));
        let place = |start: i64, pitch: i64, element: i64| {
            let mut place = Affine::dense(kept - inner, shape, pitch * size);
            place.add_scaled(&Affine::dense(inner, shape, size), 1);
            place.add_scaled(&fold.at, element * size);
            place.offset += start;
            place
        };
        let length = order.length / sums.map_or(1, |sums| sums.turns);
        let mut array = self.array(operands, [rows, length, columns], 0);
        let operands =
            array.parts.iter().map(|&start| place(start, array.pitch, columns)).collect();
        for level in &order.levels[usize::from(sums.is_some())..] {
            let widest =
                level.iter().max_by_key(|pass| pass.results()).map_or(1, |pass| adjacent(pass).1);
            if array.rows >= FEWEST_ABREAST && widest * array.columns < NARROW {
                array = self.transposed(&array);
            }
            let shape = [array.rows, results(level), array.columns];
            let (made, mut done) = (self.array(order.parts(), shape, lanes(self.isa)), 0);
            for pass in level {
                self.pass(pass, &array, &made, done)?;
                done += pass.results();
            }
            array = made;
        }
        let pitch = if array.rows == rows { array.pitch } else { columns };
        Ok(Places {
            operands,
            results: array.parts.iter().map(|&start| place(start, pitch, 0)).collect(),
        })
    }

    fn array(&mut self, parts: usize, [rows, length, columns]: [i64; 3], padding: i64) -> Array {
        let pitch = length * columns + padding;
        let part = |_| self.scratch.array(AxisSet::EMPTY, rows * pitch * self.dtype.size()).offset;
        Array { parts: (0..parts).map(part).collect(), rows, length, pitch, columns }
    }

    fn transposed(&mut self, from: &Array) -> Array {
        let (size, lanes) = (self.dtype.size(), lanes(self.isa));
        let length = from.length;
        let columns = (from.rows * from.columns + lanes - 1) / lanes * lanes;
        let to = self.array(from.parts.len(), [1, length, columns], 0);
        for (&to, &start) in to.parts.iter().zip(&from.parts) {
            let steps = |steps: [i64; 3]| steps.map(|step| step * size).to_vec();
            let streams = vec![
                (at(to), steps([1, columns, from.columns])),
                (at(start), steps([1, from.columns, from.pitch])),
            ];
            self.steps.push(Step::strided(
                Action::Copy(size as usize),
                &[from.columns, length, from.rows],
                streams,
            ));
        }
        to
    }

    /// Writes a pass's results to `made`, from the element `done` on.
    fn pass(&mut self, pass: &Pass, from: &Array, made: &Array, done: i64) -> Result<(), Error> {
        let blocks = blocks(pass, self.dtype);
        let ((joined, width), size) = (adjacent(pass), self.dtype.size());
        let (dims, unit) = (&pass.shape[..pass.shape.len() - joined], from.columns * size);
        // Whole vectors spill into the next results, which mustn't be there yet.
        let vector = if blocks.len() == 1 || pass.results() == width { lanes(self.isa) } else { 1 };
        let cols = (width * from.columns + vector - 1) / vector * vector;
        for (turns, trip) in &blocks {
            let (looped, trip) = (*trip < turns.len(), *trip);
            // The bytes or counts for the rows, the other dimensions, a run's turns and the columns.
            let nest = |row: i64, along: Vec<i64>, turn: i64, col: i64| {
                let mut all = [vec![row], along].concat();
                if matches!(dims, [only] if *only < from.rows) {
                    all.swap(0, 1);
                }
                all.into_iter().chain(looped.then_some(turn)).chain([col]).collect::<Vec<i64>>()
            };
            let vectors =
                Some(cols / lanes(self.isa)).filter(|&n| n <= 4 && cols % lanes(self.isa) == 0);
            let routine =
                Routine { isa: self.isa, vectors, operands: vec![], nodes: vec![], writes: vec![] };
            let mut block = Block { routine, streams: Vec::new(), dtype: self.dtype };
            let dense =
                (0..dims.len()).map(|dim| pass.shape[dim + 1..].iter().product::<i64>() * unit);
            let steps = nest(made.pitch * size, dense.collect(), 0, size);
            let to = |start: &i64| {
                block.operand(at(start + done * unit), Pattern::Contiguous, steps.clone())
            };
            let to: Vec<usize> = made.parts.iter().map(to).collect();
            let mut total = block.read(if turns[0].had > 0 { &to } else { &[] }, 0);
            for same in turns.chunk_by(|a, b| std::ptr::eq(a.run, b.run)) {
                let run = same[0].run;
                let along = run.strides[..dims.len()].iter().map(|stride| stride * unit).collect();
                let (steps, pattern) = (
                    nest(from.pitch * size, along, run.step * unit * trip as i64, size),
                    Pattern::Spaced(run.step * unit),
                );
                let source = |start: &i64| {
                    block.operand(at(start + same[0].at * unit), pattern, steps.clone())
                };
                let sources: Vec<usize> = from.parts.iter().map(source).collect();
                let start = (looped && run.rule.counts()).then(|| {
                    let count = |turn: &Turn| scalar::from_f64(self.dtype, turn.had as f64);
                    let counts: Vec<u64> = same.iter().step_by(trip).map(count).collect();
                    let list = Memory::constants(self.dtype, &counts, Affine::default());
                    let steps = nest(0, vec![0; dims.len()], size, 0);
                    let operand = block.operand(list, Pattern::Uniform, steps);
                    block.node(Node::Read { operand, phase: 0 })
                });
                for (phase, turn) in same.iter().take(trip).enumerate() {
                    let had = match start {
                        Some(start) => {
                            let since = block.number(turn.had - same[0].had);
                            block.node(Node::Apply(Op::Add, vec![start, since]))
                        }
                        None => block.number(turn.had),
                    };
                    let next = block.read(&sources, phase);
                    total = block.take(turn, total, next, had);
                }
            }
            // Each part is written after all have been read.
            for (&operand, node) in to.iter().zip(total) {
                block.routine.nodes.push(Node::Apply(Op::Bitcast(self.dtype), vec![node]));
                let nodes = vec![block.routine.nodes.len() - 1];
                block.routine.writes.push(Write {
                    operand,
                    nodes,
                    combine: None,
                    accumulates: false,
                });
            }
            let counts = nest(from.rows, dims.to_vec(), (turns.len() / trip) as i64, cols);
            self.steps.push(Step::strided(
                Action::Run(x86::compile(block.routine)?),
                &counts,
                block.streams,
            ));
        }
        Ok(())
    }
}
