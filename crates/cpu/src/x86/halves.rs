//! Finds the reductions whose keys are 16-bit values, two of which share a lane.

use qfuse_ir::{DType, Op};

use super::opcodes::{Opcode, PMAXSW, PMAXUW, PMINSW, PMINUW};
use crate::schedule::routine::{Node, Pattern, Routine, Write};

/// Memory whose every 16 bits, masked and moved to the top of a lane, are a key.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Keys {
    pub operand: usize,
    pub phase: usize,
    pub mask: u16,
}

/// A write that combines nothing but such keys.
pub struct Halves {
    pub op: Op,
    /// The op on 16-bit lanes.
    pub opcode: Opcode,
    pub keys: Vec<Keys>,
    /// The vectors of columns that one register of keys covers.
    pub vectors: i64,
}

/// The most keys for a column. It bounds the search.
const MOST_KEYS: usize = 32;

pub fn find(routine: &Routine, write: &Write) -> Option<Halves> {
    let op = write.combine.filter(|_| routine.operands[write.operand].dtype == DType::I32)?;
    let opcode = match op {
        Op::Min => PMINSW,
        Op::Max => PMAXSW,
        Op::MinU => PMINUW,
        Op::MaxU => PMAXUW,
        _ => return None,
    };
    let (mut waiting, mut found) = (write.nodes.clone(), Vec::new());
    while let Some(node) = waiting.pop() {
        match &routine.nodes[node] {
            _ if waiting.len() + found.len() > MOST_KEYS => return None,
            Node::Apply(inner, operands) if *inner == op => waiting.extend(operands),
            _ => found.push(key(routine, node)?),
        }
    }
    let size = routine.operands[found[0].0.operand].dtype.size();
    let is_whole = |&(keys, low): &(Keys, bool)| {
        let operand = routine.operands[keys.operand];
        operand.dtype.size() == size
            && match operand.pattern {
                Pattern::Contiguous if size == 2 => low,
                Pattern::Contiguous | Pattern::Interleaved(_) => {
                    size == 4 && found.contains(&(keys, !low))
                }
                _ => false,
            }
    };
    let keys = found.iter().filter(|entry| entry.1).map(|entry| entry.0).collect();
    found.iter().all(is_whole).then_some(Halves { op, opcode, keys, vectors: 4 / size })
}

/// The memory that a node's top half comes from, and whether from the low half of what is read.
/// The rest of the node is zero.
fn key(routine: &Routine, mut node: usize) -> Option<(Keys, bool)> {
    let (mut mask, mut shifted) = (u32::MAX, false);
    loop {
        let (op, operands) = match &routine.nodes[node] {
            &Node::Read { operand, phase } => {
                let keys = Keys { operand, phase, mask: (mask >> 16) as u16 };
                return (shifted || mask as u16 == 0).then_some((keys, shifted));
            }
            Node::Apply(op, operands) => (*op, operands),
            _ => return None,
        };
        let from = routine.dtype(operands[0]);
        match (op, &routine.nodes[operands[operands.len() - 1]]) {
            (Op::Bitcast(_), _) => {}
            (Op::Cast(DType::I32 | DType::U16), _) if shifted && from.is_int() => {}
            (Op::Abs, _) if !shifted && from == DType::F32 => mask &= u32::MAX >> 1,
            (Op::And, &Node::Const(DType::I32, bits)) if !shifted => mask &= bits as u32,
            (Op::Shl, Node::Const(DType::I32, 16)) if !shifted => shifted = true,
            _ => return None,
        }
        node = operands[0];
    }
}
