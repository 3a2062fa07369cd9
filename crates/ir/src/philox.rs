//! Philox 4x32-10, the counter-based generator of Salmon, Moraes, Dror and Shaw (2011).

/// The rounds that make a block.
pub const ROUNDS: usize = 10;
/// What each round multiplies the first and the third word by.
pub const MULTIPLIERS: [u32; 2] = [0xD251_1F53, 0xCD9E_8D57];
/// What the key's halves grow by after each round.
pub const KEY_STEPS: [u32; 2] = [0x9E37_79B9, 0xBB67_AE85];

fn halves(x: u64) -> [u32; 2] {
    [x as u32, (x >> 32) as u32]
}

/// The key of each round.
pub fn round_keys(key: u64) -> [[u32; 2]; ROUNDS] {
    let of = |round: usize, n: usize| {
        halves(key)[n].wrapping_add(KEY_STEPS[n].wrapping_mul(round as u32))
    };
    std::array::from_fn(|round| [of(round, 0), of(round, 1)])
}

/// The four words for a key, a counter and a stream.
pub fn block([key, counter, stream]: [u64; 3]) -> [u32; 4] {
    let ([mut a, mut b], [mut c, mut d]) = (halves(counter), halves(stream));
    for key in round_keys(key) {
        let [p, q] =
            [(a, 0), (c, 1)].map(|(x, n)| halves(u64::from(x) * u64::from(MULTIPLIERS[n])));
        [a, b, c, d] = [q[1] ^ b ^ key[0], q[0], p[1] ^ d ^ key[1], p[0]];
    }
    [a, b, c, d]
}
