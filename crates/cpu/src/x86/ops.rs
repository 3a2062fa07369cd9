//! Each primitive op as vector instructions.
//!
//! A value is one register of 32-bit lanes, or two of 64-bit lanes. A narrow integer is held
//! extended, a narrow float as its bits, and a `Bool` as a mask.

use iced_x86::Code;
use qfuse_ir::{DType, Op, scalar};

use super::inst::{Address, Arg, Emitter, Form, Inst, Source, Virtual};
use super::opcodes::*;

pub type Registers = Vec<Virtual>;

/// The ops that are one instruction, by `F32`, `F64`, `I32` and `I64`.
const DIRECT: [(Op, [Option<Opcode>; 4]); 16] = [
    (Op::Add, [Some(ADDPS), Some(ADDPD), Some(PADDD), Some(PADDQ)]),
    (Op::Sub, [Some(SUBPS), Some(SUBPD), Some(PSUBD), Some(PSUBQ)]),
    (Op::Mul, [Some(MULPS), Some(MULPD), Some(PMULLD), Some(PMULLQ)]),
    (Op::Div, [Some(DIVPS), Some(DIVPD), None, None]),
    (Op::Sqrt, [Some(SQRTPS), Some(SQRTPD), None, None]),
    (Op::Min, [Some(MINPS), Some(MINPD), Some(PMINSD), Some(PMINSQ)]),
    (Op::Max, [Some(MAXPS), Some(MAXPD), Some(PMAXSD), Some(PMAXSQ)]),
    (Op::MinU, [None, None, Some(PMINUD), Some(PMINUQ)]),
    (Op::MaxU, [None, None, Some(PMAXUD), Some(PMAXUQ)]),
    (Op::Abs, [None, None, Some(PABSD), Some(PABSQ)]),
    (Op::And, [Some(PAND); 4]),
    (Op::Or, [Some(POR); 4]),
    (Op::Xor, [Some(PXOR); 4]),
    (Op::Shl, [None, None, Some(PSLLVD), Some(PSLLVQ)]),
    (Op::Shr, [None, None, Some(PSRAVD), Some(PSRAVQ)]),
    (Op::ShrU, [None, None, Some(PSRLVD), Some(PSRLVQ)]),
];

fn by_width<T>(dtype: DType, narrow: T, wide: T) -> T {
    if dtype.size() == 8 { wide } else { narrow }
}

impl Emitter {
    pub fn constant(&mut self, dtype: DType, bits: u64) -> Registers {
        match dtype {
            DType::Bool => {
                let lanes = self.constant(DType::I32, bits);
                vec![self.nonzero(lanes[0])]
            }
            _ if dtype.is_int() => {
                vec![self.splat(dtype, scalar::to_i64(dtype, bits) as u64); by_width(dtype, 1, 2)]
            }
            _ => vec![self.splat(dtype, bits); by_width(dtype, 1, 2)],
        }
    }

    /// Applies an op. `dtype` is that of its last operand, and `count` a shift's constant count.
    pub fn apply(
        &mut self,
        op: Op,
        dtype: DType,
        args: &[&Registers],
        count: Option<u64>,
    ) -> Registers {
        let halves = |this: &mut Self,
                      f: &dyn Fn(&mut Self, &[Virtual]) -> Option<Virtual>|
         -> Option<Registers> {
            (0..args[0].len())
                .map(|half| f(this, &args.iter().map(|arg| arg[half]).collect::<Vec<_>>()))
                .collect()
        };
        let result = match op {
            Op::Cast(to) => self.cast(dtype, to, args[0]),
            Op::Bitcast(to) if to.size() < 4 && (to.is_int() || dtype.is_int()) => {
                let signed = |dtype: DType| dtype.is_int() && dtype.int_range().0 < 0;
                Some(if signed(to) == signed(dtype) {
                    args[0].clone()
                } else {
                    vec![self.wrap(args[0][0], to)]
                })
            }
            Op::Bitcast(_) => Some(args[0].clone()),
            Op::Select => Some(self.select(dtype, args[0][0], args[1], args[2])),
            _ if dtype == DType::Bool => {
                Some(vec![self.logic(op, args[0][0], args[args.len() - 1][0])])
            }
            _ if op.compares() => {
                halves(self, &|this, x| Some(this.compare(op, dtype, x[0], x[1])))
                    .map(|masks| self.join_masks(masks))
            }
            _ => halves(self, &|this, x| this.arithmetic(op, dtype, x, count)),
        };
        result.unwrap_or_else(|| self.call(op, dtype, args))
    }

    /// An op on one register, if it has instructions.
    pub fn arithmetic(
        &mut self,
        op: Op,
        dtype: DType,
        x: &[Virtual],
        count: Option<u64>,
    ) -> Option<Virtual> {
        let sign = 1 << (dtype.bits() - 1);
        let by_immediate = match op {
            Op::Shl => by_width(dtype, PSLLD, PSLLQ),
            Op::Shr => by_width(dtype, PSRAD, PSRAQ),
            _ => by_width(dtype, PSRLD, PSRLQ),
        };
        let column =
            [DType::F32, DType::F64, DType::I32, DType::I64].iter().position(|&t| t == dtype)?;
        let direct = DIRECT
            .iter()
            .find(|row| row.0 == op)
            .and_then(|row| row.1[column])
            .filter(|&opcode| self.has(opcode));
        let masked = |this: &mut Self, opcode, bits| {
            let constant = this.splat(dtype, bits);
            this.on(opcode, &[x[0], constant])
        };
        if let (Op::Shl, Some(16)) = (op, count)
            && let Some(raised) = self.load_raised(x[0])
        {
            return Some(raised);
        }
        Some(match (op, direct, count) {
            (Op::ShrU, _, Some(count @ ..32)) if dtype == DType::I32 => {
                let shifted = self.with(by_immediate, &x[..1], count as u8);
                self.note(shifted, Source::ShiftedRight(x[0], count as u32))
            }
            (Op::Shl | Op::Shr | Op::ShrU, Some(_), Some(count)) => {
                self.with(by_immediate, &x[..1], count.min(64) as u8)
            }
            (Op::And | Op::Or | Op::Xor, Some(opcode), _) => self.bitwise(op, opcode, x[0], x[1]),
            (_, Some(opcode), _) => self.on(opcode, x),
            (Op::Fma, ..) => self.fma(dtype, [x[0], x[1], x[2]]),
            (Op::Round | Op::Floor | Op::Ceil | Op::Trunc, ..) => {
                let mode = [Op::Round, Op::Floor, Op::Ceil, Op::Trunc]
                    .iter()
                    .position(|&mode| mode == op)?;
                self.with(by_width(dtype, ROUNDPS, ROUNDPD), x, 8 + mode as u8)
            }
            (Op::Neg, ..) if dtype.is_float() => {
                let negated = masked(self, PXOR, sign);
                self.note(negated, Source::Negated(x[0], dtype))
            }
            (Op::Abs, ..) if dtype.is_float() => masked(self, PAND, sign - 1),
            (Op::Not, ..) => masked(self, PXOR, u64::MAX),
            (Op::Neg, ..) => {
                let zero = self.splat(dtype, 0);
                self.on(by_width(dtype, PSUBD, PSUBQ), &[zero, x[0]])
            }
            // AVX2 has no minimum or maximum of 64-bit lanes.
            (Op::Min | Op::Max | Op::MinU | Op::MaxU, ..) => {
                let flip = self.splat(dtype, sign);
                let keys = [x[0], x[1]].map(|x| {
                    if matches!(op, Op::Min | Op::Max) { x } else { self.on(PXOR, &[x, flip]) }
                });
                let greater = self.on(PCMPGTQ, &keys);
                let (yes, no) =
                    if matches!(op, Op::Max | Op::MaxU) { (x[0], x[1]) } else { (x[1], x[0]) };
                self.blend(dtype, greater, yes, no)
            }
            _ => return None,
        })
    }

    /// On AVX-512 one instruction also does the bitwise op that an operand came from.
    fn bitwise(&mut self, op: Op, opcode: Opcode, a: Virtual, b: Virtual) -> Virtual {
        let inner = [(a, b), (b, a)].into_iter().find_map(|(x, y)| match self.sources.get(&y) {
            Some(&Source::Logic(inner, y, z)) if self.has(PTERNLOG) => Some((inner, [y, x, z])),
            _ => None,
        });
        let Some((inner, registers)) = inner else {
            let result = self.on(opcode, &[a, b]);
            return self.note(result, Source::Logic(op, a, b));
        };
        // The immediate is the function's value on these three columns of a truth table.
        let apply = |op, a, b| scalar::eval(op, DType::I32, [a, b, 0]);
        let table = apply(op, 0xcc, apply(inner, 0xf0, 0xaa)) as u8;
        let [y, x, z] = registers.map(|register| self.arg(register));
        let args = [y, x, z, Arg::Immediate(table)];
        self.emit(PTERNLOG.on(self.isa), Form::Tied, self.width, &args, None)
    }

    fn fma(&mut self, dtype: DType, [a, b, c]: [Virtual; 3]) -> Virtual {
        let negation_of = |x| match self.sources.get(&x) {
            Some(&Source::Negated(x, float)) if float == dtype => Some(x),
            _ => None,
        };
        let (fma, operands) = match (negation_of(a), negation_of(c)) {
            (_, Some(c)) => (FMSUB, [a, b, c]),
            (Some(a), _) => (FNMADD, [a, b, c]),
            _ => (FMADD, [a, b, c]),
        };
        self.tied(fma[by_width(dtype, 0, 1)].0, operands)
    }

    pub fn compare(&mut self, op: Op, dtype: DType, a: Virtual, b: Virtual) -> Virtual {
        let bytes = if self.has_masks() { 0 } else { self.width };
        if dtype.is_float() || self.has_masks() {
            let predicate = match op {
                Op::Eq => 0,
                Op::Lt => 1,
                Op::Le => 2,
                _ => 4,
            };
            let opcode = if dtype.is_float() {
                by_width(dtype, CMPPS, CMPPD)
            } else {
                by_width(dtype, PCMPD, PCMPQ)
            };
            return self.emit(
                opcode.on(self.isa),
                Form::Folding,
                bytes,
                &[self.arg(a), self.arg(b), Arg::Immediate(predicate)],
                None,
            );
        }
        let mask = match op {
            Op::Eq | Op::Ne => self.on(by_width(dtype, PCMPEQD, PCMPEQQ), &[a, b]),
            Op::Lt => self.on(by_width(dtype, PCMPGTD, PCMPGTQ), &[b, a]),
            _ => self.on(by_width(dtype, PCMPGTD, PCMPGTQ), &[a, b]),
        };
        if matches!(op, Op::Ne | Op::Le) { self.logic(Op::Not, mask, mask) } else { mask }
    }

    pub fn nonzero(&mut self, lanes: Virtual) -> Virtual {
        let zero = self.splat(DType::I32, 0);
        self.compare(Op::Ne, DType::I32, lanes, zero)
    }

    fn logic(&mut self, op: Op, a: Virtual, b: Virtual) -> Virtual {
        let (opcode, code) = match op {
            Op::And => (PAND, Code::VEX_Kandw_kr_kr_kr),
            Op::Or => (POR, Code::VEX_Korw_kr_kr_kr),
            Op::Xor => (PXOR, Code::VEX_Kxorw_kr_kr_kr),
            _ => (PXOR, Code::VEX_Knotw_kr_kr),
        };
        if self.has_masks() {
            return self.emit(
                code,
                Form::Plain,
                0,
                &[Arg::Mask(a), Arg::Mask(b)][..if op == Op::Not { 1 } else { 2 }],
                None,
            );
        }
        let b = if op == Op::Not { self.splat(DType::I32, u64::MAX) } else { b };
        self.on(opcode, &[a, b])
    }

    /// One mask from those of a value's registers.
    fn join_masks(&mut self, masks: Registers) -> Registers {
        match masks[..] {
            [low, high] if self.has_masks() => {
                vec![self.emit(
                    Code::VEX_Kunpckbw_kr_kr_kr,
                    Form::Plain,
                    0,
                    &[Arg::Mask(high), Arg::Mask(low)],
                    None,
                )]
            }
            [low, high] => vec![self.unzip(4, low, high)[0]],
            _ => masks,
        }
    }

    fn blend(&mut self, dtype: DType, mask: Virtual, yes: Virtual, no: Virtual) -> Virtual {
        if self.has_masks() {
            let code = by_width(dtype, PBLENDMD, PBLENDMQ).on(self.isa);
            return self.emit(
                code,
                Form::Folding,
                self.width,
                &[self.arg(no), self.arg(yes)],
                Some(mask),
            );
        }
        if let Some(Source::Bits(0)) = self.sources.get(&no) {
            return self.on(PAND, &[mask, yes]);
        }
        self.emit(
            BLENDVPS.on(self.isa),
            Form::Plain,
            self.width,
            &[no, yes, mask].map(|x| self.arg(x)),
            None,
        )
    }

    pub fn select(
        &mut self,
        dtype: DType,
        mask: Virtual,
        yes: &Registers,
        no: &Registers,
    ) -> Registers {
        if dtype == DType::Bool {
            let other = self.logic(Op::Not, mask, mask);
            let (a, b) = (self.logic(Op::And, mask, yes[0]), self.logic(Op::And, other, no[0]));
            return vec![self.logic(Op::Or, a, b)];
        }
        let masks = match yes.len() {
            1 => vec![mask],
            _ if self.has_masks() => {
                vec![
                    mask,
                    self.emit(
                        Code::VEX_Kshiftrw_kr_kr_imm8,
                        Form::Plain,
                        0,
                        &[Arg::Mask(mask), Arg::Immediate(8)],
                        None,
                    ),
                ]
            }
            _ => self.widen(PMOVSXDQ, mask),
        };
        (0..yes.len()).map(|half| self.blend(dtype, masks[half], yes[half], no[half])).collect()
    }

    /// The earliest register that has the same low bits.
    pub fn with_low_bits_of(&self, x: Virtual, count: u32) -> Virtual {
        match self.sources.get(&x) {
            Some(&Source::Signed(earlier, bits)) if bits >= count => earlier,
            _ => x,
        }
    }

    /// Extends the low bits that `dtype` has.
    pub fn wrap(&mut self, x: Virtual, dtype: DType) -> Virtual {
        let x = self.with_low_bits_of(x, dtype.bits());
        if dtype.is_int() && dtype.int_range().0 < 0 {
            let raised = self.with(PSLLD, &[x], 32 - dtype.bits() as u8);
            let extended = self.with(PSRAD, &[raised], 32 - dtype.bits() as u8);
            return self.note(extended, Source::Signed(x, dtype.bits()));
        }
        let mask = self.splat(DType::I32, dtype.mask());
        match self.sources.get(&x) {
            Some(&Source::Bits(bits)) if bits <= dtype.bits() => x,
            Some(&Source::ShiftedRight(_, by)) if 32 - by <= dtype.bits() => x,
            _ => {
                let low = self.on(PAND, &[x, mask]);
                self.note(low, Source::Bits(dtype.bits()))
            }
        }
    }

    /// An instruction from half a register to a whole one, on both halves.
    fn widen(&mut self, opcode: Opcode, x: Virtual) -> Registers {
        if let Some(&Source::Memory(address)) = self.sources.get(&x) {
            let halves = [address, address.plus(self.width / 2)];
            return halves.iter().map(|&half| self.op(opcode, &[Arg::Memory(half)])).collect();
        }
        let high = self.emit(
            EXTRACT.on(self.isa),
            Form::Plain,
            self.width / 2,
            &[self.arg(x), Arg::Immediate(1)],
            None,
        );
        [x, high].iter().map(|&half| self.op(opcode, &[self.half(half)])).collect()
    }

    /// An instruction from a whole register to half of one, on both registers.
    fn narrow(&mut self, opcode: Opcode, x: &Registers) -> Registers {
        let [low, high] = [x[0], x[1]].map(|x| {
            self.emit(opcode.on(self.isa), Form::Folding, self.width / 2, &[self.arg(x)], None)
        });
        vec![self.op(INSERT, &[self.arg(low), self.half(high), Arg::Immediate(1)])]
    }

    fn cast(&mut self, from: DType, to: DType, x: &Registers) -> Option<Registers> {
        use DType::*;
        let each = |this: &mut Self, opcode| x.iter().map(|&x| this.on(opcode, &[x])).collect();
        Some(match (from, to) {
            (Bool, _) => {
                let (one, zero) = (self.constant(I32, 1), self.constant(I32, 0));
                if self.has_masks() {
                    self.select(I32, x[0], &one, &zero)
                } else {
                    vec![self.on(PAND, &[x[0], one[0]])]
                }
            }
            (_, Bool) => vec![self.nonzero(x[0])],
            (F16, _) => {
                let words = match self.sources.get(&x[0]) {
                    Some(&Source::Words(words)) => words,
                    _ => Arg::Vector(self.pack(x[0], 2), self.width / 2),
                };
                vec![self.op(CVTPH2PS, &[words])]
            }
            (_, F16) => {
                let packed = self.emit(
                    CVTPS2PH.on(self.isa),
                    Form::Plain,
                    self.width / 2,
                    &[self.arg(x[0]), Arg::Immediate(0)],
                    None,
                );
                let lanes = self.op(PMOVZXWD, &[self.half(packed)]);
                vec![self.note(lanes, Source::Words(self.half(packed)))]
            }
            (I32, F32) => each(self, CVTDQ2PS),
            (F32, I32) => each(self, CVTTPS2DQ),
            (F32, F64) => self.widen(CVTPS2PD, x[0]),
            (I32, F64) => self.widen(CVTDQ2PD, x[0]),
            (F64, F32) => self.narrow(CVTPD2PS, x),
            (F64, I32) => self.narrow(CVTTPD2DQ, x),
            _ if (from.is_float() || to.is_float()) && !self.has(CVTQQ2PD) => return None,
            (I64, F64) => each(self, CVTQQ2PD),
            (F64, I64) => each(self, CVTTPD2QQ),
            (I64, F32) => self.narrow(CVTQQ2PS, x),
            (F32, I64) => self.widen(CVTTPS2QQ, x[0]),
            (_, I64) => self.widen(PMOVSXDQ, x[0]),
            _ => {
                let low = if from == I64 { self.unzip(4, x[0], x[1])[0] } else { x[0] };
                vec![if to == I32 { low } else { self.wrap(low, to) }]
            }
        })
    }

    /// Has Rust apply an op that has no instructions.
    fn call(&mut self, op: Op, dtype: DType, args: &[&Registers]) -> Registers {
        let work = self.reserve(4 * self.width);
        let slot = |this: &Self, arg: usize, half: usize| {
            Arg::Memory(Address::Work(work + (2 * arg + half) as i64 * this.width))
        };
        for (arg, registers) in args.iter().enumerate() {
            for (half, &register) in registers.iter().enumerate() {
                self.effect(STORE.on(self.isa), &[slot(self, arg, half), self.arg(register)]);
            }
        }
        self.insts.push(Inst::Call { op, dtype, work });
        let to = if let Op::Cast(to) = op { to } else { dtype };
        (0..by_width(to, 1, 2)).map(|half| self.op(LOAD, &[slot(self, 0, half)])).collect()
    }
}
