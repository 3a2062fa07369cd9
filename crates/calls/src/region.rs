//! Spells a region as the calls that are lowered, with each defined op replaced by its definition.

use qfuse_aten::{self as aten, Described, Dialect, Number, Operand, Question};
use rustc_hash::{FxHashMap, FxHashSet};

use crate::{Arg, Call, Device, Graph, Group, Host, Id, StandIn, Stop};

/// These say where a result goes or how it is tracked. The survey looks at the result itself.
const PLACEMENT: [&str; 5] = ["device", "layout", "pin_memory", "non_blocking", "implicit"];

/// Calls that run fused.
#[derive(Clone, Debug)]
#[allow(missing_docs)]
pub struct Region {
    pub device: Device,
    pub nodes: Vec<Id>,
    pub operands: Vec<Id>,
    pub results: Vec<Id>,
}

/// A region for operands of one type and layout.
pub struct Written {
    /// What is lowered.
    pub calls: aten::Region,
    /// For each of those calls, the node that it is part of.
    pub nodes: Vec<Id>,
    /// What the last of them gives.
    pub last: Described,
}

/// Where each node's value is among the operands and the calls.
type Places = FxHashMap<Id, usize>;

impl Region {
    /// A definition may decide on sizes, so the calls are written anew for each kind of operands.
    pub fn write(
        &self,
        graph: &Graph,
        operands: &[Operand],
        dialect: &Dialect,
        host: &dyn Host,
    ) -> Result<Written, Stop> {
        let (calls, originals) = (aten::Region::default(), FxHashMap::default());
        let mut writer = Writer { calls, originals, operands, dialect, host, device: self.device };
        let mut places: Places = self.operands.iter().copied().zip(0..).collect();
        let mut nodes = Vec::new();
        for &id in &self.nodes {
            places.insert(id, writer.node(graph, id, &places)?);
            nodes.resize(writer.calls.calls.len(), id);
        }
        writer.calls.results = self.results.iter().map(|id| places[id]).collect();
        let (mut values, questions) = writer.describe()?;
        for question in &questions {
            writer.calls.calls[question.position].way = writer.way(question)?;
        }
        Ok(Written { calls: writer.calls, nodes, last: values.pop().unwrap_or(Described::Other) })
    }
}

struct Writer<'a> {
    calls: aten::Region,
    /// By a call's position, that call as PyTorch is given it, and the place of each of its sources.
    originals: FxHashMap<usize, (Call, Vec<(Id, usize)>)>,
    operands: &'a [Operand],
    dialect: &'a Dialect,
    host: &'a dyn Host,
    device: Device,
}

impl Writer<'_> {
    /// A Python thread's stack may be too small for lowering.
    fn describe(&self) -> Result<(Vec<Described>, Vec<Question>), Stop> {
        let describe = || self.calls.describe(self.operands, self.dialect);
        Ok(stacker::maybe_grow(128 << 10, 8 << 20, describe)?)
    }

    fn way(&self, question: &Question) -> Result<usize, Stop> {
        let (call, places) = &self.originals[&question.position];
        let source =
            |place: &usize| places.iter().find(|entry| entry.1 == *place).map(|entry| entry.0);
        let sources: Vec<Id> = question.sources.iter().filter_map(source).collect();
        self.host.way(question, call, &sources, self.dialect, self.device)
    }

    fn push(&mut self, op: &str, args: Vec<(&str, aten::Arg)>) -> usize {
        let args = args.into_iter().map(|(name, arg)| (name.into(), arg)).collect();
        self.calls.calls.push(aten::Call { op: op.into(), args, way: 0 });
        self.operands.len() + self.calls.calls.len() - 1
    }

    fn node(&mut self, graph: &Graph, id: Id, places: &Places) -> Result<usize, Stop> {
        let (node, place) = (&graph[id], |id| aten::Arg::Value(places[&id]));
        let Some(call) = node.call() else { return Ok(places[&id]) };
        let flag = |value| aten::Arg::Number(Number::Bool(value));
        let (op, mut args) = match call.stand_in {
            None if call.op.traits.is_defined => return self.definition(graph, id, call, places),
            None => {
                let sources = node.sources.iter().map(|id| (*id, places[id])).collect();
                self.originals.insert(self.calls.calls.len(), (call.clone(), sources));
                return Ok(self.push(&call.op.name, named(call, places)?));
            }
            Some(StandIn::Table { values, dense_only, row_major }) => {
                let flags = [("dense_only", flag(dense_only)), ("row_major", flag(row_major))];
                ("qfuse.tabulated", [&[("table", place(values))], &flags[..]].concat())
            }
            Some(StandIn::RoundedLog2 { steps }) => {
                ("qfuse.rounded_log2", vec![("steps", place(steps))])
            }
            Some(StandIn::WholePower { row_major }) => {
                ("qfuse.whole_power", vec![("row_major", flag(row_major))])
            }
        };
        args.push(("self", place(node.sources[0])));
        Ok(self.push(op, args))
    }

    fn definition(
        &mut self,
        graph: &Graph,
        id: Id,
        call: &Call,
        outer: &Places,
    ) -> Result<usize, Stop> {
        let values = self.describe()?.0;
        let sources = &graph[id].sources;
        let described: Vec<_> = sources.iter().map(|id| (*id, values[outer[id]].clone())).collect();
        let body = self.host.definition(call, &described, self.device)?;
        let mut places: Places = body.inputs().zip(sources.iter().map(|id| outer[id])).collect();
        for (inner, _) in body.calls() {
            places.insert(inner, self.node(&body, inner, &places)?);
        }
        let result = self.fresh(&body, body.results(), &places, &mut body.inputs().collect())?;
        Ok(self.push("operator.pos", vec![("self", result)]))
    }

    /// An op's result never shares a storage that is `taken` by an argument or another result.
    fn fresh(
        &mut self,
        body: &Graph,
        result: &Arg,
        places: &Places,
        taken: &mut FxHashSet<Id>,
    ) -> Result<aten::Arg, Stop> {
        Ok(match result {
            Arg::Group(_, items) => aten::Arg::List(
                items
                    .iter()
                    .map(|item| self.fresh(body, item, places, taken))
                    .collect::<Result<_, _>>()?,
            ),
            Arg::Node(id) if !taken.insert(owner(body, *id)) => aten::Arg::Value(
                self.push("aten.clone", vec![("self", aten::Arg::Value(places[id]))]),
            ),
            other => lowered(other, places)?,
        })
    }
}

fn owner(graph: &Graph, id: Id) -> Id {
    std::iter::successors(Some(id), |&id| graph.viewed(id)).last().unwrap_or(id)
}

/// A call's arguments by their parameters' names, with the defaults.
fn named<'a>(call: &'a Call, places: &Places) -> Result<Vec<(&'a str, aten::Arg)>, String> {
    let given = call.op.parameters.iter().enumerate().map(|(position, (name, default))| {
        (name.as_str(), call.args.get(position).or(call.keyword(name)).unwrap_or(default))
    });
    given
        .filter(|(name, arg)| !matches!(arg, Arg::None) && !PLACEMENT.contains(name))
        .map(|(name, arg)| Ok((name, lowered(arg, places)?)))
        .collect()
}

fn lowered(arg: &Arg, places: &Places) -> Result<aten::Arg, String> {
    let refusal = |what: &str| Err(format!("qfuse can't take the argument {what}"));
    match arg {
        Arg::None => Ok(aten::Arg::None),
        Arg::Number(number) => Ok(aten::Arg::Number(*number)),
        Arg::Element(element) => element.known().map(aten::Arg::DType),
        Arg::Node(id) => Ok(aten::Arg::Value(places[id])),
        Arg::Group(Group::List | Group::Tuple, items) => items
            .iter()
            .map(|item| lowered(item, places))
            .collect::<Result<_, _>>()
            .map(aten::Arg::List),
        Arg::Object(_, Ok(plain)) => Ok(plain.clone()),
        Arg::Object(_, Err(text)) => refusal(text),
        Arg::Group(..) | Arg::Device(_) => refusal(&arg.to_string()),
    }
}
