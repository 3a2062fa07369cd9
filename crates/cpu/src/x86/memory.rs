//! Loads, stores and the shuffles between memory order and lanes.
//!
//! One shuffle does most of the work: `unzip` parts the even elements of two registers from the
//! odd. Repeating it undoes any interleaving by a power of two, and combining its two results
//! folds neighbouring lanes, so a vector's worth of reductions finish together.

use iced_x86::Code;
use qfuse_ir::{DType, Op};

use super::inst::{Address, Arg, Emitter, Form, Inst, Source, Virtual};
use super::opcodes::*;
use super::ops::Registers;
use crate::schedule::routine::SHORT_TABLE;

impl Emitter {
    fn load_register(&mut self, dtype: DType, address: Address) -> Virtual {
        let opcode = match dtype {
            DType::I8 => PMOVSXBD,
            DType::I16 => PMOVSXWD,
            _ => [PMOVZXBD, PMOVZXWD, LOAD, LOAD][dtype.size().ilog2() as usize],
        };
        let register = self.op(opcode, &[Arg::Memory(address)]);
        match dtype.size() {
            2 if dtype != DType::I16 => self.note(register, Source::Words(Arg::Memory(address))),
            4 => self.note(register, Source::Memory(address)),
            _ => register,
        }
    }

    /// The 16-bit elements that `x` was loaded from, each in the top half of its lane. On AVX2 a
    /// shuffle does that alone, since the load fills both halves of a register.
    pub fn load_raised(&mut self, x: Virtual) -> Option<Virtual> {
        let Some(&Source::Words(words @ Arg::Memory(_))) = self.sources.get(&x) else {
            return None;
        };
        self.has(BROADCAST128).then(|| {
            let twice = self.op(BROADCAST128, &[words]);
            let picks = self.table(4, |lane| (0x0100_8080 + lane * 0x0202_0000) as u64);
            self.on(PSHUFB, &[twice, picks])
        })
    }

    /// The registers of `count` vectors of elements, in memory order. A `Bool` is left a number.
    pub fn load(&mut self, dtype: DType, address: Address, count: i64) -> Registers {
        let bytes = dtype.size().min(4) * self.width / 4;
        let registers = count * (dtype.size() / 4).max(1);
        (0..registers).map(|n| self.load_register(dtype, address.plus(n * bytes))).collect()
    }

    /// One element in every lane.
    pub fn load_uniform(&mut self, dtype: DType, address: Address) -> Registers {
        let opcode =
            [PBROADCASTB, PBROADCASTW, PBROADCASTD, PBROADCASTQ][dtype.size().ilog2() as usize];
        let lanes = self.op(opcode, &[Arg::Memory(address)]);
        match dtype.size() {
            8 => vec![lanes; 2],
            4 => vec![lanes],
            _ => vec![self.wrap(lanes, dtype)],
        }
    }

    /// Each element in `count` adjacent lanes. It reads a whole vector.
    pub fn load_repeated(&mut self, dtype: DType, address: Address, count: i64) -> Registers {
        if count == self.width / 4 {
            return self.load_uniform(dtype, address);
        }
        let words = (dtype.size() / 4).max(1);
        let (source, lanes) = (self.load_register(dtype, address), self.width / 4);
        let spread = |half| {
            let picks = self.table(4, |lane| {
                ((half * lanes + lane) / words / count * words + lane % words) as u64
            });
            self.on(PERMD, &[picks, source])
        };
        (0..words).map(spread).collect()
    }

    /// The elements of a table at each lane's position. A `Bool` is left a number.
    pub fn lookup(
        &mut self,
        dtype: DType,
        table: Address,
        length: i64,
        position: Virtual,
    ) -> Registers {
        if length > SHORT_TABLE || dtype.size() == 8 {
            // The lanes past the last column hold anything.
            let last = self.splat(DType::I32, length as u64 - 1);
            let (inside, work) = (self.on(PMINUD, &[position, last]), self.reserve(3 * self.width));
            self.effect(STORE.on(self.isa), &[Arg::Memory(Address::Work(work)), self.arg(inside)]);
            self.insts.push(Inst::Gather { table, size: dtype.size(), work });
            return self.load(dtype, Address::Work(work + self.width), 1);
        }
        let lanes = self.width / 4;
        let parts = self.load(dtype, table, (length - 1) / lanes + 1);
        let mut found = vec![self.on(PERMD, &[position, parts[0]])];
        for (n, &part) in (1..).zip(&parts[1..]) {
            let before = self.splat(DType::I32, (n * lanes - 1) as u64);
            let here = self.compare(Op::Lt, DType::I32, before, position);
            let picked = vec![self.on(PERMD, &[position, part])];
            found = self.select(DType::I32, here, &picked, &found);
        }
        found
    }

    /// The low `size` bytes of each lane, side by side.
    pub fn pack(&mut self, x: Virtual, size: i64) -> Virtual {
        if let (2, Some(&Source::Words(Arg::Vector(words, _)))) = (size, self.sources.get(&x)) {
            return words;
        }
        let x = self.with_low_bits_of(x, 8 * size as u32);
        if self.has_masks() {
            let opcode = if size == 1 { PMOVDB } else { PMOVDW };
            return self.emit(opcode.on(self.isa), Form::Plain, size * 16, &[self.arg(x)], None);
        }
        let bytes = self.table(1, |byte| (byte % 16 / size * 4 + byte % size) as u64 % 16);
        let within_halves = self.on(PSHUFB, &[x, bytes]);
        let words = self.table(4, |word| (word / size * 4 + word % size) as u64 % 8);
        self.on(PERMD, &[words, within_halves])
    }

    /// How many registers are best stored together: those that fill one with their low bits.
    pub fn stored_together(&self, dtype: DType, x: Virtual) -> usize {
        let is_packed = matches!(self.sources.get(&x), Some(Source::Words(Arg::Vector(..))));
        if is_packed { 1 } else { 4 / dtype.size().min(4) as usize }
    }

    /// The low bits of two or four registers, side by side.
    fn pack_together(&mut self, dtype: DType, registers: &[Virtual]) -> Virtual {
        let packed = if self.has_masks() {
            self.pack_by_merging(dtype.size(), registers)
        } else {
            self.pack_by_saturating(dtype.size(), registers)
        };
        // Each 16 bytes now have a part of every register.
        let (each, parts) = (dtype.size(), self.width / 16);
        let order =
            self.table(4, |n| (n / each % parts * 4 + n / each / parts * each + n % each) as u64);
        self.on(PERMD, &[order, packed])
    }

    fn pack_by_saturating(&mut self, size: i64, registers: &[Virtual]) -> Virtual {
        let clean: Registers = registers.iter().map(|&x| self.wrap(x, DType::raw(size))).collect();
        let words: Registers = clean.chunks(2).map(|pair| self.on(PACKUSDW, pair)).collect();
        if let [only] = words[..] { only } else { self.on(PACKUSWB, &words) }
    }

    /// A shuffle of each register fills its own bytes of the result. It also does a shift by bytes.
    fn pack_by_merging(&mut self, size: i64, registers: &[Virtual]) -> Virtual {
        let mut packed = None;
        for (n, &register) in (0..).zip(registers) {
            let x = self.with_low_bits_of(register, 8 * size as u32);
            let (x, first) = match self.sources.get(&x) {
                Some(&Source::ShiftedRight(whole, by))
                    if by % 8 == 0 && by as i64 / 8 + size <= 4 =>
                {
                    (whole, by as i64 / 8)
                }
                _ => (x, 0),
            };
            let picks = self.table(1, |byte| (byte / size % 4 * 4 + first + byte % size) as u64);
            packed = Some(match packed {
                None => self.on(PSHUFB, &[x, picks]),
                Some(earlier) => {
                    let own = self.mask(|byte| byte % 16 / (4 * size) == n);
                    let args = [earlier, x, picks].map(|register| self.arg(register));
                    self.emit(PSHUFB.on(self.isa), Form::Tied, self.width, &args, Some(own))
                }
            });
        }
        packed.expect("there are registers to pack")
    }

    /// Stores the low bits of registers that are in memory order.
    pub fn store(&mut self, dtype: DType, address: Address, registers: &[Virtual]) {
        let (bytes, count) = (dtype.size().min(4) * self.width / 4, registers.len());
        let most = self.stored_together(dtype, registers[0]);
        if count > 1 && (count == most || (count * 2 == most && self.has_masks())) {
            let packed = self.pack_together(dtype, registers);
            return self.store_bytes(address, packed, count as i64 * bytes);
        }
        for (n, &register) in (0..).zip(registers) {
            let packed =
                if bytes < self.width { self.pack(register, dtype.size()) } else { register };
            self.store_bytes(address.plus(n * bytes), packed, bytes);
        }
    }

    fn store_bytes(&mut self, address: Address, register: Virtual, bytes: i64) {
        let code = match bytes {
            8 => Code::VEX_Vmovq_xmmm64_xmm,
            _ if bytes == self.width => STORE.on(self.isa),
            16 if self.has_masks() => Code::EVEX_Vmovups_xmmm128_k1z_xmm,
            16 => Code::VEX_Vmovups_xmmm128_xmm,
            _ => Code::EVEX_Vmovups_ymmm256_k1z_ymm,
        };
        self.effect(code, &[Arg::Memory(address), Arg::Vector(register, bytes.max(16))]);
    }

    /// Picks elements of `size` bytes from two registers: `pick(n)` counts through both.
    fn permute_two(
        &mut self,
        size: i64,
        a: Virtual,
        b: Virtual,
        pick: impl Fn(i64) -> i64,
    ) -> Virtual {
        let words = size / 4;
        let picks = self.table(4, |word| (pick(word / words) * words + word % words) as u64);
        self.tied(PERMT2D, [a, picks, b])
    }

    /// The even and the odd elements, in an order that [`Emitter::settle`] corrects.
    fn unzip_unsettled(&mut self, size: i64, a: Virtual, b: Virtual) -> [Virtual; 2] {
        match size {
            _ if self.has_masks() => {
                [0, 1].map(|odd| self.permute_two(size, a, b, |n| 2 * n + odd))
            }
            4 => [0x88, 0xdd].map(|picks| self.with(SHUFPS, &[a, b], picks)),
            _ => [PUNPCKLQDQ, PUNPCKHQDQ].map(|opcode| self.on(opcode, &[a, b])),
        }
    }

    /// AVX2 shuffles within each half of a register, which leaves the middle quarters swapped.
    fn settle(&mut self, x: Virtual) -> Virtual {
        if self.has_masks() { x } else { self.with(PERMQ, &[x], 0xd8) }
    }

    pub fn unzip(&mut self, size: i64, a: Virtual, b: Virtual) -> [Virtual; 2] {
        self.unzip_unsettled(size, a, b).map(|x| self.settle(x))
    }

    fn zip(&mut self, size: i64, a: Virtual, b: Virtual) -> [Virtual; 2] {
        let count = self.width / size;
        if self.has_masks() {
            return [0, count / 2]
                .map(|start| self.permute_two(size, a, b, |n| start + n / 2 + n % 2 * count));
        }
        let opcodes = if size == 4 { [PUNPCKLDQ, PUNPCKHDQ] } else { [PUNPCKLQDQ, PUNPCKHQDQ] };
        let mixed = opcodes.map(|opcode| self.on(opcode, &[a, b]));
        [0x20, 0x31].map(|halves| self.with(PERM2F128, &mixed, halves))
    }

    /// The value of each phase, from registers in memory order.
    pub fn deinterleave(&mut self, size: i64, registers: Registers, phases: i64) -> Vec<Registers> {
        if phases == 1 {
            return vec![registers];
        }
        let (even, odd) =
            registers.chunks(2).map(|pair| self.unzip(size, pair[0], pair[1]).into()).unzip();
        let (even, odd) =
            (self.deinterleave(size, even, phases / 2), self.deinterleave(size, odd, phases / 2));
        even.into_iter().zip(odd).flat_map(<[Registers; 2]>::from).collect()
    }

    /// Registers in memory order, from the value of each phase.
    pub fn interleave(&mut self, size: i64, phases: Vec<Registers>) -> Registers {
        if phases.len() == 1 {
            return phases.concat();
        }
        let [even, odd] = [0, 1].map(|odd| {
            self.interleave(size, phases.iter().skip(odd).step_by(2).cloned().collect())
        });
        even.into_iter().zip(odd).flat_map(|(a, b)| self.zip(size, a, b)).collect()
    }

    /// Loads `count` adjacent elements for each lane and combines them.
    pub fn load_folded(&mut self, dtype: DType, address: Address, count: i64, op: Op) -> Registers {
        if count == 1 {
            return self.load(dtype, address, 1);
        }
        let span = count / 2 * dtype.size() * self.width / 4;
        let registers = [0, span]
            .map(|offset| self.load_folded(dtype, address.plus(offset), count / 2, op))
            .concat();
        let fold = |pair: &[Virtual]| {
            let neighbours = self.unzip_unsettled(dtype.size(), pair[0], pair[1]);
            let combined =
                self.apply(op, dtype, &[&vec![neighbours[0]], &vec![neighbours[1]]], None);
            self.settle(combined[0])
        };
        registers.chunks(2).map(fold).collect()
    }
}
