//! Library functions whose bits only eager knows, replaced by what eager is found to give.

use qfuse_aten::Number;
use rustc_hash::FxHashMap;

use super::insert_call;
use crate::{
    Arg, Call, Constant, Element, Graph, Host, HostError, Id, Kind, StandIn, Tensor, Type,
};

pub const TABULATED: [&str; 15] = [
    "exp", "exp2", "expm1", "log", "log2", "log1p", "rsqrt", "pow", "tanh", "erf", "sin", "cos",
    "sigmoid", "silu", "softplus",
];
const ROUNDINGS: [&str; 3] = ["aten.floor", "aten.ceil", "aten.round"];
/// These give whole numbers whenever their operands are whole.
const KEEP_WHOLE: &str = "add sub rsub mul neg abs clamp clamp_min clamp_max minimum maximum amin \
    amax where masked_fill clone _to_copy full scalar_tensor zeros ones arange";
const TWO: Arg = Arg::Number(Number::Float(2.0));

/// A call that reads one tensor and has no keywords, and that tensor.
fn of_one_tensor(graph: &Graph, id: Id) -> Option<(Call, &Tensor)> {
    let (call, [source]) = (graph[id].call()?, &graph[id].sources[..]) else { return None };
    Some((call.clone(), graph[*source].ty.tensor()?)).filter(|_| call.kwargs.is_empty())
}

/// The node of each table so far. Steps that share one can be rolled into a loop.
#[derive(Default)]
pub struct Tables(FxHashMap<usize, Id>);

impl Tables {
    fn node(&mut self, graph: &mut Graph, next: Id, table: Constant) -> Id {
        let (kind, ty) = (Kind::Constant(table.object, None), Type::Tensor(table.like));
        *self.0.entry(table.identity).or_insert_with(|| graph.insert_before(next, kind, ty))
    }
}

/// A number to the power of a tensor is row-major, unlike other elementwise results.
fn is_row_major(graph: &Graph, id: Id) -> bool {
    graph[id].is("aten.pow", "Scalar")
}

pub fn tabulate(
    graph: &mut Graph,
    id: Id,
    tables: &mut Tables,
    host: &dyn Host,
) -> Result<(), HostError> {
    if let Some((call, x)) = of_one_tensor(graph, id)
        && x.element.is_narrow()
        && let Some(table) = host.table(&call, x)?
    {
        let stand_in = Some(StandIn::Table {
            values: tables.node(graph, id, table.values),
            dense_only: table.dense_only,
            row_major: is_row_major(graph, id),
        });
        graph.replace(id, Kind::Call(Call { stand_in, ..call }));
    }
    Ok(())
}

/// The logarithm that only a rounding reads is replaced by what that rounding gives.
pub fn round_logarithm(
    graph: &mut Graph,
    id: Id,
    tables: &mut Tables,
    host: &dyn Host,
) -> Result<(), HostError> {
    let users = &graph[id].users;
    let is_only = |name: &&str| users.iter().all(|&user| graph[user].is(name, "default"));
    if let Some((call, x)) = of_one_tensor(graph, id)
        && let Some(rounding) = users.first().and_then(|&user| graph[user].call())
        && ROUNDINGS.iter().any(is_only)
        && let Some(steps) = host.log2_steps(&rounding.op, x.device)?
    {
        let stand_in = Some(StandIn::RoundedLog2 { steps: tables.node(graph, id, steps) });
        graph.replace(id, Kind::Call(Call { stand_in, ..call }));
    }
    Ok(())
}

pub fn raise_two(
    graph: &mut Graph,
    id: Id,
    wholes: &mut Wholes,
    host: &dyn Host,
) -> Result<(), HostError> {
    let Some(Call { args, .. }) = graph[id].call() else { return Ok(()) };
    let (Some(base), Some(&Arg::Node(exponent))) = (args.first(), args.last()) else {
        return Ok(());
    };
    let Some(n) = graph[exponent].ty.tensor().filter(|_| wholes.has(graph, exponent)) else {
        return Ok(());
    };
    let power = || {
        Ok::<_, HostError>(Call::new(host.op("aten.pow.Scalar")?, vec![TWO, Arg::Node(exponent)]))
    };
    let call = match graph[id].name() {
        "aten.ldexp" => {
            let x = base.node().and_then(|base| graph[base].ty.tensor());
            if x.is_some_and(|x| [x.element, n.element] == [Element::F32; 2]) {
                let (base, n) = (base.clone(), n.clone());
                let power = insert_call(graph, id, power()?, n);
                let product = Call::new(host.op("aten.mul.Tensor")?, vec![base, Arg::Node(power)]);
                graph.replace(id, Kind::Call(product));
                raise_two(graph, power, wholes, host)?;
            }
            return Ok(());
        }
        "aten.exp2" => Call::new(host.op("aten.exp2.default")?, vec![Arg::Node(exponent)]),
        _ if is_two(graph, base, &graph[id].tensors()[0], n) => power()?,
        _ => return Ok(()),
    };
    if n.element.name != "bool" && host.gives_powers_of_two(&call, n)? {
        let sources = graph[id].sources.clone();
        let stand_in = Some(StandIn::WholePower { row_major: is_row_major(graph, id) });
        graph.replace(id, Kind::Call(Call { stand_in, ..call }));
        sources.into_iter().for_each(|source| graph.remove_if_unread(source));
    }
    Ok(())
}

fn is_two(graph: &Graph, base: &Arg, result: &Tensor, exponent: &Tensor) -> bool {
    let is_laid_out_alike =
        (&result.shape, &result.strides) == (&exponent.shape, &exponent.strides);
    let number = match base.node().map(|id| graph[id].call()) {
        None => base.number(),
        Some(Some(fill)) if is_laid_out_alike => match fill.op.name.as_str() {
            "aten.full" | "aten.full_like" => fill.args.get(1).and_then(Arg::number),
            "aten.scalar_tensor" => fill.args.first().and_then(Arg::number),
            _ => None,
        },
        Some(_) => None,
    };
    matches!(number, Some(Number::Int(2) | Number::Float(2.0)))
}

/// Whether each of the nodes that have been asked about holds only whole numbers.
#[derive(Default)]
pub struct Wholes(FxHashMap<Id, bool>);

impl Wholes {
    fn has(&mut self, graph: &Graph, root: Id) -> bool {
        let mut waiting = vec![root];
        while let Some(&id) = waiting.last() {
            let (gives, keeps) = (gives_whole(graph, id), keeps_whole(graph, id));
            let sources = if keeps && !gives { &graph[id].sources[..] } else { &[] };
            let known = waiting.len();
            waiting.extend(sources.iter().filter(|source| !self.0.contains_key(source)));
            if waiting.len() == known {
                let inherits = keeps && sources.iter().all(|source| self.0[source]);
                self.0.insert(id, gives || inherits);
                waiting.pop();
            }
        }
        self.0[&root]
    }
}

fn gives_whole(graph: &Graph, id: Id) -> bool {
    let is_rounding = ROUNDINGS.iter().chain(&["aten.trunc"]).any(|op| graph[id].is(op, "default"));
    is_rounding || graph[id].ty.tensor().is_some_and(|tensor| tensor.element.is_whole)
}

fn keeps_whole(graph: &Graph, id: Id) -> bool {
    let node = &graph[id];
    let (Some(call), Some(result)) = (node.call(), node.ty.tensor()) else { return false };
    let args = call.args.iter().chain(call.kwargs.iter().map(|entry| &entry.1));
    let has_fraction =
        args.filter_map(Arg::number).any(|n| matches!(n, Number::Float(n) if n.fract() != 0.0));
    let is_view = graph.viewed(id).is_some() && !node.is("aten.view", "dtype");
    let op = node.name().strip_prefix("aten.");
    let keeps = is_view || KEEP_WHOLE.split(' ').any(|name| Some(name) == op);
    keeps && result.element.size >= 2 && !has_fraction
}
