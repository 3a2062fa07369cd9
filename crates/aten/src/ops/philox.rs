//! Philox, which makes a *block* of four random words from a key, a counter and a stream.

use qfuse_ir::{DType, Kind, NodeId, Op};

use crate::lowering::Lowering;
use crate::{Result, decline};

/// Which word of its block an element takes.
#[derive(Clone, Copy)]
pub enum Words {
    /// Its own, where four elements share a block.
    Own,
    /// One of the pair that it has, or shares with a neighbour.
    First,
    Second,
}

/// The block of each element, and its *slot* among the `each` elements that share it.
pub struct Blocks {
    words: [NodeId; 4],
    each: i64,
    slots: Slots,
}

enum Slots {
    Given(NodeId),
    /// Neighbours in a tensor of this shape take the slots in turn, and `words` has each block once.
    Adjacent(Vec<i64>),
}

fn words(
    cx: &mut Lowering,
    [key, first]: [NodeId; 2],
    block: NodeId,
    stream: NodeId,
) -> Result<[NodeId; 4]> {
    let shape = cx.graph[block].shape.clone();
    let terms = [cx.broadcast(first, &shape)?, cx.convert(block, DType::I64)?];
    let operands =
        [cx.broadcast(key, &shape)?, cx.apply(Op::Add, &terms)?, cx.convert(stream, DType::I64)?];
    let [a, b, c, d] = [0, 1, 2, 3].map(|word| cx.apply(Op::Philox(word), &operands));
    Ok([a?, b?, c?, d?])
}

impl Blocks {
    /// From a key and a first counter, for elements that are some turns into their streams.
    pub fn at_turns(
        cx: &mut Lowering,
        state: [NodeId; 2],
        turn: NodeId,
        stream: NodeId,
        each: i64,
    ) -> Result<Blocks> {
        let (block, slot) = (
            cx.with(Op::Shr, turn, each.ilog2().into())?,
            cx.with(Op::And, turn, (each - 1) as f64)?,
        );
        Ok(Blocks { words: words(cx, state, block, stream)?, each, slots: Slots::Given(slot) })
    }

    /// For a tensor whose neighbours share blocks. The state has its first `batch` dimensions, after
    /// which blocks are counted: as `streams`, or else along one stream.
    pub fn of_neighbours(
        cx: &mut Lowering,
        state: [NodeId; 2],
        shape: &[i64],
        batch: usize,
        each: i64,
        streams: bool,
    ) -> Result<Blocks> {
        let is_even = shape[batch..].last().is_some_and(|size| size % each == 0);
        let mut own = shape.to_vec();
        own.iter_mut().rev().take(is_even.into()).for_each(|size| *size /= each);
        let place = cx.graph.add(Kind::Iota, DType::I32, vec![own[batch..].iter().product()])?;
        let place = cx.reshape(place, &own[batch..])?;
        let place = cx.broadcast(place, &own)?;
        let (block, slots) = match is_even {
            true => (place, Slots::Adjacent(shape.to_vec())),
            false => (
                cx.with(Op::Shr, place, each.ilog2().into())?,
                Slots::Given(cx.with(Op::And, place, (each - 1) as f64)?),
            ),
        };
        let zero = cx.like(block, 0.0)?;
        let words =
            if streams { words(cx, state, zero, block) } else { words(cx, state, block, zero) };
        Ok(Blocks { words: words?, each, slots })
    }

    /// For each element, what one of these has for its block: that for its slot.
    fn by_slot(&self, cx: &mut Lowering, options: &[NodeId]) -> Result<NodeId> {
        match &self.slots {
            &Slots::Given(slot) => {
                (1..).zip(&options[1..]).try_fold(options[0], |rest, (n, &option)| {
                    let arms = [cx.with(Op::Eq, slot, f64::from(n))?, option, rest];
                    cx.apply(Op::Select, &arms)
                })
            }
            Slots::Adjacent(shape) => {
                let own = [&cx.graph[options[0]].shape[..], &[1]].concat();
                let parts = options
                    .iter()
                    .map(|&option| cx.reshape(option, &own))
                    .collect::<Result<_>>()?;
                let stacked = cx.concat(parts, shape.len())?;
                cx.reshape(stacked, shape)
            }
        }
    }

    /// An `I32` for each element.
    pub fn words(&self, cx: &mut Lowering, which: Words) -> Result<NodeId> {
        let word = |slot: usize| match which {
            Words::Own => slot,
            Words::First => slot * 2 / self.each as usize * 2,
            Words::Second => slot * 2 / self.each as usize * 2 + 1,
        };
        let options: Vec<NodeId> =
            (0..self.each as usize).map(|slot| self.words[word(slot)]).collect();
        self.by_slot(cx, &options)
    }

    /// An `I64` for each element, with the first word of its pair on top.
    pub fn long(&self, cx: &mut Lowering) -> Result<NodeId> {
        let [high, low] = [Words::First, Words::Second]
            .map(|which| self.words(cx, which).and_then(|word| cx.unsigned(word)));
        let parts = [cx.with(Op::Shl, high?, 32.0)?, low?];
        cx.apply(Op::Or, &parts)
    }

    /// For each element, the first or the second of these, by whether its slot is even or odd.
    pub fn by_parity(&self, cx: &mut Lowering, [even, odd]: [NodeId; 2]) -> Result<NodeId> {
        let [zero, one] = [0.0, 1.0].map(|parity| cx.like(self.words[0], parity));
        let parity = self.by_slot(cx, &[zero?, one?].repeat(2))?;
        let arms = [cx.with(Op::Eq, parity, 0.0)?, even, odd];
        cx.apply(Op::Select, &arms)
    }
}

impl Lowering<'_> {
    /// An `I32`'s bits as an `I64` that isn't negative.
    pub fn unsigned(&mut self, word: NodeId) -> Result<NodeId> {
        let wide = self.convert(word, DType::I64)?;
        self.with(Op::And, wide, u32::MAX.into())
    }

    /// `op` on an integer and a constant of any size.
    pub fn with_whole(&mut self, op: Op, node: NodeId, value: i64) -> Result<NodeId> {
        let (dtype, shape) = (self.graph[node].dtype, self.graph[node].shape.clone());
        let constant = self.graph.add(Kind::Const(value as u64 & dtype.mask()), dtype, shape)?;
        self.apply(op, &[node, constant])
    }

    /// `low` plus the remainder of an integer's bits, which are read as unsigned.
    pub fn in_range(&mut self, bits: NodeId, low: i64, range: i128) -> Result<NodeId> {
        let rest = if range.count_ones() == 1 {
            self.with_whole(Op::And, bits, (range - 1) as i64)?
        } else if range < 1 << (self.graph[bits].dtype.bits() - 2) {
            // Half of it isn't negative.
            let (half, odd) = (self.with(Op::ShrU, bits, 1.0)?, self.with(Op::And, bits, 1.0)?);
            let half = self.with_whole(Op::Rem, half, range as i64)?;
            let parts = [self.with(Op::Shl, half, 1.0)?, odd];
            let whole = self.apply(Op::Or, &parts)?;
            let lessened = [whole, self.with_whole(Op::Sub, whole, range as i64)?];
            self.apply(Op::MinU, &lessened)?
        } else {
            return decline("so wide a range is fused only if it is a power of two");
        };
        let is_narrow =
            i32::try_from(low).is_ok() && i32::try_from(i128::from(low) + range - 1).is_ok();
        let rest = if is_narrow { rest } else { self.convert(rest, DType::I64)? };
        self.with_whole(Op::Add, rest, low)
    }
}
