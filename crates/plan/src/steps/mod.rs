//! Step functions: chains of ops from one float to a few values, however they are spelled.
//!
//! A chain's steps are found by running it on ranges of floats (`ranges`), and it is then built
//! again in the cheapest form that has the same steps (`forms`). `choices` has the builder's
//! rewrites for values that are chosen among constants.

pub(crate) mod choices;
mod forms;
mod ranges;

use qfuse_ir::{DType, Op};
use rustc_hash::FxHashMap;

use crate::{Expr, Kernel, Rewrite, Sink, ValueId};
use ranges::{Chain, Link};

/// The most values in a chain.
const LONGEST: usize = 256;

/// What a target does that bears on step functions.
#[derive(Clone, Copy)]
pub struct Machine {
    /// The bits of every `F32` NaN that its arithmetic gives, if those are always the same.
    pub nan: Option<u32>,
    /// The entries of a list that one instruction picks from.
    pub entries: usize,
    /// If it can run the work again as spelled, the check whose failure asks for that.
    pub check: Option<usize>,
}

/// The kernel with each step function in its cheapest form.
pub fn respell(kernel: &Kernel, machine: Machine) -> Kernel {
    let sources = sources(kernel);
    let mut known = FxHashMap::default();
    let mut chosen = FxHashMap::default();
    for end in ends(kernel, &sources) {
        let Some(source) = sources[end.index()] else { continue };
        if let Some(chain) = chain(kernel, source, end, machine) {
            let form =
                known.entry(chain).or_insert_with_key(|chain| forms::cheapest(chain, machine));
            chosen.extend(form.clone().map(|form| (end.index(), (source, form))));
        }
    }
    if chosen.is_empty() {
        return kernel.clone();
    }
    let mut unchecked: Vec<(usize, ValueId)> = chosen
        .iter()
        .filter(|entry| entry.1.1.fails_on_nan)
        .map(|(&end, entry)| (end, entry.0))
        .collect();
    unchecked.sort_unstable();
    kernel.map(|b, _, images| {
        let (source, form) = chosen.get(&images.len())?;
        // One check serves all the sources that have the same axes.
        let alike = unchecked.iter().filter(|entry| kernel[entry.1].axes == kernel[*source].axes);
        if let (true, Some(check)) =
            (alike.clone().next_back().is_some_and(|last| last.0 == images.len()), machine.check)
        {
            let all = alike.fold(b.bits(DType::Bool, 1), |all, entry| {
                let is_number = b.apply(Op::Eq, &[images[entry.1.index()]; 2]);
                b.apply(Op::And, &[all, is_number])
            });
            b.effect(all, Sink::Check(check));
        }
        Some(form.build(b, images[source.index()]))
    })
}

/// For each value, the earliest that it is a function of alone. A constant has none.
fn sources(kernel: &Kernel) -> Vec<Option<ValueId>> {
    let mut sources: Vec<Option<ValueId>> = Vec::new();
    for (id, value) in kernel.iter() {
        let mut all = value.expr.operands().iter().filter_map(|operand| sources[operand.index()]);
        let shared = all.next().filter(|&first| all.all(|other| other == first));
        sources.push(match &value.expr {
            Expr::Const(_) => None,
            // A 16-bit float has few values, which a target has its own ways with.
            Expr::Apply(Op::Cast(DType::F32), x) if kernel[x[0]].dtype.is_float() => Some(id),
            Expr::Apply(..) => shared.filter(|&x| kernel[x].dtype == DType::F32).or(Some(id)),
            _ => Some(id),
        });
    }
    sources
}

/// The last value of each chain, short of the shifts and masks that pack it.
fn ends(kernel: &Kernel, sources: &[Option<ValueId>]) -> Vec<ValueId> {
    if !kernel.switches.is_on(Rewrite::RespellSteps) {
        return Vec::new();
    }
    let leaving = kernel.iter().flat_map(|(id, value)| {
        value.expr.operands().iter().filter(move |x| sources[x.index()] != sources[id.index()])
    });
    let unpacked = |mut id: ValueId| {
        while let Expr::Apply(Op::Cast(_) | Op::Shl | Op::Shr | Op::ShrU | Op::And, operands) =
            &kernel[id].expr
            && kernel[operands[0]].dtype.is_int()
            && operands[1..].iter().all(|x| sources[x.index()].is_none())
        {
            id = operands[0];
        }
        id
    };
    let stored = kernel.effects.iter().map(|effect| effect.value);
    let mut ends: Vec<ValueId> = leaving.copied().chain(stored).map(unpacked).collect();
    ends.retain(|&id| matches!(kernel[id].dtype, DType::I32 | DType::F32));
    ends.sort_unstable();
    ends.dedup();
    ends
}

/// The ops from `source` to `end`, if several of them compare. Others are as cheap as they can be.
fn chain(kernel: &Kernel, source: ValueId, end: ValueId, machine: Machine) -> Option<Chain> {
    let (mut members, mut waiting) = (vec![source], vec![end]);
    while let Some(id) = waiting.pop() {
        if !members.contains(&id) {
            (members.len() < LONGEST).then_some(())?;
            members.push(id);
            waiting.extend(kernel[id].expr.operands());
        }
    }
    let compares = |id: &&ValueId| matches!(kernel[**id].expr, Expr::Apply(op, _) if op.compares());
    (members.iter().filter(compares).count() >= 2).then_some(())?;
    members[1..].sort_unstable();
    let is_narrowed = |id: ValueId| {
        let mut users = kernel.values.iter().filter(|user| user.expr.operands().contains(&id));
        kernel.effects.iter().all(|effect| effect.value != id)
            && users.all(|user| user.dtype.is_int() && user.dtype.size() < 4)
    };
    let link = |&id: &ValueId| match &kernel[id].expr {
        &Expr::Const(bits) => Some(Link::Const(kernel[id].dtype, bits)),
        Expr::Apply(op, operands) => {
            let place = |x: &ValueId| members.iter().position(|member| member == x);
            Some(Link::Apply {
                op: *op,
                dtypes: [kernel[operands[0]].dtype, kernel[id].dtype],
                operands: operands.iter().map(place).collect::<Option<_>>()?,
                is_narrowed: *op == Op::Cast(DType::I32) && is_narrowed(id),
            })
        }
        _ => None,
    };
    let facts = kernel[source].facts;
    let is_computed = matches!(
        kernel[source].expr,
        Expr::Apply(Op::Add | Op::Sub | Op::Mul | Op::Div | Op::Fma, _)
    );
    Some(Chain {
        links: members[1..].iter().map(link).collect::<Option<_>>()?,
        dtype: kernel[end].dtype,
        bounds: [facts.lo, facts.hi].map(|bound| (bound as f32).to_bits()),
        may_be_nan: facts.nan,
        given_nan: machine.nan.filter(|_| is_computed),
        made_nan: machine.nan,
    })
}
