//! What must be tried against the running eager before a lowering that follows it is used.
//!
//! Such a lowering has one or more ways, since releases and builds differ. They all give results of
//! the same types.

use qfuse_ir::{DType, Layout, Residence};

use crate::lowering::{Lowering, Value};
use crate::{Arg, Call, Operand, TensorType};

/// The most elements that a call is tried on. A function's bits don't depend on its size, once
/// every thread has a share.
const MOST_REDUCED: [i64; 2] = [1 << 21, 1 << 26];
const MOST_MAPPED: i64 = 1 << 17;
/// A reduction's trial has rounds until this many results are compared.
const FEW_RESULTS: i64 = 16;
/// A function's has rounds until this many are, and this many if an operand is a single element.
const FEW_MAPPED: i64 = 256;
const SINGLES: i64 = 4;
/// Ways may differ in one rounding, so they are told apart on this many results, of at most that
/// many elements in all. Where no dimension can grow, more rounds make up for some of them.
const MANY_RESULTS: i64 = 1024;
const MOST_GROWN: i64 = 1 << 18;
const MOST_ROUNDS: i64 = 64;

/// What a lowering follows.
#[derive(Clone)]
pub enum Followed {
    /// The order of a reduction over these dimensions of its first tensor. `hard` samples have
    /// large values, placed so that a wrong order shows.
    Order { dims: Vec<usize>, hard: bool },
    /// A function of each element. Operands with this layout show all of eager's loop for it.
    Function(Layout),
    /// Random numbers. Their sizes decide which element gets which, so they are tried as they are.
    Draw,
}

/// A call to be run alone on samples, by qfuse and by eager.
#[derive(Clone, Debug)]
pub struct Trial {
    /// One for each of the question's sources.
    pub operands: Vec<Operand>,
    /// The dimensions along which hard samples are laid out. A function has `None`, and gets
    /// samples of every kind.
    pub cancelling: Option<Vec<usize>>,
    /// How many sets of samples it takes.
    pub rounds: i64,
    /// Whether it draws. Its floats are then probabilities, and its integers are keys.
    pub draws: bool,
}

/// Which way of a call gives eager's bits in every trial?
#[derive(Clone, Debug)]
pub struct Question {
    /// The call's position in its region.
    pub position: usize,
    /// The call, with its sources as the operands.
    pub call: Call,
    /// The values that it reads, as the region numbers them.
    pub sources: Vec<usize>,
    /// How many ways there are.
    pub ways: usize,
    #[allow(missing_docs)]
    pub trials: Vec<Trial>,
}

fn renumber(arg: &mut Arg, sources: &mut Vec<usize>) {
    match arg {
        Arg::Value(place) => {
            let known = sources.iter().position(|source| source == place);
            sources.extend(known.is_none().then_some(*place));
            *place = known.unwrap_or(sources.len() - 1);
        }
        Arg::List(items) => items.iter_mut().for_each(|item| renumber(item, sources)),
        _ => {}
    }
}

fn tensors(operands: &mut [Operand]) -> impl Iterator<Item = &mut TensorType> {
    operands.iter_mut().filter_map(|operand| {
        if let Operand::Tensor(tensor) = operand { Some(tensor) } else { None }
    })
}

/// What an operand's samples cost. They have its gaps too.
fn bulk(layout: &Layout) -> i64 {
    layout.numel().max(layout.span() / 4)
}

/// Shortens the slowest dimensions of the largest operand, and those of the others that match them.
/// None is cut to 1, since eager may then take another path.
fn cut_down(mut operands: Vec<Operand>, most: i64) -> Vec<Operand> {
    loop {
        let largest = tensors(&mut operands).map(|tensor| tensor.layout.clone()).max_by_key(bulk);
        let Some(layout) = largest.filter(|layout| bulk(layout) > most) else { return operands };
        let long = layout.dims().rev().enumerate().filter(|(_, (size, _))| *size > 2);
        let Some((from_last, (size, stride))) = long.max_by_key(|(_, (_, stride))| *stride) else {
            return operands;
        };
        if layout.numel() <= most && 2 * size * stride < layout.span() {
            return operands;
        }
        let shorter = (most / (bulk(&layout) / size).max(1)).clamp(2, size - 1);
        // It keeps its tail, and rows keep their alignment.
        let shorter = shorter - if shorter > 128 { (shorter - size).rem_euclid(64) } else { 0 };
        for TensorType { layout, .. } in tensors(&mut operands) {
            let dim = layout.shape.len().checked_sub(from_last + 1);
            let Some(dim) = dim.filter(|&dim| layout.shape[dim] == size) else { continue };
            let run = size * layout.strides[dim];
            for outer in layout.strides.iter_mut().filter(|outer| run > 0 && **outer % run == 0) {
                *outer = *outer / size * shorter;
            }
            layout.shape[dim] = shorter;
        }
    }
}

/// The same call on floats of the type that it computes in, whose results hide no rounding.
fn widened(mut operands: Vec<Operand>, precise: DType) -> Option<Vec<Operand>> {
    let is_narrower = |tensor: &mut TensorType| {
        tensor.dtype.is_float() && std::mem::replace(&mut tensor.dtype, precise) != precise
    };
    let all_are = tensors(&mut operands).all(is_narrower);
    all_are.then_some(operands)
}

/// A reduction as it is, and with more results if it has few and there are `several` ways.
fn of_reduction(
    mut operands: Vec<Operand>,
    reduced: &[usize],
    hard: bool,
    several: bool,
) -> Vec<Trial> {
    let mut grown = operands.clone();
    let cancelling = Some(if hard { reduced.to_vec() } else { Vec::new() });
    let Some(TensorType { layout, .. }) = tensors(&mut operands).next() else { return Vec::new() };
    let kept: Vec<usize> = (0..layout.shape.len()).filter(|dim| !reduced.contains(dim)).collect();
    let results: i64 = kept.iter().map(|&dim| layout.shape[dim]).product();
    let growth = if several {
        (MANY_RESULTS / results).min(MOST_GROWN / layout.span().max(layout.numel()))
    } else {
        1
    };
    let slowest = kept.into_iter().max_by_key(|&dim| layout.strides[dim]).filter(|_| growth > 1);
    let rounds = if slowest.is_none() {
        (FEW_RESULTS / results).max(growth.min(MOST_ROUNDS))
    } else {
        FEW_RESULTS / results
    };
    let mut trials = vec![Trial {
        operands,
        cancelling: cancelling.clone(),
        rounds: rounds.max(1),
        draws: false,
    }];
    if let Some(dim) = slowest {
        if let Some(TensorType { layout, .. }) = tensors(&mut grown).next() {
            let one = layout.span() - (layout.shape[dim] - 1) * layout.strides[dim];
            layout.strides[dim] =
                layout.strides[dim].max(if layout.shape[dim] > 1 { 1 } else { one });
            layout.shape[dim] *= growth;
        }
        trials.insert(0, Trial { operands: grown, cancelling, rounds: 1, draws: false });
    }
    trials
}

/// A function on operands that are laid out as `typical`, and on a CPU as it is too. A GPU's kernels
/// compute the same for every layout.
fn of_function(real: Vec<Operand>, typical: &Layout, on_cuda: bool) -> Vec<Trial> {
    let mut grown = real.clone();
    let most =
        tensors(&mut grown).map(|x| (x.layout.numel() > 1, !x.layout.shape.is_empty())).max();
    let mut rounds = 1;
    for tensor in tensors(&mut grown) {
        let (own, rank) = (&mut tensor.layout, typical.shape.len());
        if tensor.residence != Residence::Host
            && Some((own.numel() > 1, !own.shape.is_empty())) == most
        {
            (*own, tensor.skew) = (typical.clone(), 0);
        } else {
            // Eager may treat a single element apart, so it stays one. Each round has another.
            (*own, rounds) = (Layout::contiguous(&vec![1; own.shape.len().min(1) * rank]), SINGLES);
        }
    }
    let mut trials = vec![Trial { operands: grown, cancelling: None, rounds, draws: false }];
    if !on_cuda {
        let mut operands = cut_down(real, MOST_MAPPED);
        let count = tensors(&mut operands).map(|x| x.layout.numel()).max().unwrap_or(FEW_MAPPED);
        let rounds = (FEW_MAPPED / count.max(1)).clamp(rounds, MOST_ROUNDS);
        trials.push(Trial { operands, cancelling: None, rounds, draws: false });
    }
    trials
}

impl Question {
    /// The question that the call which has just been lowered raises, if it follows eager.
    pub(crate) fn of(
        cx: &mut Lowering,
        position: usize,
        call: &Call,
        values: &[Value],
    ) -> Option<Question> {
        let ((followed, precise), ways) = (cx.followed.take()?, cx.ways);
        let (mut call, mut sources) = (call.clone(), Vec::new());
        call.args.iter_mut().for_each(|(_, arg)| renumber(arg, &mut sources));
        let operand = |&place: &usize| match &values[place] {
            Value::Tensor(tensor) => Operand::Tensor(tensor.described()),
            Value::Number(number) => Operand::Number(*number),
            _ => Operand::Float,
        };
        let real: Vec<Operand> = sources.iter().map(operand).collect();
        let mut trials = match followed {
            Followed::Order { dims, hard } => {
                let operands = cut_down(real, MOST_REDUCED[usize::from(cx.on_cuda())]);
                of_reduction(operands, &dims, hard, ways > 1)
            }
            Followed::Function(layout) => of_function(real, &layout, cx.on_cuda()),
            Followed::Draw => {
                call.args.retain(|(name, _)| name != "generator");
                let count = values
                    .last()
                    .and_then(|result| result.tensor().ok())
                    .map_or(1, |x| x.layout.numel());
                let rounds = (FEW_MAPPED / count.max(1)).clamp(1, MOST_ROUNDS);
                vec![Trial { operands: real, cancelling: None, rounds, draws: true }]
            }
        };
        let precise =
            precise.filter(|_| ways > 1 && call.args.iter().all(|(name, _)| name != "dtype"));
        let wide = precise.and_then(|precise| widened(trials[0].operands.clone(), precise));
        trials.extend(wide.map(|operands| Trial { operands, ..trials[0].clone() }));
        Some(Question { position, call, sources, ways, trials })
    }
}
