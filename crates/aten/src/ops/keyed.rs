//! PyTorch's stateless random numbers. A key is a tensor of two words: Philox's key and first counter.

use qfuse_ir::{DType, Kind, Library, Math, NodeId, Op};

use super::Entry;
use super::draws::{digits, interval, normals, shifted};
use super::philox::{Blocks, Words};
use crate::convert::arithmetic;
use crate::lowering::{Args, Lowering, Value};
use crate::trial::Followed;
use crate::{Result, decline, strides};

/// A narrow result's range is under this, unless it is a power of two.
const WIDEST_RANGE: i128 = 1 << 28;

pub const OPS: &[Entry] = &[
    ("aten._philox_uniform", uniform),
    ("aten._philox_normal", normal),
    ("aten._philox_randint", integers),
    ("aten._philox_key_split", split),
    ("aten._philox_key_fold_in", fold_in),
];

/// The two words of some keys.
fn state(cx: &mut Lowering, args: &Args) -> Result<[NodeId; 2]> {
    let key = args["key"].tensor()?;
    let (Some((2, batch)), DType::I64, false) = (
        key.shape().split_last().map(|(last, rest)| (*last, rest)),
        key.dtype,
        key.layout.numel() == 0,
    ) else {
        return decline("a key is two 64-bit words");
    };
    cx.follow(Followed::Draw, None);
    let [seed, counter] = [0, 1].map(|word| {
        cx.slice(key.node, batch.len(), word, 1, 1).and_then(|node| cx.reshape(node, batch))
    });
    Ok([seed?, counter?])
}

/// Each key fills the dimensions that come after the last along which keys differ.
fn blocks(cx: &mut Lowering, args: &Args) -> Result<Blocks> {
    let (this, state) = (args.this()?, state(cx, args)?);
    let keys = cx.graph[state[0]].shape.clone();
    if this.layout.numel() == 0 || !(keys.is_empty() || keys.len() == this.rank()) {
        return decline("eager draws nothing, or refuses these keys");
    }
    let batch = keys.iter().rposition(|&size| size != 1).map_or(0, |last| last + 1);
    let each = if arithmetic(this.dtype)?.size() == 8 { 2 } else { 4 };
    Blocks::of_neighbours(cx, state, this.shape(), batch, each, false)
}

fn finished(cx: &mut Lowering, args: &Args, values: NodeId) -> Result<Value> {
    let node = cx.convert(values, args.this()?.dtype)?;
    Ok(cx.fresh(node, strides::preserved(&args.this()?.layout)))
}

fn bits(cx: &mut Lowering, args: &Args) -> Result<NodeId> {
    let blocks = blocks(cx, args)?;
    if args.this()?.dtype.size() == 8 { blocks.long(cx) } else { blocks.words(cx, Words::Own) }
}

fn uniform(cx: &mut Lowering, args: &Args) -> Result<Value> {
    let (this, bits) = (args.this()?, bits(cx, args)?);
    let [from, _, length] = interval(cx, [&args["low"], &args["high"]], this.dtype, this.shape())?;
    let steps = cx.with_whole(Op::And, bits, (1 << digits(this.dtype)) - 1)?;
    let steps = cx.convert(steps, this.dtype.widened())?;
    let unit = cx.with(Op::Mul, steps, (-f64::from(digits(this.dtype))).exp2())?;
    let contracts = cx.choose(&[cx.on_cuda(), !cx.on_cuda()]);
    let values = cx.multiply_add([unit, length, from], contracts)?;
    finished(cx, args, values)
}

fn normal(cx: &mut Lowering, args: &Args) -> Result<Value> {
    if args.this()?.dtype.widened() != DType::F32 {
        return decline("normal numbers are fused for floats of up to 32 bits");
    }
    let (blocks, is_gpu) = (blocks(cx, args)?, cx.on_cuda());
    let (contracts, is_rough) =
        (cx.choose(&[is_gpu, !is_gpu]), is_gpu && cx.choose(&[true, false]));
    let precise =
        |function| if is_gpu { Op::Math(function) } else { Op::Library(Library::C, function) };
    let waves = [Math::Cos, Math::Sin]
        .map(|wave| if is_rough { Op::Library(Library::Intrinsic, wave) } else { precise(wave) });
    let rounds_twice = cx.choose(&[true, false]);
    let values = normals(cx, &blocks, precise(Math::Log), waves, rounds_twice)?;
    let values = shifted(cx, args, values, contracts)?;
    finished(cx, args, values)
}

fn integers(cx: &mut Lowering, args: &Args) -> Result<Value> {
    let (dtype, low) = (args.this()?.dtype, args["low"].given().map(Value::int).transpose()?);
    let Some((least, most)) = dtype.is_int().then(|| dtype.int_range()) else {
        return decline("eager draws integers only");
    };
    let (low, end) = (low.unwrap_or(least), i128::from(most) + 1);
    let high = args["high"].given().map_or(Ok(end), |high| high.int().map(i128::from))?;
    let range = high - i128::from(low);
    let is_even = dtype.size() == 8 || range < WIDEST_RANGE || range.count_ones() == 1;
    if range < 1 || low < least || high > end || !is_even {
        return decline("eager refuses these bounds");
    }
    let bits = bits(cx, args)?;
    let values = cx.in_range(bits, low, range)?;
    finished(cx, args, values)
}

/// New keys: the blocks that are some `I64` steps on from these.
fn derived(cx: &mut Lowering, [seed, counter]: [NodeId; 2], steps: NodeId) -> Result<Value> {
    let shape = cx.graph[steps].shape.clone();
    let terms = [cx.broadcast(counter, &shape)?, steps];
    let operands = [cx.broadcast(seed, &shape)?, cx.apply(Op::Add, &terms)?, cx.like(steps, 0.0)?];
    let half = |first: u8| {
        let [low, high] = [first, first + 1]
            .map(|word| cx.apply(Op::Philox(word), &operands).and_then(|word| cx.unsigned(word)));
        let parts = [low?, cx.with(Op::Shl, high?, 32.0)?];
        let joined = cx.apply(Op::Or, &parts)?;
        cx.reshape(joined, &[&shape[..], &[1]].concat())
    };
    let halves = [0, 2].into_iter().map(half).collect::<Result<_>>()?;
    let keys = cx.concat(halves, shape.len())?;
    Ok(cx.fresh_contiguous(keys))
}

fn split(cx: &mut Lowering, args: &Args) -> Result<Value> {
    let (state, count) = (state(cx, args)?, args["num_splits"].int()?);
    if count < 1 {
        return decline("eager refuses this number");
    }
    let steps = cx.coordinate(&[&[count], &cx.graph[state[0]].shape[..]].concat(), 0)?;
    let steps = cx.convert(steps, DType::I64)?;
    derived(cx, state, steps)
}

fn fold_in(cx: &mut Lowering, args: &Args) -> Result<Value> {
    let state = state(cx, args)?;
    let data = match &args["data"] {
        Value::Tensor(data) if (data.dtype, data.layout.numel()) == (DType::I64, 1) => {
            cx.reshape(data.node, &[])?
        }
        data => cx.graph.add(Kind::Const(data.int()? as u64), DType::I64, Vec::new())?,
    };
    let steps = cx.broadcast(data, &cx.graph[state[0]].shape.clone())?;
    derived(cx, state, steps)
}
