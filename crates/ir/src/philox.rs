//! Philox 4x32-10, the counter-based generator of Salmon, Moraes, Dror and Shaw (2011).

/// The rounds that make a block.
pub const ROUNDS: usize = 10;
/// What each round multiplies the first and the third word by.
pub const MULTIPLIERS: [u32; 2] = [0xD251_1F53, 0xCD9E_8D57];
/// What the key's halves grow by after each round.
pub const KEY_STEPS: [u32; 2] = [0x9E37_79B9, 0xBB67_AE85];

/// The four words for a key, a counter and a stream.
pub fn block(operands: [u64; 3]) -> [u32; 4] {
    let halves = |x: u64| [x as u32, (x >> 32) as u32];
    let [mut key, [mut a, mut b], [mut c, mut d]] = operands.map(halves);
    for _ in 0..ROUNDS {
        let [p, q] =
            [(a, 0), (c, 1)].map(|(x, n)| halves(u64::from(x) * u64::from(MULTIPLIERS[n])));
        [a, b, c, d] = [q[1] ^ b ^ key[0], q[0], p[1] ^ d ^ key[1], p[0]];
        key = [0, 1].map(|n| key[n].wrapping_add(KEY_STEPS[n]));
    }
    [a, b, c, d]
}
