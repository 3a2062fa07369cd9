//! What one piece of generated code does: a loop over rows around a vector loop over columns.
//!
//! A routine names no address, stride or count of rows, so kernels of any size share it.

use std::fmt;
use std::hash::BuildHasher;

use qfuse_ir::{DType, Op};
use rustc_hash::FxBuildHasher;

use crate::Isa;

/// How an operand's elements meet the columns.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Pattern {
    /// One element for the whole row.
    Uniform,
    /// One element for each column.
    Contiguous,
    /// The same for each phase, and each lies this many bytes after the one before.
    Spaced(i64),
    /// This many adjacent elements for each column, told apart by their phase.
    Interleaved(i64),
    /// One element for this many adjacent columns.
    Repeated(i64),
    /// This many adjacent elements for each column, combined with the op as they are read.
    Folded(i64, Op),
    /// One vector for the whole row, into which every vector of columns is combined.
    Lanes,
    /// Sums of columns. A call's columns, and each of its trips, are whole blocks of them.
    Summed(Sums),
    /// This many bytes for each column, which the next chunk will read. They are only prefetched.
    Ahead(i64),
    /// This many elements, which are read at positions that are data.
    Table(i64),
}

/// A block of columns that is cut into `turns` runs of `width`, which are added in turn.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Sums {
    pub width: i64,
    pub turns: i64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Operand {
    pub dtype: DType,
    pub pattern: Pattern,
    /// Whether whole vectors may be read past the last column, as they may from scratch memory.
    pub padded: bool,
    /// Whether it is written past the cache, in a call where it is aligned for that.
    pub streamed: bool,
}

impl Operand {
    /// The bytes that `cols` columns step over.
    pub fn advance(&self, cols: i64) -> i64 {
        match self.pattern {
            Pattern::Uniform | Pattern::Lanes | Pattern::Table(_) => 0,
            Pattern::Contiguous | Pattern::Spaced(_) => cols * self.dtype.size(),
            Pattern::Interleaved(count) | Pattern::Folded(count, _) => {
                cols * count * self.dtype.size()
            }
            Pattern::Repeated(count) | Pattern::Summed(Sums { turns: count, .. }) => {
                cols / count * self.dtype.size()
            }
            Pattern::Ahead(bytes) => cols * bytes,
        }
    }
}

/// A value for each column. Operands are positions in the routine's list of nodes.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Node {
    Const(DType, u64),
    Read { operand: usize, phase: usize },
    Lookup { operand: usize, position: usize },
    Apply(Op, Vec<usize>),
}

/// Writes the low bits of one node for each phase of an operand.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Write {
    pub operand: usize,
    pub nodes: Vec<usize>,
    /// The op that combines the vectors of a row, for [`Pattern::Lanes`], and that combines them
    /// with what the memory holds, if `accumulates`.
    pub combine: Option<Op>,
    pub accumulates: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Routine {
    pub isa: Isa,
    /// The vectors in a row, where that is a small constant. Otherwise the call gives the columns.
    pub vectors: Option<i64>,
    pub operands: Vec<Operand>,
    pub nodes: Vec<Node>,
    pub writes: Vec<Write>,
}

impl Routine {
    /// The dtype of a node's values.
    pub fn dtype(&self, node: usize) -> DType {
        match &self.nodes[node] {
            Node::Const(dtype, _) | Node::Apply(Op::Cast(dtype) | Op::Bitcast(dtype), _) => *dtype,
            Node::Read { operand, .. } | Node::Lookup { operand, .. } => {
                self.operands[*operand].dtype
            }
            Node::Apply(op, _) if op.compares() => DType::Bool,
            Node::Apply(_, operands) => self.dtype(operands[operands.len() - 1]),
        }
    }
}

/// The name that `explain` and `perf` show: what it reads, what it writes, and a hash.
impl fmt::Display for Routine {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "qfuse_{}", self.isa)?;
        let is_read = |n: &usize| self.writes.iter().all(|write| write.operand != *n);
        let read = (0..self.operands.len()).filter(is_read).map(|n| self.operands[n]);
        for operand in read.filter(|operand| !matches!(operand.pattern, Pattern::Ahead(_))).take(3)
        {
            write!(f, "_{}", operand.dtype)?;
        }
        f.write_str("_to")?;
        for write in self.writes.iter().take(3) {
            match write.combine {
                Some(op) => write!(f, "_{op}")?,
                None => write!(f, "_{}", self.operands[write.operand].dtype)?,
            }
        }
        write!(f, "_{:08x}", FxBuildHasher.hash_one(self) as u32)
    }
}

/// About how many instructions some nodes take for each vector, with the folding of their operands:
/// a load, two shuffles and an op for each vector that is folded.
pub fn weight(nodes: &[Node], patterns: impl Iterator<Item = Pattern>) -> i64 {
    let is_free = |node: &&Node| matches!(node, Node::Const(..) | Node::Apply(Op::Bitcast(_), _));
    let folds = patterns.map(|each| if let Pattern::Folded(count, _) = each { count } else { 0 });
    (nodes.len() - nodes.iter().filter(is_free).count()).max(1) as i64 + 4 * folds.sum::<i64>()
}

/// The longest table that is held in registers. It is first copied to scratch memory, whose
/// padding lets whole vectors be read.
pub const SHORT_TABLE: i64 = 32;

/// The 32-bit lanes in a vector. A 64-bit value takes two registers.
pub fn lanes(isa: Isa) -> i64 {
    if isa == Isa::Avx512 { 16 } else { 8 }
}
