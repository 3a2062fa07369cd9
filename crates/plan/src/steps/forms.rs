//! The ways to compute a step function. Each counts the thresholds that its argument has passed.

use qfuse_ir::{DType, Op};

use super::Machine;
use super::ranges::{Chain, Link, MOST_STEPS, Step, Steps, steps_of};
use crate::{Builder, ValueId};

/// A sum with this is rounded to a whole number, which its low bits then are.
const MAGIC: f32 = (3 << 22) as f32;
/// The most lines, and the steepest as a power of two.
const MOST_LINES: usize = 4;
const STEEPEST: i32 = 8;

#[derive(Clone)]
pub struct Form {
    count: Count,
    /// The greatest argument that falls short of each threshold.
    below: Vec<f32>,
    dtype: DType,
    /// The result for each count.
    results: Vec<u64>,
    /// If this is given, the count is of the argument's size.
    sign: Option<Sign>,
    /// The result for NaN, if that must be seen to.
    of_nan: Option<u64>,
    /// Whether it has no right result for NaN.
    pub fails_on_nan: bool,
}

/// What a negative argument adds to the result for its size, and whether -0 counts as one.
#[derive(Clone, Copy)]
struct Sign {
    adds: u64,
    by_bit: bool,
}

#[derive(Clone)]
enum Count {
    /// The least of the roundings of some lines, each a slope and a whole offset. A small float's
    /// code is that, with a line for each spacing of its values.
    Lines { lines: Vec<(f32, f32)>, meets_nan: bool },
    /// A line is rounded to find a bucket, and no bucket has two thresholds.
    Buckets { slope: f32, offset: f32, buckets: usize },
    /// Each comparison halves the thresholds that are left.
    Search,
}

/// A form with fewer instructions than the chain has, if there is one.
pub fn cheapest(chain: &Chain, machine: Machine) -> Option<Form> {
    let steps =
        steps_of(chain).filter(|steps| !steps.varies_with_nan || machine.check.is_some())?;
    let whole = ascending(&steps).map(|all| (all, None));
    let by_size = sign_of(&steps, chain.dtype).map(|sign| (steps.positive.clone(), Some(sign)));
    let forms = [by_size, whole].into_iter().flatten().flat_map(|(all, sign)| {
        let below: Vec<f32> = all[1..].iter().map(|step| step.start.next_down()).collect();
        let results: Vec<u64> = all.iter().map(|step| step.bits).collect();
        // Every form counts no threshold for NaN, but its sign bit may be anything.
        let by_bit = sign.is_some_and(|sign: Sign| sign.by_bit);
        let of_nan = steps.of_nan.filter(|&bits| by_bit || bits != results[0]);
        let meets_nan = steps.of_nan.is_some() && of_nan.is_none();
        let lines = (sign.is_some() || all[0].start >= 0.0).then(|| lines(&all)).flatten();
        let counts = [
            lines.map(|lines| Count::Lines { lines, meets_nan }),
            buckets(&below, machine.entries),
            Some(Count::Search),
        ];
        let counts =
            counts.into_iter().flatten().filter(move |_| (2..=MOST_STEPS).contains(&all.len()));
        counts.map(move |count| Form {
            count,
            below: below.clone(),
            dtype: chain.dtype,
            results: results.clone(),
            sign,
            of_nan,
            fails_on_nan: steps.varies_with_nan,
        })
    });
    let is_work = |link: &&Link| match link {
        Link::Apply { op: Op::Cast(to), dtypes, .. } => to.is_float() || !dtypes[0].is_int(),
        Link::Apply { op, .. } => !matches!(op, Op::Bitcast(_)),
        Link::Const(..) => false,
    };
    let spelled = chain.links.iter().filter(is_work).count();
    forms.min_by_key(|form| form.cost(machine)).filter(|form| form.cost(machine) < spelled)
}

/// The steps over both signs, unless one parts -0 from +0, which no comparison does.
fn ascending(Steps { positive, negative, .. }: &Steps) -> Option<Vec<Step>> {
    let ends =
        negative.iter().skip(1).map(|step| -step.start.next_down()).chain([f32::NEG_INFINITY]);
    let mut all: Vec<Step> =
        negative.iter().zip(ends).map(|(step, start)| Step { start, ..*step }).collect();
    all.reverse();
    let joins = all.last().zip(positive.first()).map(|(last, first)| last.bits == first.bits);
    all.extend(&positive[usize::from(joins.is_some())..]);
    (joins != Some(false) && !all.is_empty()).then_some(all)
}

fn sign_of(Steps { positive, negative, .. }: &Steps, dtype: DType) -> Option<Sign> {
    let (first, zero) = (positive.first().filter(|_| dtype == DType::I32)?, negative.first()?);
    let by_bit = zero.bits != first.bits || negative.len() == positive.len();
    let rest = &negative[usize::from(!by_bit)..];
    let adds = rest.first()?.bits.wrapping_sub(first.bits) & dtype.mask();
    let least = if by_bit { 0.0 } else { 0f32.next_up() };
    let image = |step: &Step| Step {
        start: step.start.max(least),
        bits: (step.bits + adds) & dtype.mask(),
    };
    positive
        .iter()
        .map(image)
        .eq(rest.iter().copied())
        .then_some(Sign { adds, by_bit: by_bit && adds != 0 })
}

/// Lines whose least rounding has these steps, for arguments that aren't negative.
fn lines(steps: &[Step]) -> Option<Vec<(f32, f32)>> {
    // A tie goes to the even count.
    let tie = |(count, step): (usize, &Step)| {
        f64::from(if count % 2 == 0 { step.start } else { step.start.next_down() })
    };
    let ties: Vec<f64> = steps.iter().enumerate().skip(1).map(tie).collect();
    // How far past each threshold's rounding a line is.
    let leads = |(slope, offset): (f64, f64)| {
        ties.iter().enumerate().map(move |(n, tie)| slope * tie + offset - (n as f64 + 0.5))
    };
    let meets = |line| leads(line).filter(|&lead| lead == 0.0).count();
    let mut lines: Vec<(f64, f64)> = Vec::new();
    for (n, tie) in ties.iter().enumerate() {
        if lines.iter().all(|&line| leads(line).nth(n) != Some(0.0)) {
            let slopes = (-STEEPEST..=STEEPEST).map(|power| 2f64.powi(power));
            let through = slopes.map(|slope| (slope, n as f64 + 0.5 - slope * tie));
            let usable = through.filter(|&line| {
                line.1 >= 0.0 && line.1.fract() == 0.0 && leads(line).all(|lead| lead >= 0.0)
            });
            lines.push(usable.max_by_key(|&line| meets(line))?);
        }
    }
    let is_plain = ties.iter().all(|&tie| tie > 1e-6) && lines.len() <= MOST_LINES;
    is_plain
        .then(|| lines.into_iter().map(|(slope, offset)| (slope as f32, offset as f32)).collect())
}

fn bucket_of(x: f32, slope: f32, offset: f32, buckets: usize) -> usize {
    (x.mul_add(slope, MAGIC + offset) - MAGIC).clamp(0.0, buckets as f32 - 1.0) as usize
}

fn buckets(below: &[f32], buckets: usize) -> Option<Count> {
    let slope = (buckets - 2) as f32 / (below.last()? - below[0]);
    let offset = (-below[0] * slope).round();
    let places: Vec<usize> = below.iter().map(|&x| bucket_of(x, slope, offset, buckets)).collect();
    let are_apart = slope.is_normal() && offset.abs() < 1e6 && places.is_sorted_by(|a, b| a < b);
    are_apart.then_some(Count::Buckets { slope, offset, buckets })
}

impl Form {
    fn are_consecutive(&self) -> bool {
        self.dtype == DType::I32
            && (self.results[0]..).zip(&self.results).all(|(n, &bits)| n == bits)
    }

    fn levels(&self) -> u32 {
        self.results.len().next_power_of_two().ilog2()
    }

    /// About how many instructions it takes.
    fn cost(&self, machine: Machine) -> usize {
        let pick = |entries: usize| 3 * entries.div_ceil(machine.entries) - 2;
        let count = match &self.count {
            Count::Lines { lines, .. } => 2 * lines.len() + 1,
            Count::Buckets { .. } => 8,
            Count::Search => {
                (1..self.levels()).map(|level| pick(1 << level) + 3).sum::<usize>() + 2
            }
        };
        let results = if self.are_consecutive() { 0 } else { pick(self.results.len()) };
        count
            + results
            + self.sign.map_or(0, |sign| if sign.adds == 0 { 1 } else { 4 })
            + 2 * usize::from(self.of_nan.is_some())
            + 3 * usize::from(self.fails_on_nan)
    }

    pub fn build(&self, b: &mut Builder, x: ValueId) -> ValueId {
        let size = if self.sign.is_some() { b.apply(Op::Abs, &[x]) } else { x };
        let count = self.count(b, size);
        let mut result = match self.are_consecutive() {
            true => b.with_bits(Op::Add, count, self.results[0]),
            false => b.entry(self.dtype, self.results.as_slice().into(), count),
        };
        if let Some(Sign { adds: adds @ 1.., by_bit }) = self.sign {
            let term = if by_bit && adds.is_power_of_two() {
                let bits = b.bitcast(x, DType::I32);
                let sign = b.with_bits(Op::ShrU, bits, 31);
                b.with_bits(Op::Shl, sign, adds.ilog2().into())
            } else {
                let tested = if by_bit { b.bitcast(x, DType::I32) } else { x };
                let arms = [
                    b.with_number(Op::Lt, tested, 0.0),
                    b.bits(DType::I32, adds),
                    b.bits(DType::I32, 0),
                ];
                b.apply(Op::Select, &arms)
            };
            let is_apart = self.results.iter().all(|bits| bits & adds == 0);
            result = b.apply(if is_apart { Op::Or } else { Op::Add }, &[result, term]);
        }
        let Some(bits) = self.of_nan else { return result };
        let arms = [b.apply(Op::Ne, &[x, x]), b.bits(self.dtype, bits), result];
        b.apply(Op::Select, &arms)
    }

    fn count(&self, b: &mut Builder, x: ValueId) -> ValueId {
        let rounded = |b: &mut Builder, x: ValueId, slope: f32, offset: f32| {
            let [slope, addend] = [slope, MAGIC + offset].map(|n| b.number(DType::F32, n.into()));
            b.apply(Op::Fma, &[x, slope, addend])
        };
        // `before`, and one more if `x` is past the threshold at a position.
        let passed = |b: &mut Builder, before: ValueId, below: &[f32], position: ValueId| {
            let below =
                b.entry(DType::F32, below.iter().map(|x| x.to_bits().into()).collect(), position);
            let is_past = b.apply(Op::Lt, &[below, x]);
            let one = b.cast(is_past, DType::I32);
            b.apply(Op::Add, &[before, one])
        };
        let most = self.below.len() as u64;
        match self.count {
            Count::Lines { ref lines, meets_nan } => {
                let x = if meets_nan { b.with_number(Op::Max, x, 0.0) } else { x };
                let cap = b.bits(DType::I32, u64::from(MAGIC.to_bits()) + most);
                // Positive floats are in the same order as their bits.
                let least = lines.iter().fold(cap, |least, &(slope, offset)| {
                    let line = rounded(b, x, slope, offset);
                    let bits = b.bitcast(line, DType::I32);
                    b.apply(Op::MinU, &[bits, least])
                });
                b.with_bits(Op::And, least, (most + 1).next_power_of_two() - 1)
            }
            Count::Buckets { slope, offset, buckets } => {
                let line = rounded(b, x, slope, offset);
                let raised = b.with_number(Op::Max, line, MAGIC.into());
                let held = b.with_number(Op::Min, raised, f64::from(MAGIC) + (buckets - 1) as f64);
                let bits = b.bitcast(held, DType::I32);
                let bucket = b.with_bits(Op::And, bits, buckets as u64 - 1);
                let (mut below, mut before) = (vec![f32::INFINITY; buckets], vec![0; buckets]);
                for &threshold in &self.below {
                    let own = bucket_of(threshold, slope, offset, buckets);
                    below[own] = threshold;
                    before[own + 1..].iter_mut().for_each(|count| *count += 1);
                }
                let before = b.entry(DType::I32, before.into(), bucket);
                passed(b, before, &below, bucket)
            }
            Count::Search => (0..self.levels()).fold(b.bits(DType::I32, 0), |position, level| {
                let half = 1 << (self.levels() - 1 - level);
                let middle = |n: usize| self.below.get((2 * n + 1) * half - 1).copied();
                let below: Vec<f32> =
                    (0..1 << level).map(|n| middle(n).unwrap_or(f32::INFINITY)).collect();
                let twice = b.apply(Op::Add, &[position, position]);
                passed(b, twice, &below, position)
            }),
        }
    }
}
