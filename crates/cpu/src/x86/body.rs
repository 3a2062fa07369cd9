//! Lowers one trip through a routine's column loop.

use iced_x86::Code;
use qfuse_ir::{DType, Op};
use rustc_hash::FxHashMap;

use super::inst::{Address, Arg, Emitter, Inst, TAIL_COUNT, Virtual};
use super::ops::Registers;
use crate::schedule::routine::{Node, Operand, Pattern, Routine, Write, lanes};

/// The columns that a trip covers.
#[derive(Clone, Copy, PartialEq)]
pub enum Trip {
    Vectors(i64),
    /// Fewer than a vector. They pass through working memory, so nothing past them is touched.
    Tail,
}

struct Body<'a> {
    routine: &'a Routine,
    emitter: &'a mut Emitter,
    trip: Trip,
    /// The value of each phase of an operand, by the operand and the byte offset it was read at.
    read: FxHashMap<(usize, i64), Vec<Registers>>,
    /// What each write to [`Pattern::Lanes`] has combined so far.
    gathered: FxHashMap<usize, Registers>,
}

pub fn lower(routine: &Routine, emitter: &mut Emitter, trip: Trip) -> Vec<Inst<Virtual>> {
    let mut body =
        Body { routine, emitter, trip, read: FxHashMap::default(), gathered: FxHashMap::default() };
    let vectors = if let Trip::Vectors(vectors) = trip { vectors } else { 1 };
    let cols = vectors * lanes(routine.isa);
    for (position, operand) in routine.operands.iter().enumerate() {
        if matches!(operand.pattern, Pattern::Ahead(_)) && trip != Trip::Tail {
            for offset in (0..operand.advance(cols)).step_by(64) {
                body.emitter.effect(
                    Code::Prefetcht1_m8,
                    &[Arg::Memory(Address::Operand(position, offset))],
                );
            }
        }
    }
    (0..cols).step_by(lanes(routine.isa) as usize).for_each(|col| body.vector(col));
    for write in &routine.writes {
        if let Some(total) = body.gathered.remove(&write.operand) {
            body.put(write, Address::Operand(write.operand, 0), total);
        }
    }
    std::mem::take(&mut emitter.insts)
}

impl Body<'_> {
    fn vector(&mut self, col: i64) {
        let mut values: Vec<(DType, Registers)> = Vec::new();
        for (position, node) in self.routine.nodes.iter().enumerate() {
            values.push(match node {
                Node::Const(dtype, bits) => (*dtype, self.emitter.constant(*dtype, *bits)),
                Node::Read { operand, phase } => (
                    self.routine.operands[*operand].dtype,
                    self.read(*operand, col)[*phase].clone(),
                ),
                &Node::Lookup { operand, position } => self.lookup(operand, values[position].1[0]),
                Node::Apply(op, operands) => {
                    let (last, args) =
                        (operands[operands.len() - 1], operands.iter().map(|&node| &values[node]));
                    let (dtypes, args): (Vec<DType>, Vec<&Registers>) =
                        args.map(|(dtype, registers)| (dtype, registers)).unzip();
                    let count = if let Node::Const(_, bits) = self.routine.nodes[last] {
                        Some(bits)
                    } else {
                        None
                    };
                    (
                        op.result(&dtypes).unwrap_or(dtypes[0]),
                        self.emitter.apply(*op, values[last].0, &args, count),
                    )
                }
            });
            for write in self
                .routine
                .writes
                .iter()
                .filter(|write| write.nodes.iter().max() == Some(&position))
            {
                self.write(
                    write,
                    col,
                    write.nodes.iter().map(|&node| values[node].1.clone()).collect(),
                );
            }
        }
    }

    fn lookup(&mut self, operand: usize, position: Virtual) -> (DType, Registers) {
        let Operand { dtype, pattern, .. } = self.routine.operands[operand];
        let length = if let Pattern::Table(length) = pattern { length } else { 1 };
        let found = self.emitter.lookup(dtype, Address::Operand(operand, 0), length, position);
        (dtype, if dtype == DType::Bool { vec![self.emitter.nonzero(found[0])] } else { found })
    }

    fn copy_tail(&mut self, operand: &Operand, to: Address, from: Address) {
        let size = operand.dtype.size();
        self.emitter.insts.push(Inst::CopyTail {
            to,
            from,
            size,
            count: operand.advance(1) / size,
        });
    }

    fn staging(&mut self, operand: &Operand) -> Address {
        Address::Work(self.emitter.reserve(operand.advance(lanes(self.routine.isa))))
    }

    fn read(&mut self, position: usize, col: i64) -> &[Registers] {
        let operand = self.routine.operands[position];
        let (dtype, offset) = (operand.dtype, operand.advance(col));
        if !self.read.contains_key(&(position, offset)) {
            let mut address = Address::Operand(position, offset);
            if self.trip == Trip::Tail && !operand.padded && operand.pattern != Pattern::Uniform {
                let staging = self.staging(&operand);
                self.copy_tail(&operand, staging, std::mem::replace(&mut address, staging));
            }
            let e = &mut *self.emitter;
            let mut phases = match operand.pattern {
                Pattern::Uniform => vec![e.load_uniform(dtype, address)],
                Pattern::Repeated(count) => vec![e.load_repeated(dtype, address, count)],
                Pattern::Folded(count, op) => vec![e.load_folded(dtype, address, count, op)],
                Pattern::Interleaved(count) => {
                    let registers = e.load(dtype, address, count);
                    e.deinterleave(dtype.size(), registers, count)
                }
                _ => vec![e.load(dtype, address, 1)],
            };
            if dtype == DType::Bool {
                phases[0][0] = e.nonzero(phases[0][0]);
            }
            self.read.insert((position, offset), phases);
        }
        &self.read[&(position, offset)]
    }

    fn write(&mut self, write: &Write, col: i64, mut phases: Vec<Registers>) {
        let (operand, e) = (self.routine.operands[write.operand], &mut *self.emitter);
        let dtype = operand.dtype;
        if dtype == DType::Bool {
            phases[0] = e.apply(Op::Cast(DType::I32), dtype, &[&phases[0]], None);
        }
        let mut registers = e.interleave(dtype.size(), phases);
        match (operand.pattern, write.combine) {
            (Pattern::Lanes, Some(op)) => {
                if self.trip == Trip::Tail {
                    let (lane, count) =
                        (e.table(4, |lane| lane as u64), e.load_uniform(DType::I32, TAIL_COUNT));
                    let (inside, identity) = (
                        e.compare(Op::Lt, DType::I32, lane, count[0]),
                        e.constant(dtype, op.identity(dtype).unwrap_or(0)),
                    );
                    registers = e.select(dtype, inside, &registers, &identity);
                }
                if let Some(total) = self.gathered.get(&write.operand) {
                    registers = e.apply(op, dtype, &[total, &registers], None);
                }
                self.gathered.insert(write.operand, registers);
            }
            _ => self.put(write, Address::Operand(write.operand, operand.advance(col)), registers),
        }
    }

    fn put(&mut self, write: &Write, address: Address, mut registers: Registers) {
        let operand = self.routine.operands[write.operand];
        if let (Some(op), true) = (write.combine, write.accumulates) {
            let held = self.emitter.load(operand.dtype, address, 1);
            registers = self.emitter.apply(op, operand.dtype, &[&held, &registers], None);
        }
        if self.trip == Trip::Tail && operand.pattern != Pattern::Lanes {
            let staging = self.staging(&operand);
            self.emitter.store(operand.dtype, staging, &registers);
            self.copy_tail(&operand, address, staging);
        } else {
            self.emitter.store(operand.dtype, address, &registers);
        }
    }
}
