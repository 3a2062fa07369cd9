//! Wraps a routine's bodies in their loops and encodes it all.
//!
//! The code is `extern "sysv64" fn(arguments: *mut i64, work: *mut u8)`. The arguments are the
//! rows, the columns, and for each operand its address and what to add to it after a row.

use iced_x86::{Code, Encoder, IcedError, Instruction, MemoryOperand, OpKind, Register};
use qfuse_ir::{DType, Op, scalar};

use super::allocate::{Allocated, Real, allocate};
use super::body::{Trip, lower};
use super::inst::{Address, Arg, Emitter, Inst, TAIL_COUNT};
use super::opcodes::STREAMING;
use crate::schedule::routine::{Pattern, Routine, lanes, weight};

const ARGUMENTS: Register = Register::RDI;
const WORK: Register = Register::RBP;
const ROWS: Register = Register::RSI;
/// The columns left in this row.
const COLS: Register = Register::RDX;
/// The cursors of the first operands. Those of the rest stay among the arguments.
const CURSORS: [Register; 8] = [
    Register::R8,
    Register::R9,
    Register::R10,
    Register::RBX,
    Register::R12,
    Register::R13,
    Register::R14,
    Register::R15,
];
const CALLEE_SAVED: [Register; 6] =
    [Register::RBX, Register::RBP, Register::R12, Register::R13, Register::R14, Register::R15];
/// An odd number, which with the return address and the six above keeps the stack aligned.
const CALLER_SAVED: [Register; 7] =
    [ARGUMENTS, ROWS, COLS, Register::R8, Register::R9, Register::R10, Register::RAX];
/// A column loop is unrolled to about this many nodes, and at most this many columns.
const TRIP_NODES: i64 = 128;
const TRIP_COLUMNS: i64 = 128;

pub struct Assembled {
    /// The constant pool, and then the code.
    pub bytes: Vec<u8>,
    pub entry: usize,
    /// A second entry, to the same code with stores that pass the cache by. Each streamed operand's
    /// address and step between rows must be a multiple of the number beside it.
    pub streaming: Option<(usize, i64)>,
    pub work_bytes: usize,
}

type Encoded<T = ()> = Result<T, IcedError>;

struct Assembler<'a> {
    routine: &'a Routine,
    encoder: Encoder,
    position: u64,
    /// The end of each forward jump, and its target.
    patches: Vec<(u64, u64)>,
    /// In the streaming code, the widest store that has been streamed so far.
    streamed: Option<i64>,
}

pub fn assemble(routine: &Routine) -> Encoded<Assembled> {
    let most = TRIP_COLUMNS / lanes(routine.isa);
    let weight = weight(&routine.nodes, routine.operands.iter().map(|operand| operand.pattern));
    let unrolled = 1 << (TRIP_NODES / weight).clamp(1, most).ilog2();
    let blocks = routine.operands.iter().filter_map(|operand| match operand.pattern {
        Pattern::Summed(sums) => Some(sums.width * sums.turns / lanes(routine.isa)),
        _ => None,
    });
    let trips = match routine.vectors.or(blocks.max()) {
        Some(vectors) => vec![Trip::Vectors(vectors)],
        None if unrolled > 1 => vec![Trip::Vectors(unrolled), Trip::Vectors(1), Trip::Tail],
        None => vec![Trip::Vectors(1), Trip::Tail],
    };
    let mut emitter = Emitter::new(routine.isa);
    let bodies = trips.iter().map(|&trip| lower(routine, &mut emitter, trip)).collect();
    let allocated = allocate(&mut emitter, bodies);

    let entry = emitter.pool.len();
    let mut a = Assembler {
        routine,
        encoder: Encoder::new(64),
        position: entry as u64,
        patches: Vec::new(),
        streamed: None,
    };
    a.encoder.set_buffer(emitter.pool);
    a.function(&trips, &allocated)?;
    let second = a.position as usize;
    if routine.operands.iter().any(|operand| operand.streamed) {
        a.streamed = Some(0);
        a.function(&trips, &allocated)?;
    }
    let streaming = a.streamed.filter(|&widest| widest > 0).map(|widest| (second, widest));

    let mut bytes = a.encoder.take_buffer();
    for (end, target) in a.patches {
        bytes[end as usize - 4..end as usize]
            .copy_from_slice(&((target - end) as u32).to_le_bytes());
    }
    if streaming.is_none() {
        bytes.truncate(second);
    }
    Ok(Assembled { bytes, entry, streaming, work_bytes: emitter.work as usize })
}

fn at(base: Register, offset: i64) -> MemoryOperand {
    MemoryOperand::with_base_displ(base, offset)
}

fn argument(position: usize) -> MemoryOperand {
    at(ARGUMENTS, 8 * position as i64)
}

/// The instructions that load an element of this size into `r11` and store it, and that part of `r11`.
fn element_moves(size: i64) -> (Code, Code, Register) {
    match size {
        1 => (Code::Movzx_r64_rm8, Code::Mov_rm8_r8, Register::R11L),
        2 => (Code::Movzx_r64_rm16, Code::Mov_rm16_r16, Register::R11W),
        4 => (Code::Movsxd_r64_rm32, Code::Mov_rm32_r32, Register::R11D),
        _ => (Code::Mov_r64_rm64, Code::Mov_rm64_r64, Register::R11),
    }
}

/// The ops that generated code may ask [`apply_lanes`] for.
fn callable() -> impl Iterator<Item = Op> {
    Op::all().map(|entry| entry.0).chain(DType::all().map(Op::Cast))
}

/// What [`Inst::Call`] calls. `request` packs the positions of the op and the dtype, and the lanes.
unsafe extern "sysv64" fn apply_lanes(work: *mut u8, request: u64) {
    let [op, dtype, lanes, ..] = request.to_le_bytes().map(usize::from);
    let (Some(op), Some(dtype)) = (callable().nth(op), DType::all().nth(dtype)) else { return };
    // SAFETY: generated code passes working memory with room for two values of 64-bit lanes.
    let work = unsafe { std::slice::from_raw_parts_mut(work, 16 * lanes) };
    let (from, to) = (
        dtype.size() as usize,
        if let Op::Cast(to) = op { to.size() } else { dtype.size() } as usize,
    );
    if let (Op::Div | Op::Rem, DType::I64) = (op, dtype) {
        let (dividends, divisors) = work.as_chunks_mut::<8>().0.split_at_mut(lanes);
        for (a, b) in dividends.iter_mut().zip(divisors) {
            let operands = [u64::from_le_bytes(*a), u64::from_le_bytes(*b), 0];
            *a = scalar::eval(op, DType::I64, operands).to_le_bytes();
        }
        return;
    }
    let mut results = [0; 16];
    for (lane, result) in results.iter_mut().enumerate().take(lanes) {
        let [a, b] = [0, 8 * lanes].map(|start| {
            work[start + lane * from..][..from]
                .iter()
                .rfold(0, |bits, &byte| bits << 8 | byte as u64)
        });
        *result = scalar::eval(op, dtype, [a, b, 0]);
    }
    work.chunks_mut(to)
        .zip(&results[..lanes])
        .for_each(|(lane, result)| lane.copy_from_slice(&result.to_le_bytes()[..to]));
}

impl Assembler<'_> {
    fn put(&mut self, instruction: Instruction) -> Encoded {
        self.position += self.encoder.encode(&instruction, self.position)? as u64;
        Ok(())
    }

    /// Runs `skipped` unless the jump is taken.
    fn unless(&mut self, jump: Code, skipped: impl FnOnce(&mut Self) -> Encoded) -> Encoded {
        self.put(Instruction::with_branch(jump, self.position)?)?;
        let end = self.position;
        skipped(self)?;
        self.patches.push((end, self.position));
        Ok(())
    }

    fn function(&mut self, trips: &[Trip], allocated: &Allocated) -> Encoded {
        self.enter()?;
        self.insts(&allocated.prologue)?;
        let row = self.position;
        if self.routine.vectors.is_none() {
            self.put(Instruction::with2(Code::Mov_r64_rm64, COLS, argument(1))?)?;
        }
        trips.iter().zip(&allocated.bodies).try_for_each(|(&trip, body)| self.trip(trip, body))?;
        self.next_row(row)?;
        self.leave()
    }

    /// The streaming form of a store, where that is wanted. A trip's stores cover its columns with
    /// no gap, widest first, and trips are powers of two or whole rows. So each is aligned if its row is.
    fn maybe_streamed(&mut self, code: Code, args: &[Arg<Real>]) -> Code {
        if let [Arg::Memory(Address::Operand(operand, offset)), Arg::Vector(_, bytes)] = *args
            && let Some(widest) = &mut self.streamed
            && let Some(found) = STREAMING.iter().find(|entry| entry.0 == code)
            && self.routine.operands[operand].streamed
            && offset % bytes == 0
        {
            *widest = bytes.max(*widest);
            return found.1;
        }
        code
    }

    fn enter(&mut self) -> Encoded {
        CALLEE_SAVED
            .iter()
            .try_for_each(|&register| self.put(Instruction::with1(Code::Push_r64, register)?))?;
        self.put(Instruction::with2(Code::Mov_r64_rm64, WORK, Register::RSI)?)?;
        self.put(Instruction::with2(Code::Mov_r64_rm64, ROWS, argument(0))?)?;
        let cursors = CURSORS.iter().take(self.routine.operands.len());
        cursors.enumerate().try_for_each(|(n, &cursor)| {
            self.put(Instruction::with2(Code::Mov_r64_rm64, cursor, argument(2 + 2 * n))?)
        })
    }

    fn leave(&mut self) -> Encoded {
        self.put(Instruction::with(Code::VEX_Vzeroupper))?;
        CALLEE_SAVED
            .iter()
            .rev()
            .try_for_each(|&register| self.put(Instruction::with1(Code::Pop_r64, register)?))?;
        self.put(Instruction::with(Code::Retnq))
    }

    fn trip(&mut self, trip: Trip, body: &[Inst<Real>]) -> Encoded {
        let cols = match trip {
            Trip::Vectors(_) if self.routine.vectors.is_some() => return self.insts(body),
            Trip::Vectors(vectors) => vectors * lanes(self.routine.isa),
            Trip::Tail => 1,
        };
        let enough = Instruction::with2(Code::Cmp_rm64_imm32, COLS, cols as i32)?;
        self.put(enough)?;
        self.unless(Code::Jl_rel32_64, |a| {
            let top = a.position;
            if trip == Trip::Tail {
                let count = a.address(TAIL_COUNT)?;
                a.put(Instruction::with2(Code::Mov_rm64_r64, count, COLS)?)?;
                return a.insts(body);
            }
            a.insts(body)?;
            for (n, operand) in
                a.routine.operands.iter().enumerate().filter(|entry| entry.1.advance(cols) != 0)
            {
                a.put(match CURSORS.get(n) {
                    Some(&cursor) => Instruction::with2(
                        Code::Add_rm64_imm32,
                        cursor,
                        operand.advance(cols) as i32,
                    )?,
                    None => Instruction::with2(
                        Code::Add_rm64_imm32,
                        argument(2 + 2 * n),
                        operand.advance(cols) as i32,
                    )?,
                })?;
            }
            a.put(Instruction::with2(Code::Sub_rm64_imm32, COLS, cols as i32)?)?;
            a.put(enough)?;
            a.put(Instruction::with_branch(Code::Jge_rel32_64, top)?)
        })
    }

    fn next_row(&mut self, top: u64) -> Encoded {
        for n in 0..self.routine.operands.len() {
            if let Some(&cursor) = CURSORS.get(n) {
                self.put(Instruction::with2(Code::Add_r64_rm64, cursor, argument(3 + 2 * n))?)?;
            } else {
                self.put(Instruction::with2(
                    Code::Mov_r64_rm64,
                    Register::RAX,
                    argument(3 + 2 * n),
                )?)?;
                self.put(Instruction::with2(
                    Code::Add_rm64_r64,
                    argument(2 + 2 * n),
                    Register::RAX,
                )?)?;
            }
        }
        self.put(Instruction::with1(Code::Dec_rm64, ROWS)?)?;
        self.put(Instruction::with_branch(Code::Jg_rel32_64, top)?)
    }

    /// The memory operand for an address. It may use `rax`, so an instruction has only one.
    fn address(&mut self, address: Address) -> Encoded<MemoryOperand> {
        Ok(match address {
            Address::Work(offset) => at(WORK, offset),
            Address::Pool(offset) => MemoryOperand::with_base_displ_size(Register::RIP, offset, 8),
            Address::Operand(n, offset) if n < CURSORS.len() => at(CURSORS[n], offset),
            Address::Operand(n, offset) => {
                self.put(Instruction::with2(
                    Code::Mov_r64_rm64,
                    Register::RAX,
                    argument(2 + 2 * n),
                )?)?;
                at(Register::RAX, offset)
            }
        })
    }

    fn insts(&mut self, insts: &[Inst<Real>]) -> Encoded {
        insts.iter().try_for_each(|inst| match *inst {
            Inst::Machine { code, ref args, mask, .. } => self.machine(code, args, mask),
            Inst::CopyTail { to, from, size, count } => self.copy_tail(to, from, size, count),
            Inst::Gather { table, size, work } => self.gather(table, size, work),
            Inst::Call { op, dtype, work } => self.call(op, dtype, work),
        })
    }

    fn machine(&mut self, code: Code, args: &[Arg<Real>], mask: Option<Real>) -> Encoded {
        let mut instruction = Instruction::default();
        instruction.set_code(if mask.is_none() { self.maybe_streamed(code, args) } else { code });
        instruction.set_op_mask(mask.map_or(Register::None, |real| Register::K1 + real as u32));
        for (position, &arg) in (0..).zip(args) {
            match arg {
                Arg::Vector(real, bytes) => {
                    let first =
                        [Register::XMM0, Register::YMM0, Register::ZMM0][bytes as usize / 32];
                    instruction.try_set_op_register(position, first + real as u32)?;
                }
                Arg::Mask(real) => {
                    instruction.try_set_op_register(position, Register::K1 + real as u32)?
                }
                Arg::Immediate(value) => {
                    instruction.try_set_op_kind(position, OpKind::Immediate8)?;
                    instruction.set_immediate8(value);
                }
                Arg::Memory(address) => {
                    let memory = self.address(address)?;
                    instruction.try_set_op_kind(position, OpKind::Memory)?;
                    instruction.set_memory_base(memory.base);
                    instruction.set_memory_displacement64(memory.displacement as u64);
                    instruction.set_memory_displ_size(memory.displ_size);
                }
            }
        }
        self.put(instruction)
    }

    fn copy_tail(&mut self, to: Address, from: Address, size: i64, count: i64) -> Encoded {
        let (load, store, part) = element_moves(size);
        let last = |memory: MemoryOperand| {
            MemoryOperand::with_base_index_scale_displ_size(
                memory.base,
                Register::RCX,
                size as u32,
                memory.displacement - size,
                1,
            )
        };
        let (to, from) = (last(self.address(to)?), last(self.address(from)?));
        self.put(Instruction::with3(
            Code::Imul_r64_rm64_imm32,
            Register::RCX,
            COLS,
            count as i32,
        )?)?;
        let top = self.position;
        self.put(Instruction::with2(load, Register::R11, from)?)?;
        self.put(Instruction::with2(store, to, part)?)?;
        self.put(Instruction::with1(Code::Dec_rm64, Register::RCX)?)?;
        self.put(Instruction::with_branch(Code::Jg_rel32_64, top)?)
    }

    /// Single loads are as quick as the gather instruction, and never read past a narrow element.
    fn gather(&mut self, table: Address, size: i64, work: i64) -> Encoded {
        let (load, store, part) = element_moves(size);
        let (table, lanes) = (self.address(table)?, lanes(self.routine.isa));
        let element = MemoryOperand::with_base_index_scale(table.base, Register::RCX, size as u32);
        for lane in 0..lanes {
            let (position, result) =
                (at(WORK, work + 4 * lane), at(WORK, work + 4 * lanes + size * lane));
            self.put(Instruction::with2(Code::Mov_r32_rm32, Register::ECX, position)?)?;
            self.put(Instruction::with2(load, Register::R11, element)?)?;
            self.put(Instruction::with2(store, result, part)?)?;
        }
        Ok(())
    }

    fn call(&mut self, op: Op, dtype: DType, work: i64) -> Encoded {
        let position = callable().position(|known| known == op).unwrap_or(0) as u64;
        let request = position | (dtype as u64) << 8 | (lanes(self.routine.isa) as u64) << 16;
        self.put(Instruction::with(Code::VEX_Vzeroupper))?;
        CALLER_SAVED
            .iter()
            .try_for_each(|&register| self.put(Instruction::with1(Code::Push_r64, register)?))?;
        self.put(Instruction::with2(Code::Lea_r64_m, Register::RDI, at(WORK, work))?)?;
        self.put(Instruction::with2(Code::Mov_r64_imm64, Register::RSI, request)?)?;
        self.put(Instruction::with2(
            Code::Mov_r64_imm64,
            Register::RAX,
            apply_lanes as *const () as u64,
        )?)?;
        self.put(Instruction::with1(Code::Call_rm64, Register::RAX)?)?;
        CALLER_SAVED
            .iter()
            .rev()
            .try_for_each(|&register| self.put(Instruction::with1(Code::Pop_r64, register)?))
    }
}
