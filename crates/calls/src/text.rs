//! Graphs and schedules as text, for `QFUSE_LOG` and for tests.

use std::fmt::{Display, Formatter, Result};

use qfuse_aten::Number;

use crate::{Arg, Device, Graph, Id, Kind, Schedule, Step, Tensor};

fn listed(items: impl IntoIterator<Item = impl ToString>) -> String {
    items.into_iter().map(|item| item.to_string()).collect::<Vec<_>>().join(", ")
}

impl Display for Id {
    fn fmt(&self, f: &mut Formatter) -> Result {
        write!(f, "v{}", self.0)
    }
}

impl Display for Device {
    fn fmt(&self, f: &mut Formatter) -> Result {
        match self {
            Device::Cpu => write!(f, "cpu"),
            Device::Cuda(ordinal) => write!(f, "cuda:{ordinal}"),
            Device::Other(kind) => write!(f, "{kind}"),
        }
    }
}

impl Display for Tensor {
    fn fmt(&self, f: &mut Formatter) -> Result {
        write!(f, "{}{:?}", self.element.name, self.shape)
    }
}

impl Display for Arg {
    fn fmt(&self, f: &mut Formatter) -> Result {
        match self {
            Arg::None => write!(f, "None"),
            Arg::Number(Number::Bool(value)) => write!(f, "{value}"),
            Arg::Number(Number::Int(value)) => write!(f, "{value}"),
            Arg::Number(Number::Float(value)) => write!(f, "{value:?}"),
            Arg::Element(element) => write!(f, "{}", element.name),
            Arg::Device(device) => write!(f, "{device}"),
            Arg::Node(id) => write!(f, "{id}"),
            Arg::Group(_, items) => write!(f, "[{}]", listed(items)),
            Arg::Object(_, Ok(qfuse_aten::Arg::Text(text)) | Err(text)) => write!(f, "{text}"),
            Arg::Object(_, Ok(other)) => write!(f, "{other:?}"),
        }
    }
}

impl Display for Graph {
    fn fmt(&self, f: &mut Formatter) -> Result {
        for (id, node) in self.nodes() {
            let value = match &node.kind {
                Kind::Output(results) => return writeln!(f, "return {results}"),
                Kind::Input => "input".into(),
                Kind::Constant(..) => "constant".into(),
                Kind::Call(call) => {
                    let keywords = call.kwargs.iter().map(|(name, arg)| format!("{name}={arg}"));
                    let args = listed(call.args.iter().map(Arg::to_string).chain(keywords));
                    format!("{}({args})", call.op.name)
                }
            };
            match node.tensors() {
                [] => writeln!(f, "{id} = {value}")?,
                tensors => writeln!(f, "{id}: {} = {value}", listed(tensors))?,
            }
        }
        Ok(())
    }
}

/// The steps, one to a line.
impl Display for Schedule {
    fn fmt(&self, f: &mut Formatter) -> Result {
        self.steps.iter().try_for_each(|step| match step {
            Step::Region(region) => {
                let [results, operands, nodes] =
                    [&region.results, &region.operands, &region.nodes].map(listed);
                writeln!(f, "{results} = fused({operands}) on {}: {nodes}", region.device)
            }
            Step::Call(id) => {
                let reason = self.unfused.get(id).map(|reason| format!("  # {reason}"));
                let (name, sources) = (self.graph[*id].name(), listed(&self.graph[*id].sources));
                writeln!(f, "{id} = {name}({sources}){}", reason.unwrap_or_default())
            }
        })
    }
}
