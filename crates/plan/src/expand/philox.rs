//! Philox 4x32-10 in 32-bit arithmetic.

use qfuse_ir::philox::{KEY_STEPS, MULTIPLIERS, ROUNDS};
use qfuse_ir::{DType, Op};

use crate::{Builder, ValueId};

/// One word of the block for a key, a counter and a stream. The other words share most of its values.
pub fn word(b: &mut Builder, word: u8, operands: &[ValueId]) -> ValueId {
    let [mut key, counter, stream] = [0, 1, 2].map(|n| {
        let high = b.with_bits(Op::ShrU, operands[n], 32);
        [operands[n], high].map(|half| b.cast(half, DType::I32))
    });
    let mut block = [counter[0], counter[1], stream[0], stream[1]];
    for _ in 0..ROUNDS {
        let [first, second] = [0, 1].map(|n| {
            let (x, by) = (block[2 - 2 * n], MULTIPLIERS[1 - n]);
            let parts = [high_product(b, x, by), block[2 * n + 1]];
            let mixed = b.apply(Op::Xor, &parts);
            [b.apply(Op::Xor, &[mixed, key[n]]), b.with_bits(Op::Mul, x, by.into())]
        });
        block = [first[0], first[1], second[0], second[1]];
        key = [0, 1].map(|n| b.with_bits(Op::Add, key[n], KEY_STEPS[n].into()));
    }
    block[usize::from(word)]
}

/// The top half of an unsigned product, from products of 16-bit halves.
fn high_product(b: &mut Builder, x: ValueId, by: u32) -> ValueId {
    let halves =
        |b: &mut Builder, x| [b.with_bits(Op::And, x, 0xffff), b.with_bits(Op::ShrU, x, 16)];
    let plus_product = |b: &mut Builder, sum, x, by: u32| {
        let product = b.with_bits(Op::Mul, x, by.into());
        b.apply(Op::Add, &[product, sum])
    };
    let [low, high] = halves(b, x);
    let least = b.with_bits(Op::Mul, low, (by & 0xffff).into());
    let carried = b.with_bits(Op::ShrU, least, 16);
    let middle = plus_product(b, carried, high, by & 0xffff);
    let [rest, carried] = halves(b, middle);
    let other = plus_product(b, rest, low, by >> 16);
    let terms = [plus_product(b, carried, high, by >> 16), b.with_bits(Op::ShrU, other, 16)];
    b.apply(Op::Add, &terms)
}
