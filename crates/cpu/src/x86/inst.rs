//! Straight-line vector instructions on virtual registers, and the emitter that collects them.

use iced_x86::Code;
use qfuse_ir::{DType, Op};
use rustc_hash::FxHashMap;

use super::opcodes::Opcode;
use crate::Isa;
use crate::schedule::routine::lanes;

/// A virtual register, written once.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Virtual(pub usize);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Class {
    Vector,
    /// An AVX-512 mask. AVX2 keeps masks in vectors.
    Mask,
    /// A vector that is never written: it is at this offset in the constant pool.
    Constant(i64),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Address {
    /// Bytes past the cursor of an operand.
    Operand(usize, i64),
    /// An offset in the working memory, which holds spills and partial vectors.
    Work(i64),
    Pool(i64),
}

impl Address {
    pub fn plus(self, bytes: i64) -> Address {
        match self {
            Address::Operand(operand, offset) => Address::Operand(operand, offset + bytes),
            Address::Work(offset) => Address::Work(offset + bytes),
            Address::Pool(offset) => Address::Pool(offset + bytes),
        }
    }
}

/// An operand of an instruction. `R` is a virtual register at first, and then a real one's number.
#[derive(Clone, Copy, Debug)]
pub enum Arg<R> {
    /// The low bytes of a vector register, this many of them.
    Vector(R, i64),
    Mask(R),
    Memory(Address),
    Immediate(u8),
}

/// How an instruction treats its operands.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Form {
    /// It writes the first and reads the rest. The last register may be memory instead.
    Folding,
    /// The same, with registers only.
    Plain,
    /// It writes the first, which shares its register with the second.
    Tied,
    /// It only reads registers.
    Effect,
}

#[derive(Clone, Debug)]
pub enum Inst<R> {
    Machine {
        code: Code,
        form: Form,
        args: Vec<Arg<R>>,
        mask: Option<R>,
    },
    /// Copies `count` elements of `size` bytes for each column that is left.
    CopyTail {
        to: Address,
        from: Address,
        size: i64,
        count: i64,
    },
    /// For each lane's position at `work`, copies that element of a table to `work` plus a vector.
    Gather {
        table: Address,
        size: i64,
        work: i64,
    },
    /// Applies an op lane by lane to the two values at this offset in working memory, in Rust.
    /// The result replaces the first. No vector register survives it.
    Call {
        op: Op,
        dtype: DType,
        work: i64,
    },
}

/// What is known of a register, and lets a later instruction take a shorter way.
#[derive(Clone, Copy)]
pub enum Source {
    /// It is the vector at this address.
    Memory(Address),
    /// Its lanes are these 16-bit elements, extended with zeros.
    Words(Arg<Virtual>),
    /// Only this many low bits of a lane can be set.
    Bits(u32),
    /// It is this many low bits of that register, extended with their sign.
    Signed(Virtual, u32),
    /// It is that float register with its sign changed.
    Negated(Virtual, DType),
    /// It is a bitwise op on these.
    Logic(Op, Virtual, Virtual),
    /// It is that register shifted right by this many bits, with zeros above.
    ShiftedRight(Virtual, u32),
}

pub struct Emitter {
    pub isa: Isa,
    /// The bytes in a register.
    pub width: i64,
    pub insts: Vec<Inst<Virtual>>,
    pub classes: Vec<Class>,
    pub pool: Vec<u8>,
    /// The bytes of working memory taken so far.
    pub work: i64,
    pub sources: FxHashMap<Virtual, Source>,
    constants: FxHashMap<Vec<u8>, Virtual>,
    /// The constant masks that this trip has loaded.
    masks: FxHashMap<u64, Virtual>,
}

/// Where the working memory holds the number of columns in a partial vector.
pub const TAIL_COUNT: Address = Address::Work(0);

impl Emitter {
    pub fn new(isa: Isa) -> Emitter {
        let width = lanes(isa) * 4;
        Emitter {
            isa,
            width,
            insts: Vec::new(),
            classes: Vec::new(),
            pool: Vec::new(),
            work: 64,
            sources: FxHashMap::default(),
            constants: FxHashMap::default(),
            masks: FxHashMap::default(),
        }
    }

    pub fn has_masks(&self) -> bool {
        self.isa == Isa::Avx512
    }

    pub fn has(&self, opcode: Opcode) -> bool {
        opcode.on(self.isa) != Code::INVALID
    }

    pub fn fresh(&mut self, class: Class) -> Virtual {
        self.classes.push(class);
        Virtual(self.classes.len() - 1)
    }

    /// Notes where a register came from, and returns it.
    pub fn note(&mut self, register: Virtual, source: Source) -> Virtual {
        self.sources.insert(register, source);
        register
    }

    /// The offset of some new working memory.
    pub fn reserve(&mut self, bytes: i64) -> i64 {
        let offset = self.work;
        self.work += (bytes + 63) / 64 * 64;
        offset
    }

    /// A constant with `element(n)` in its `n`th element of `size` bytes.
    pub fn table(&mut self, size: i64, element: impl Fn(i64) -> u64) -> Virtual {
        let bytes: Vec<u8> = (0..self.width / size)
            .flat_map(|n| element(n).to_le_bytes().into_iter().take(size as usize))
            .collect();
        if let Some(&known) = self.constants.get(&bytes) {
            return known;
        }
        let constant = self.fresh(Class::Constant(self.pool.len() as i64));
        self.pool.extend(&bytes);
        self.constants.insert(bytes, constant);
        constant
    }

    /// A constant with the same bits in every lane of `dtype`.
    pub fn splat(&mut self, dtype: DType, bits: u64) -> Virtual {
        let constant = self.table(dtype.size().max(4), |_| bits);
        if bits == 0 { self.note(constant, Source::Bits(0)) } else { constant }
    }

    /// An AVX-512 mask with a bit for each element that is `wanted`, of up to 64.
    pub fn mask(&mut self, wanted: impl Fn(i64) -> bool) -> Virtual {
        let bits = (0..64).map(|n| u64::from(wanted(n)) << n).sum();
        if let Some(&known) = self.masks.get(&bits) {
            return known;
        }
        let constant = self.table(8, |_| bits);
        let Class::Constant(offset) = self.classes[constant.0] else { unreachable!() };
        let from = [Arg::Memory(Address::Pool(offset))];
        let mask = self.emit(Code::VEX_Kmovq_kr_km64, Form::Plain, 0, &from, None);
        self.masks.insert(bits, mask);
        mask
    }

    /// The instructions of the trip that has been lowered.
    pub fn take_trip(&mut self) -> Vec<Inst<Virtual>> {
        self.masks.clear();
        std::mem::take(&mut self.insts)
    }

    /// A whole register, as an operand.
    pub fn arg(&self, register: Virtual) -> Arg<Virtual> {
        if self.classes[register.0] == Class::Mask {
            Arg::Mask(register)
        } else {
            Arg::Vector(register, self.width)
        }
    }

    /// The low half of a register, as an operand.
    pub fn half(&self, register: Virtual) -> Arg<Virtual> {
        Arg::Vector(register, self.width / 2)
    }

    /// An instruction whose result fills `bytes` of a vector, or a mask if that is 0.
    pub fn emit(
        &mut self,
        code: Code,
        form: Form,
        bytes: i64,
        sources: &[Arg<Virtual>],
        mask: Option<Virtual>,
    ) -> Virtual {
        let result = self.fresh(if bytes == 0 { Class::Mask } else { Class::Vector });
        let first = if bytes == 0 { Arg::Mask(result) } else { Arg::Vector(result, bytes) };
        self.insts.push(Inst::Machine { code, form, args: [&[first], sources].concat(), mask });
        result
    }

    /// An instruction without a result in a register.
    pub fn effect(&mut self, code: Code, args: &[Arg<Virtual>]) {
        self.insts.push(Inst::Machine {
            code,
            form: Form::Effect,
            args: args.to_vec(),
            mask: None,
        });
    }

    /// A full-width instruction.
    pub fn op(&mut self, opcode: Opcode, sources: &[Arg<Virtual>]) -> Virtual {
        self.emit(opcode.on(self.isa), Form::Folding, self.width, sources, None)
    }

    /// A full-width instruction on whole registers.
    pub fn on(&mut self, opcode: Opcode, registers: &[Virtual]) -> Virtual {
        self.op(opcode, &registers.iter().map(|&register| self.arg(register)).collect::<Vec<_>>())
    }

    /// A full-width instruction on whole registers and an immediate.
    pub fn with(&mut self, opcode: Opcode, registers: &[Virtual], immediate: u8) -> Virtual {
        let sources: Vec<_> = registers
            .iter()
            .map(|&register| self.arg(register))
            .chain([Arg::Immediate(immediate)])
            .collect();
        self.emit(opcode.on(self.isa), Form::Plain, self.width, &sources, None)
    }

    /// A full-width instruction that overwrites its first source.
    pub fn tied(&mut self, opcode: Opcode, registers: [Virtual; 3]) -> Virtual {
        self.emit(
            opcode.on(self.isa),
            Form::Tied,
            self.width,
            &registers.map(|register| self.arg(register)),
            None,
        )
    }
}
