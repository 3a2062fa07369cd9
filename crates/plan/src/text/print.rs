//! Prints plans and kernels. A kernel that is broken prints too, so that it can be looked at.

use std::fmt;

use qfuse_ir::{DType, scalar};

use crate::{
    Access, Buffer, Carry, Effect, Expr, Fold, Kernel, Plan, Product, Sink, Table, Value, ValueId,
};

impl fmt::Display for Buffer {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Buffer::Product(Product { dtype, rows, depth, columns, factors }) => {
                let [left, right] =
                    factors.map(|it| format!("{} at {} by {}", it.buffer(), it.offset, it.step));
                write!(f, "product({dtype} [{rows}, {depth}, {columns}] of {left}, {right})")
            }
            Buffer::Input(position) => write!(f, "in{position}"),
            Buffer::Output(position) => write!(f, "out{position}"),
            Buffer::Temp(position) => write!(f, "tmp{position}"),
        }
    }
}

impl fmt::Display for Access {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}[{}]", self.buffer, self.at)
    }
}

impl fmt::Display for ValueId {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "v{}", self.0)
    }
}

/// A number can't spell a NaN's sign or payload.
fn number(dtype: DType, bits: u64) -> String {
    let number = scalar::show(dtype, bits);
    if scalar::parse(dtype, &number) == Some(bits) { number } else { format!("{bits:#x}") }
}

fn names(values: &[ValueId]) -> String {
    values.iter().map(|id| format!(" {id}")).collect()
}

impl fmt::Display for Value {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}{} = ", self.dtype, self.axes)?;
        let list = |bits: &[u64]| {
            bits.iter().map(|&bits| number(self.dtype, bits)).collect::<Vec<_>>().join(", ")
        };
        match &self.expr {
            Expr::Const(bits) => f.write_str(&number(self.dtype, *bits)),
            Expr::Constants(bits, at) => write!(f, "constants [{}] at {at}", list(bits)),
            Expr::Entry(bits, position) => write!(f, "entry {position} of [{}]", list(bits)),
            Expr::Fold(Fold { order, at }, operands, part) => {
                write!(f, "fold {part} of{} at {at} by {order}", names(operands))
            }
            Expr::Carried(Carry { of_loop, steps, tensor, at }, first) => {
                write!(f, "carried {tensor} at {at} by loop {of_loop} over a{steps} from {first}")
            }
            Expr::Last(pairs) => write!(f, "last{}", names(pairs)),
            Expr::Index(at) => write!(f, "index {at}"),
            Expr::Load(access) => write!(f, "{access}"),
            Expr::Lookup(Table { first, step, length }, position) => {
                write!(f, "row {position} of {length} at {first}, {step} apart")
            }
            Expr::Apply(op, operands) => write!(f, "{op}{}", names(operands)),
            Expr::Reduce(op, operand, axes) => write!(f, "reduce {op} {operand} over {axes}"),
        }
    }
}

impl fmt::Display for Effect {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match &self.sink {
            Sink::Store(access) => write!(f, "{access} = {}", self.value),
            Sink::Partial(access) => write!(f, "{access} = {} for each piece", self.value),
            Sink::Scatter(Table { first, step, length }, position) => {
                write!(f, "row {position} of {length} at {first}, {step} apart = {}", self.value)
            }
            Sink::Check(position) => write!(f, "check {position}: {}", self.value),
        }
    }
}

impl fmt::Display for Kernel {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "kernel extents={:?} tile={}", self.extents, self.tile())?;
        if let Some(pieces) = &self.pieces {
            write!(f, " pieces={pieces:?}")?;
        }
        writeln!(f, "{}", if self.backwards { " backwards" } else { "" })?;
        self.iter().try_for_each(|(id, value)| writeln!(f, "  {id}: {value}"))?;
        self.effects.iter().try_for_each(|effect| writeln!(f, "  {effect}"))
    }
}

impl fmt::Display for Plan {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        for (position, bytes) in self.temps.iter().enumerate() {
            writeln!(f, "{}: {bytes} bytes", Buffer::Temp(position))?;
        }
        self.kernels.iter().try_for_each(|kernel| write!(f, "{kernel}"))
    }
}
