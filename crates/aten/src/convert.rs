//! Type promotion and conversion, as eager does them.

use qfuse_ir::DType::{self, *};
use qfuse_ir::{Kind, NodeId, Op};

use crate::dialect::recognised;
use crate::lowering::{Lowering, Value};
use crate::{Device, Number, Result, decline};

/// The size from which a value rounds past the largest `E4M3`.
const E4M3_OVERFLOW: f64 = 464.0;

fn category(dtype: DType) -> u8 {
    u8::from(dtype != Bool) + u8::from(dtype.is_float())
}

fn is_storage_only(dtype: DType) -> bool {
    dtype == U16 || (dtype.is_float() && dtype.size() == 1)
}

/// Declines the dtypes that eager only stores and converts.
pub fn arithmetic(dtype: DType) -> Result<DType> {
    if is_storage_only(dtype) { decline(format!("arithmetic on {dtype}")) } else { Ok(dtype) }
}

fn promote(a: DType, b: DType) -> DType {
    match (a.min(b), a.max(b)) {
        (U8, I8) => I16,
        (F16, BF16) => F32,
        (_, greater) => greater,
    }
}

/// The dtype of an op on these operands. A tensor with dimensions outranks one without, and that
/// a Python number, unless the lesser is of a higher category.
pub fn result_type(cx: &Lowering, operands: &[&Value]) -> Result<DType> {
    let mut ranks: [Option<DType>; 3] = [None; 3];
    let mut dtypes = Vec::new();
    for operand in operands {
        let (rank, dtype) = match operand {
            Value::Tensor(tensor) => (usize::from(tensor.rank() == 0), tensor.dtype),
            Value::Number(Number::Bool(_)) => (2, Bool),
            Value::Number(Number::Int(_)) => (2, I64),
            Value::Number(Number::Float(_)) | Value::Float(_) => (2, cx.dialect.default_float),
            _ => return decline("expected a tensor or a number"),
        };
        ranks[rank] = Some(ranks[rank].map_or(dtype, |known| promote(known, dtype)));
        dtypes.push(dtype);
    }
    if dtypes.iter().any(|&dtype| dtype != dtypes[0]) {
        dtypes.iter().try_for_each(|&dtype| arithmetic(dtype).map(drop))?;
    }
    let winner = ranks
        .into_iter()
        .flatten()
        .reduce(|high, low| if category(low) > category(high) { low } else { high });
    winner.map_or_else(|| decline("no operand"), Ok)
}

/// The dtype of a function that gives floats.
pub fn float_type(cx: &Lowering, dtype: DType) -> DType {
    if dtype.is_float() { dtype } else { cx.dialect.default_float }
}

/// The type that an op on `dtype` computes in.
pub fn compute_type(dtype: DType) -> DType {
    if dtype == Bool { I32 } else { dtype.widened() }
}

/// Declines a number that eager might refuse to store in `dtype`.
pub fn must_fit(value: &Value, dtype: DType) -> Result<()> {
    let largest = dtype.minifloat().map_or(f32::MAX, |format| format.largest()) as f64;
    let fits = match value {
        Value::Number(_) if matches!(dtype, Bool | F64) => true,
        Value::Number(_) if dtype.is_float() => {
            value.float()?.abs() <= largest || (!value.float()?.is_finite() && dtype.size() > 1)
        }
        Value::Number(Number::Int(value)) => {
            (dtype.int_range().0..=dtype.int_range().1).contains(value)
        }
        Value::Number(_) => {
            value.float()? >= dtype.int_range().0 as f64
                && value.float()? < dtype.int_range().1 as f64 + 0.5
        }
        Value::Float(_) => dtype.is_float(),
        _ => true,
    };
    if fits { Ok(()) } else { decline(format!("a number that may not fit {dtype}")) }
}

impl Lowering<'_> {
    /// The node of a tensor, or a 0-d one for a number.
    pub fn node(&mut self, value: &Value) -> Result<NodeId> {
        let (dtype, bits) = match value {
            Value::Tensor(tensor) => return Ok(tensor.node),
            Value::Float(node) => return Ok(*node),
            Value::Number(Number::Bool(value)) => (Bool, *value as u64),
            Value::Number(Number::Int(value)) => (I64, *value as u64),
            Value::Number(Number::Float(value)) => (F64, value.to_bits()),
            _ => return decline("expected a tensor or a number"),
        };
        Ok(self.graph.add(Kind::Const(bits), dtype, Vec::new())?)
    }

    /// A tensor or a number, converted to `dtype` and broadcast to `shape`.
    pub fn converted(&mut self, value: &Value, dtype: DType, shape: &[i64]) -> Result<NodeId> {
        let node = self.node(value)?;
        let node = self.convert(node, dtype)?;
        self.broadcast(node, shape)
    }

    /// A node in the type that ops on its dtype compute in.
    pub fn widen(&mut self, node: NodeId) -> Result<NodeId> {
        self.convert(node, compute_type(self.graph[node].dtype))
    }

    /// What `Tensor.to` does.
    pub fn convert(&mut self, node: NodeId, to: DType) -> Result<NodeId> {
        let from = self.graph[node].dtype;
        let through = |this: &mut Self, middle| {
            this.convert(node, middle).and_then(|node| this.convert(node, to))
        };
        let rounds_once = if to == F16 {
            self.dialect.f64_to_f16_rounds_once
        } else {
            self.dialect.f64_rounds_once
        };
        match (from, to) {
            _ if from == to => Ok(node),
            (_, U16) if from.is_float() && !self.on_cuda() && !self.dialect.u16_casts_wrap => {
                decline("this PyTorch's casts of negative floats to uint16 vary")
            }
            _ if from != compute_type(from) && to != compute_type(from) => {
                through(self, compute_type(from))
            }
            (_, Bool) => self.with(Op::Ne, node, 0.0),
            (F64, _) if to.is_narrow_float() && recognised(rounds_once, "cast from f64")? => {
                let odd = self.round_to_odd(node)?;
                self.convert(odd, to)
            }
            // Eager converts to an unsigned integer there, and a GPU's conversions saturate.
            (F32 | F64, U16) if self.dialect.device == Device::Cuda => {
                let raised = self.with(Op::Max, node, 0.0)?;
                let whole = self.convert(raised, I32)?;
                self.convert(whole, to)
            }
            (F32, E4M3) if !recognised(self.dialect.e4m3_saturates, "cast to e4m3")? => {
                let size = self.apply(Op::Abs, &[node])?;
                let arms =
                    [self.onto(Op::Lt, E4M3_OVERFLOW, size)?, self.like(node, f64::NAN)?, node];
                let guarded = self.apply(Op::Select, &arms)?;
                self.apply(Op::Cast(to), &[guarded])
            }
            (F32, E8M0) if recognised(self.dialect.e8m0_rounds_subnormals_up, "cast to e8m0")? => {
                let size = self.apply(Op::Abs, &[node])?;
                let least = f32::MIN_POSITIVE as f64;
                let arms =
                    [self.onto(Op::Lt, least / 2.0, size)?, self.with(Op::Max, size, least)?, size];
                let raised = self.apply(Op::Select, &arms)?;
                self.apply(Op::Cast(to), &[raised])
            }
            (F32, BF16 | F16 | E5M2 | E4M3Fnuz | E5M2Fnuz)
                if !self.dialect.other_casts_are_standard =>
            {
                recognised(None, &format!("cast to {to}"))
            }
            _ if Op::Cast(to).result(&[from]).is_some() => self.apply(Op::Cast(to), &[node]),
            _ => through(self, to.widened()),
        }
    }

    /// An `F64` as the `F32` next to it with an odd last bit, unless it is exact. Rounding that
    /// to fewer bits is the same as rounding the original once.
    fn round_to_odd(&mut self, wide: NodeId) -> Result<NodeId> {
        let nearest = self.convert(wide, F32)?;
        let back = self.convert(nearest, F64)?;
        let sizes = [self.apply(Op::Abs, &[wide])?, self.apply(Op::Abs, &[back])?];
        let (grew, inexact) = (self.apply(Op::Lt, &sizes)?, self.apply(Op::Ne, &sizes)?);
        let operands = [self.apply(Op::Bitcast(I32), &[nearest])?, self.convert(grew, I32)?];
        let operands = [self.apply(Op::Sub, &operands)?, self.convert(inexact, I32)?];
        let odd = self.apply(Op::Or, &operands)?;
        self.apply(Op::Bitcast(F32), &[odd])
    }
}
