//! Random numbers from a GPU's generator. Each element's bits follow from the generator's state and
//! from its place in memory, as in ATen's `DistributionTemplates.h` and cuRAND.

use std::f32::consts::TAU;

use qfuse_ir::{DType, Kind, Layout, Library, Math, NodeId, Op, Residence};

use super::Entry;
use super::philox::{Blocks, Words};
use crate::convert::{arithmetic, must_fit};
use crate::lowering::{Args, Lowering, Value};
use crate::trial::Followed;
use crate::{Draws, Number, Result, decline, strides};

/// The threads in a block of eager's kernel.
const BLOCK: i64 = 256;
/// From this range on, an integer takes two words.
const WIDE_RANGE: i64 = 1 << 28;
/// How far a Bernoulli draw with a tensor of odds moves the generator.
const BERNOULLI_STRIDE: i64 = 12;

pub const OPS: &[Entry] = &[
    ("aten.rand", uniform),
    ("aten.rand_like", uniform),
    ("aten.uniform", uniform),
    ("aten.randn", normal),
    ("aten.randn_like", normal),
    ("aten.normal_functional", normal),
    ("aten.randint", |cx, args| integers(cx, args, ["low", "high"])),
    ("aten.randint_like", |cx, args| integers(cx, args, ["low", "high"])),
    ("aten.random", |cx, args| integers(cx, args, ["from", "to"])),
    ("aten.bernoulli", bernoulli),
];

/// The dtype and the layout of a draw's result.
fn result(cx: &mut Lowering, args: &Args, format: Option<&str>) -> Result<(DType, Layout)> {
    if !cx.on_cuda() {
        return decline("a CPU's generator is serial");
    }
    let (dtype, layout) = match args["self"].given() {
        Some(like) => (like.tensor()?.dtype, strides::in_format(&like.tensor()?.layout, format)?),
        None if args["high"].given().is_some() => {
            (DType::I64, Layout::contiguous(&args["size"].ints()?))
        }
        None => (cx.dialect.default_float, Layout::contiguous(&args["size"].ints()?)),
    };
    let dtype = arithmetic(args["dtype"].dtype().unwrap_or(dtype))?;
    if !(1..i32::MAX as i64 / dtype.size()).contains(&layout.numel()) {
        return decline("eager draws nothing, or splits so large a draw");
    }
    cx.follow(Followed::Draw, None);
    Ok((dtype, layout))
}

/// Takes `count` values of each of the generator's streams. It gives the key and the first counter.
fn reserve(cx: &mut Lowering, args: &Args, count: i64) -> Result<[NodeId; 2]> {
    let generator = args["generator"].given().map(Value::int).transpose()?;
    if cx.draws.last().is_none_or(|last| last.0.generator != generator) {
        let residence =
            if cx.dialect.is_capturing { Residence::Device { align: 8 } } else { Residence::Host };
        let mut input = || cx.graph.input(DType::I64, Layout::default(), residence);
        let state = [input()?, input()?];
        cx.draws.push((Draws { generator, count: 0 }, state));
    }
    let last = cx.draws.len() - 1;
    let (Draws { count: taken, .. }, [seed, offset]) = cx.draws[last];
    cx.draws[last].0.count += count;
    let counter = cx.with(Op::ShrU, offset, 2.0)?;
    Ok([seed, cx.with(Op::Add, counter, (taken / 4) as f64)?])
}

/// Eager's threads take elements in turn. Each has a stream, and a block of it serves `each` turns.
fn in_turn(cx: &mut Lowering, args: &Args, count: i64, each: i64) -> Result<Blocks> {
    let gpu = cx.dialect.processors;
    let threads = BLOCK * ((count - 1) / BLOCK + 1).min(gpu.count * (gpu.threads / BLOCK)).max(1);
    let [key, first] = reserve(cx, args, 4 * ((count - 1) / (threads * each) + 1))?;
    let place = cx.graph.add(Kind::Iota, DType::I32, vec![count])?;
    let (turn, stream) = match count <= threads {
        true => (cx.like(place, 0.0)?, place),
        false => {
            (cx.with(Op::Div, place, threads as f64)?, cx.with(Op::Rem, place, threads as f64)?)
        }
    };
    Blocks::at_turns(cx, [key, first], turn, stream, each)
}

/// A vector of the elements in the order of their addresses, as a tensor with that layout.
fn laid_out(cx: &mut Lowering, values: NodeId, dtype: DType, layout: Layout) -> Result<Value> {
    let mut order: Vec<usize> = (0..layout.shape.len()).collect();
    order.sort_by_key(|&dim| std::cmp::Reverse(layout.strides[dim]));
    let node = cx.convert(values, dtype)?;
    let node = cx.reshape(node, &layout.permute(&order).shape)?;
    let node = cx.permute(node, Layout::undoing(&order))?;
    Ok(cx.fresh(node, layout))
}

/// A word as a share of `whole`, in the middle of its interval.
pub fn share(cx: &mut Lowering, word: NodeId, whole: f32) -> Result<NodeId> {
    let (step, number) = (f64::from(whole) * (-32f64).exp2(), cx.unsigned(word)?);
    let number = cx.convert(number, DType::F32)?;
    let operands = [number, cx.like(number, step)?, cx.like(number, step / 2.0)?];
    cx.apply(Op::Fma, &operands)
}

/// Numbers above 0 and up to 1, in the precision that suits a dtype.
fn units(cx: &mut Lowering, args: &Args, count: i64, dtype: DType) -> Result<NodeId> {
    if dtype != DType::F64 {
        let word = in_turn(cx, args, count, 4)?.words(cx, Words::Own)?;
        return share(cx, word, 1.0);
    }
    let blocks = in_turn(cx, args, count, 2)?;
    let [low, high] = [Words::First, Words::Second]
        .map(|which| blocks.words(cx, which).and_then(|word| cx.unsigned(word)));
    let parts = [low?, cx.with(Op::Shl, high?, 21.0)?];
    let number = cx.apply(Op::Xor, &parts)?;
    let number = cx.convert(number, DType::F64)?;
    let operands = [number, cx.like(number, (-53f64).exp2())?, cx.like(number, (-54f64).exp2())?];
    cx.apply(Op::Fma, &operands)
}

/// The ends of an interval that eager accepts, rounded to a dtype and widened, and its length.
pub fn interval(
    cx: &mut Lowering,
    ends: [&Value; 2],
    dtype: DType,
    shape: &[i64],
) -> Result<[NodeId; 3]> {
    let number = |end: &Value, default| end.given().map_or(Ok(default), Value::float);
    let (from, to) = (number(ends[0], 0.0)?, number(ends[1], 1.0)?);
    if !(dtype.is_float() && from <= to && (to - from).is_finite()) {
        return decline("eager refuses this interval");
    }
    let numbers = [from, to, to - from].map(|end| Value::Number(Number::Float(end)));
    numbers.iter().try_for_each(|number| must_fit(number, dtype))?;
    let [from, to] =
        [0, 1].map(|n| cx.converted(&numbers[n], dtype, shape).and_then(|node| cx.widen(node)));
    let (from, to) = (from?, to?);
    let length = cx.apply(Op::Sub, &[to, from])?;
    Ok([from, to, cx.through(length, dtype)?])
}

fn uniform(cx: &mut Lowering, args: &Args) -> Result<Value> {
    let (dtype, layout) = result(cx, args, args["memory_format"].text())?;
    let [from, to, length] = interval(cx, [&args["from"], &args["to"]], dtype, &[layout.numel()])?;
    let mut values = units(cx, args, layout.numel(), dtype)?;
    if args["from"].given().is_some() {
        values = cx.apply(Op::Fma, &[values, length, from])?;
    }
    let values = cx.through(values, dtype)?;
    let arms = [cx.apply(Op::Eq, &[values, to])?, from, values];
    let values = cx.apply(Op::Select, &arms)?;
    laid_out(cx, values, dtype, layout)
}

/// The Box-Muller transform. An even element gets the first of `waves`, and an odd one the second.
pub fn normals(
    cx: &mut Lowering,
    blocks: &Blocks,
    log: Op,
    waves: [Op; 2],
    rounds_twice: bool,
) -> Result<NodeId> {
    let [size, angle] = [blocks.words(cx, Words::First)?, blocks.words(cx, Words::Second)?];
    let (size, mut angle) =
        (share(cx, size, 1.0)?, share(cx, angle, if rounds_twice { 1.0 } else { TAU })?);
    if rounds_twice {
        angle = cx.with(Op::Mul, angle, TAU.into())?;
    }
    let size = cx.apply(log, &[size])?;
    let size = cx.with(Op::Mul, size, -2.0)?;
    let waves = [cx.apply(waves[0], &[angle])?, cx.apply(waves[1], &[angle])?];
    let factors = [blocks.by_parity(cx, waves)?, cx.apply(Op::Sqrt, &[size])?];
    cx.apply(Op::Mul, &factors)
}

/// Standard normal numbers, moved to a call's mean and deviation.
pub fn shifted(cx: &mut Lowering, args: &Args, values: NodeId, contracts: bool) -> Result<NodeId> {
    let number = |name, default| args[name].given().map_or(Ok(default), Value::float);
    let (mean, deviation) = (number("mean", 0.0)?, number("std", 1.0)?);
    if deviation.is_nan() || deviation < 0.0 {
        return decline("eager refuses this deviation");
    }
    let operands = [values, cx.like(values, deviation)?, cx.like(values, mean)?];
    cx.multiply_add(operands, contracts)
}

fn normal(cx: &mut Lowering, args: &Args) -> Result<Value> {
    let (dtype, layout) = result(cx, args, args["memory_format"].text())?;
    if dtype.widened() != DType::F32 {
        return decline("normal numbers are fused for floats of up to 32 bits");
    }
    let blocks = in_turn(cx, args, layout.numel(), 4)?;
    let waves = [Math::Sin, Math::Cos].map(|wave| Op::Library(Library::Intrinsic, wave));
    let values = normals(cx, &blocks, Op::Math(Math::Log), waves, false)?;
    let values = shifted(cx, args, values, true)?;
    laid_out(cx, values, dtype, layout)
}

fn integers(cx: &mut Lowering, args: &Args, [low, high]: [&str; 2]) -> Result<Value> {
    let (dtype, layout) = result(cx, args, args["memory_format"].text())?;
    let (low, high) = (args[low].given().map_or(Ok(0), Value::int)?, args[high].int()?);
    let (least, most) = match dtype.is_float() {
        true => (-1 << digits(dtype), 1 << digits(dtype)),
        false => dtype.int_range(),
    };
    let range =
        high.checked_sub(low).filter(|&range| range > 0 && least <= low && high - 1 <= most);
    let Some(range) = range else { return decline("eager refuses these bounds, or moves them") };
    let is_wide = range >= WIDE_RANGE;
    let blocks = in_turn(cx, args, layout.numel(), if is_wide { 2 } else { 4 })?;
    let bits = if is_wide { blocks.long(cx)? } else { blocks.words(cx, Words::Own)? };
    let values = cx.in_range(bits, low, range.into())?;
    laid_out(cx, values, dtype, layout)
}

/// The significant bits of a float.
pub fn digits(dtype: DType) -> u32 {
    dtype
        .minifloat()
        .map_or(if dtype == DType::F64 { 53 } else { 24 }, |format| format.mantissa + 1)
}

fn bernoulli(cx: &mut Lowering, args: &Args) -> Result<Value> {
    let (dtype, layout) = result(cx, args, Some("contiguous_format"))?;
    let (count, precise) = (layout.numel(), if dtype == DType::F64 { dtype } else { DType::F32 });
    let is_true = match args["p"].given().unwrap_or(&args["self"]) {
        Value::Tensor(odds)
            if odds.dtype.is_float()
                && (args["p"].given().is_none() || args.this()?.layout.is_contiguous()) =>
        {
            let odds = cx.convert(odds.node, precise)?;
            let tests = [cx.onto(Op::Le, 0.0, odds)?, cx.with(Op::Le, odds, 1.0)?];
            let is_valid = cx.apply(Op::And, &tests)?;
            cx.graph.check(is_valid, "a probability is outside 0 to 1")?;
            // Each thread takes four neighbours, from the first block of its stream.
            let state = reserve(cx, args, BERNOULLI_STRIDE)?;
            let blocks = Blocks::of_neighbours(cx, state, &layout.shape, 0, 4, true)?;
            let word = blocks.words(cx, Words::Own)?;
            let (unit, odds) = (share(cx, word, 1.0)?, cx.broadcast(odds, &layout.shape)?);
            let sides = [cx.convert(unit, precise)?, odds];
            cx.apply(Op::Le, &sides)?
        }
        odds if odds.float().is_ok_and(|odds| (0.0..=1.0).contains(&odds)) => {
            let unit = units(cx, args, count, precise)?;
            cx.with(Op::Lt, unit, odds.float()?)?
        }
        _ => {
            return decline(
                "only a fixed probability, or a tensor of them for a row-major one, is fused",
            );
        }
    };
    laid_out(cx, is_true, dtype, layout)
}
