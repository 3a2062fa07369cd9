//! A region: a run of calls that is lowered to one graph.

use qfuse_ir::{DType, Graph, Layout, Origin, Residence};

use crate::lowering::{Args, Lowering, Tensor, Value};
use crate::{
    Arg, Call, Declined, Described, Dialect, Number, Operand, Question, Result, decline, ops,
};

/// Calls in order, and which of their results are needed afterwards.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Region {
    /// The calls. Each one's position is the [`Origin`] of the nodes that it makes.
    pub calls: Vec<Call>,
    /// What the region returns, numbered as [`Arg::Value`] is.
    pub results: Vec<usize>,
}

/// A result of a region.
#[derive(Clone, Debug, PartialEq)]
pub enum Returned {
    /// A view of the graph's output at position `output`. The offset counts elements of `dtype`.
    /// Eager has that storage `shift` bytes after an aligned address, and a GPU's sums of it depend
    /// on that.
    #[allow(missing_docs)]
    Tensor { output: usize, dtype: DType, layout: Layout, offset: i64, shift: i64 },
    /// The operand at this position, which has been written.
    Operand(usize),
    /// A size, which is known without running anything.
    Int(i64),
}

/// A region for operands of one type and layout.
#[derive(Clone, Debug)]
pub struct Lowered {
    /// Its inputs are the tensors and floats among the operands, in order.
    pub graph: Graph,
    /// One for each of the region's results, or for each of its items if it is a list.
    pub returned: Vec<Returned>,
    /// The operands that it writes to.
    pub written: Vec<Update>,
    /// What it draws, in order. Each adds two `I64` inputs: the generator's seed and its offset.
    pub draws: Vec<Draws>,
}

/// Draws that follow one another from one generator.
#[derive(Clone, Copy, Debug)]
pub struct Draws {
    /// What the calls give as their `generator`, unless it is the device's own.
    pub generator: Option<i64>,
    /// How far they move its offset.
    pub count: i64,
}

/// An operand that is written.
#[derive(Clone, Copy, Debug)]
pub struct Update {
    /// Its position among the operands, and among the graph's inputs.
    pub operand: usize,
    #[allow(missing_docs)]
    pub input: usize,
    /// How many writes its version counter is to count.
    pub versions: i64,
}

impl Region {
    /// The operands and the result of each call, numbered as [`Arg::Value`] is, and the questions
    /// that must be answered before the calls are lowered.
    pub fn describe(
        &self,
        operands: &[Operand],
        dialect: &Dialect,
    ) -> Result<(Vec<Described>, Vec<Question>)> {
        let mut questions = Vec::new();
        let (_, values) = self.lower_calls(operands, dialect, Some(&mut questions))?;
        Ok((values.into_iter().map(described).collect(), questions))
    }

    fn lower_calls<'a>(
        &self,
        operands: &[Operand],
        dialect: &'a Dialect,
        mut questions: Option<&mut Vec<Question>>,
    ) -> Result<(Lowering<'a>, Vec<Value>)> {
        let (graph, storages, written, draws) = Default::default();
        let mut cx =
            Lowering { graph, dialect, storages, written, draws, way: 0, ways: 1, followed: None };
        let mut values = operands
            .iter()
            .map(|operand| bind(&mut cx, operand))
            .collect::<Result<Vec<Value>>>()?;
        for (position, call) in self.calls.iter().enumerate() {
            cx.graph.set_origin(Origin(position as u32));
            (cx.way, cx.ways) = (call.way, 1);
            let args =
                call.args.iter().map(|(name, arg)| Ok((name.as_str(), resolve(arg, &values)?)));
            let result = ops::lower(&mut cx, &call.op, &Args(args.collect::<Result<_>>()?));
            values.push(result.map_err(|reason| {
                if self.calls.len() > 1 {
                    Declined(format!("{}: {reason}", call.op))
                } else {
                    reason
                }
            })?);
            if let Some(questions) = &mut questions {
                questions.extend(Question::of(&mut cx, position, call, &values));
            }
        }
        Ok((cx, values))
    }

    /// Lowers the calls for these operands.
    pub fn lower(&self, operands: &[Operand], dialect: &Dialect) -> Result<Lowered> {
        let (mut cx, values) = self.lower_calls(operands, dialect, None)?;
        let mut outputs: Vec<Option<usize>> = vec![None; cx.storages.len()];
        let mut returned = Vec::new();
        let operand_of = |storage: usize| {
            let mut tensors =
                (0..operands.len()).filter(|&n| matches!(operands[n], Operand::Tensor(_)));
            tensors.nth(storage).unwrap_or(0)
        };
        let update = |&(input, storage, versions): &_| Update {
            operand: operand_of(storage),
            input,
            versions,
        };
        let written: Vec<Update> = cx.written.iter().map(update).collect();
        let results = self.results.iter().map(|&result| resolve(&Arg::Value(result), &values));
        for result in results.collect::<Result<Vec<_>>>()?.iter().flat_map(Value::list) {
            returned.push(match result.clone() {
                Value::Tensor(Tensor { storage, .. })
                    if cx.written.iter().any(|it| it.1 == storage) =>
                {
                    Returned::Operand(operand_of(storage))
                }
                Value::Tensor(Tensor { dtype, layout, storage, offset, base, .. }) => {
                    let output = match (outputs[storage], &cx.storages[storage]) {
                        (Some(output), _) => output,
                        (None, Some(owner)) => cx.graph.output(owner.node, owner.layout.clone())?,
                        (None, None) => return decline("a result is a view of an operand"),
                    };
                    outputs[storage] = Some(output);
                    let shift = if cx.on_cuda() { base } else { 0 };
                    Returned::Tensor { output, dtype, layout, offset, shift }
                }
                Value::Number(Number::Int(size)) => Returned::Int(size),
                _ => return decline("a result is neither a tensor nor a size"),
            });
        }
        Ok(Lowered {
            graph: cx.graph,
            returned,
            written,
            draws: cx.draws.iter().map(|entry| entry.0).collect(),
        })
    }
}

fn described(value: Value) -> Described {
    match value {
        Value::Tensor(tensor) => Described::Tensor(tensor.described()),
        Value::Number(number) => Described::Number(number),
        Value::List(items) => Described::List(items.into_iter().map(described).collect()),
        _ => Described::Other,
    }
}

fn bind(cx: &mut Lowering, operand: &Operand) -> Result<Value> {
    Ok(match operand {
        Operand::Number(number) => Value::Number(*number),
        Operand::Float => {
            Value::Float(cx.graph.input(DType::F64, Layout::default(), Residence::Host)?)
        }
        Operand::Tensor(tensor) => {
            let (dtype, layout) = (tensor.dtype, tensor.layout.clone());
            let node = cx.graph.input(dtype, layout.clone(), tensor.residence)?;
            cx.storages.push(None);
            Tensor {
                node,
                dtype,
                layout,
                storage: cx.storages.len() - 1,
                offset: 0,
                base: tensor.skew * dtype.size(),
                on_host: tensor.residence == Residence::Host,
            }
            .into()
        }
    })
}

fn resolve(arg: &Arg, values: &[Value]) -> Result<Value> {
    Ok(match arg {
        Arg::None => Value::None,
        Arg::Number(number) => Value::Number(*number),
        Arg::Text(text) => Value::Text(text.clone()),
        Arg::DType(dtype) => Value::DType(*dtype),
        Arg::Value(position) => values
            .get(*position)
            .cloned()
            .ok_or_else(|| Declined(format!("there is no value {position}")))?,
        Arg::List(items) => {
            Value::List(items.iter().map(|item| resolve(item, values)).collect::<Result<_>>()?)
        }
    })
}
