//! The typed graph of ATen calls that every front end yields, and the passes that decide how it runs.
//!
//! [`schedule`] rewrites a [`Graph`], finds the calls that can't be fused, and groups the rest into
//! [`Region`]s. What only the running PyTorch knows is asked of a [`Host`].

mod graph;
mod hazards;
mod host;
mod offsets;
mod partition;
mod region;
mod rewrite;
mod survey;
mod text;
mod types;
mod updates;

pub use graph::{Arg, Call, Graph, Group, Id, Kind, Node, Op, StandIn, Traits};
pub use host::{Constant, Foreign, Host, HostError, Stop, Table};
pub use region::{Region, Written};
pub use survey::{Reasons, result_of, survey};
pub use types::{Device, Element, Tensor, Type};

const NO_GAIN: &str = "alone among ops that PyTorch runs, it would save no pass over memory";

/// One thing that a run does.
#[derive(Clone, Debug)]
pub enum Step {
    /// PyTorch runs this call.
    Call(Id),
    /// Kernels run these calls.
    Region(Region),
}

/// A graph, and the order in which its parts run.
pub struct Schedule {
    /// The graph as it has been rewritten.
    pub graph: Graph,
    /// Each step reads only inputs, constants and what earlier steps gave.
    pub steps: Vec<Step>,
    /// The calls that can't be fused.
    pub unfused: Reasons,
}

/// Decides how a graph runs.
pub fn schedule(mut graph: Graph, host: &dyn Host) -> Result<Schedule, HostError> {
    rewrite::inline_constants(&mut graph, host)?;
    rewrite::replace_functions(&mut graph, host)?;
    let mut unfused = survey(&graph, host)?;
    rewrite::borrow_sizes(&mut graph, &unfused);
    updates::place(&mut graph, &mut unfused);
    let mut steps = partition::partition(&graph, &unfused);
    let lone = partition::not_worth_fusing(&graph, &steps, &unfused);
    if !lone.is_empty() {
        unfused.extend(lone.into_iter().map(|call| (call, NO_GAIN.into())));
        steps = partition::partition(&graph, &unfused);
    }
    Ok(Schedule { graph, steps, unfused })
}

impl Schedule {
    /// The schedule in which PyTorch runs every call, for this reason.
    pub fn unfused(graph: Graph, reason: &str) -> Schedule {
        let calls = || graph.calls().map(|(id, _)| id);
        let (steps, unfused) =
            (calls().map(Step::Call).collect(), calls().map(|id| (id, reason.into())).collect());
        Schedule { graph, steps, unfused }
    }
}
