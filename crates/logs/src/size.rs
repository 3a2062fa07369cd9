//! Arithmetic on symbolic sizes.

use xxhash_rust::xxh3::xxh3_64;

use crate::graph::{Size, SizeOp, Type};

/// PyTorch has no tensors of higher rank.
pub const MOST_AXES: usize = 64;

impl Size {
    pub(crate) fn each_symbol<'a>(&'a self, visit: &mut impl FnMut(&'a str)) {
        match self {
            Self::Symbol { symbol } => visit(symbol),
            Self::Apply { args, .. } => args.iter().for_each(|arg| arg.each_symbol(visit)),
            Self::Unknown | Self::Int(_) => {}
        }
    }

    /// The value when each symbol is a large number drawn from its name. Two spellings of one
    /// expression, such as `4*s0` and `s0*Max(1, 4)`, have the same probe.
    pub(crate) fn probe(&self) -> u64 {
        self.evaluate().to_bits()
    }

    fn evaluate(&self) -> f64 {
        let (op, mut args) = match self {
            Self::Unknown => return f64::NAN,
            Self::Int(number) => return *number as f64,
            Self::Symbol { symbol } => return (4096 + xxh3_64(symbol.as_bytes()) % 60_000) as f64,
            Self::Apply { op, args, .. } => (op, args.iter().map(Self::evaluate)),
        };
        let first = args.next().unwrap_or(f64::NAN);
        match op {
            SizeOp::Neg => -first,
            SizeOp::Ceil => first.ceil(),
            SizeOp::Floor => first.floor(),
            SizeOp::Trunc => first.trunc(),
            SizeOp::Add => args.fold(first, |a, b| a + b),
            SizeOp::Sub => args.fold(first, |a, b| a - b),
            SizeOp::Mul => args.fold(first, |a, b| a * b),
            SizeOp::TrueDiv => args.fold(first, |a, b| a / b),
            SizeOp::FloorDiv => args.fold(first, |a, b| (a / b).floor()),
            SizeOp::Mod => args.fold(first, |a, b| a - b * (a / b).floor()),
            SizeOp::Pow => args.fold(first, f64::powf),
            SizeOp::Max => args.fold(first, f64::max),
            SizeOp::Min => args.fold(first, f64::min),
        }
    }

    fn factor_text(&self) -> Option<String> {
        match self {
            Self::Unknown => None,
            Self::Int(number) => Some(number.to_string()),
            Self::Symbol { symbol } => Some(symbol.clone()),
            Self::Apply { op: SizeOp::Mul, text, .. } => Some(text.clone()),
            Self::Apply { text, .. } => Some(format!("({text})")),
        }
    }

    fn times(&self, other: &Self) -> Option<Self> {
        match (self, other) {
            (_, Self::Unknown) => None,
            (Self::Int(a), Self::Int(b)) => a.checked_mul(*b.max(&1)).map(Self::Int),
            (Self::Int(1), _) => Some(other.clone()),
            _ => Some(Self::Apply {
                op: SizeOp::Mul,
                args: vec![self.clone(), other.clone()],
                text: format!("{}*{}", self.factor_text()?, other.factor_text()?),
            }),
        }
    }
}

/// The strides of a contiguous tensor.
pub fn contiguous_strides(shape: &[Size]) -> Option<Vec<Size>> {
    if shape.len() > MOST_AXES {
        return None;
    }
    let mut strides = vec![Size::Int(1); shape.len()];
    for axis in (1..shape.len()).rev() {
        strides[axis - 1] = strides[axis].times(&shape[axis])?;
    }
    Some(strides)
}

pub fn probes<'a>(sizes: impl IntoIterator<Item = &'a Size>) -> Vec<u64> {
    sizes.into_iter().map(Size::probe).collect()
}

impl Type {
    /// Whether the shape is known, and the elements lie in memory as `strides` would put them.
    pub(crate) fn is_laid_out_as(&self, strides: Option<&[Size]>) -> bool {
        let (Some(shape), Some(own), Some(other)) = (&self.shape, &self.strides, strides) else {
            return false;
        };
        let mut axes = shape.iter().zip(own.iter().zip(other));
        own.len() == other.len()
            && axes.all(|(size, (a, b))| *size == Size::Int(1) || a.probe() == b.probe())
    }

    pub(crate) fn is_contiguous(&self) -> bool {
        self.is_laid_out_as(self.shape.as_deref().and_then(contiguous_strides).as_deref())
    }
}
