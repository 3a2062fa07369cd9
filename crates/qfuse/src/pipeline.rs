//! The compiler's passes in order, from a tensor graph to code.

use qfuse_ir::Kind;
use qfuse_plan::{Limits, Plan, Switches, fuse};

use crate::log::{self, Stage};
use crate::{Architecture, Error, Graph, Target};

/// The generated code of a plan's kernels.
pub enum Code {
    Cpu(Vec<qfuse_cpu::Executable>),
    Cuda(Vec<qfuse_cuda::Source>, Architecture),
}

impl Code {
    pub fn listing(&self) -> String {
        match self {
            Code::Cpu(kernels) => kernels.iter().map(qfuse_cpu::Executable::listing).collect(),
            Code::Cuda(sources, _) => sources.iter().map(qfuse_cuda::Source::listing).collect(),
        }
    }
}

pub fn run(graph: &Graph, target: Target) -> Result<(Plan, Code), Error> {
    if graph.nodes().any(|(_, node)| matches!(node.kind, Kind::Carried(_))) {
        return Err(Error::Arguments(
            "a graph has no loops: the compiler makes them from repeated steps".into(),
        ));
    }
    let has_tensor_cores = matches!(target, Target::Cuda(it) if it >= Architecture::AMPERE);
    if !has_tensor_cores && graph.nodes().any(|(_, node)| matches!(node.kind, Kind::Product(_))) {
        return Err(Error::Function(format!("{target} has no tensor cores for a product")));
    }
    let switches =
        Switches::from_environment().map_err(|cause| Error::Arguments(cause.to_string()))?;
    log::show(Stage::Ir, || graph.to_string());
    // Constants and ranges are worked out with this thread's arithmetic.
    qfuse_cpu::keeping_subnormals(|| pipeline(graph, target, &target.limits(), switches))
}

fn pipeline(
    graph: &Graph,
    target: Target,
    limits: &Limits,
    switches: Switches,
) -> Result<(Plan, Code), Error> {
    // Fuse: the same for every target, within its limits. Each new value is simplified as it is built.
    let spelled = fuse::spell_overwrites(graph);
    let spelled = spelled.as_ref().unwrap_or(graph);
    let shortened = fuse::shorten_folds(spelled, limits);
    let plan = verified(
        graph,
        fuse::trace_outputs(shortened.as_ref().unwrap_or(spelled), limits, switches),
    );
    let plan = verified(graph, fuse::merge_kernels(plan, limits));
    let plan = verified(graph, fuse::split_reductions(plan, limits));
    let plan = verified(graph, fuse::order_writes(plan, limits));
    let plan = verified(graph, fuse::choose_directions(plan));
    debug_assert_eq!(plan.verify_order(), Ok(()), "{plan}");
    log::show(Stage::Plan, || plan.to_string());

    // Rewrite into the target's ops, schedule, and emit.
    let code = match target {
        // One call, since a kernel's fallback for extreme divisors takes those steps when first run.
        Target::Cpu(isa) => {
            let kernels = plan.kernels.iter().map(|kernel| qfuse_cpu::Executable::new(kernel, isa));
            Code::Cpu(kernels.collect::<Result<_, _>>().map_err(Error::target)?)
        }
        Target::Cuda(architecture) => {
            let prepared = verified(graph, qfuse_cuda::prepare(&plan, architecture));
            let sources = qfuse_cuda::emit(graph, &prepared, architecture);
            let narrower = match sources {
                Err(qfuse_cuda::Error::Product) if limits.fuses_products => {
                    Some(Limits { fuses_products: false, ..*limits })
                }
                Err(qfuse_cuda::Error::Cluster) if limits.spread_tile > 0 => {
                    Some(Limits { spread_tile: 0, ..*limits })
                }
                _ => None,
            };
            if let Some(limits) = narrower {
                return pipeline(graph, target, &limits, switches);
            }
            Code::Cuda(sources.map_err(Error::target)?, architecture)
        }
    };
    log::show(Stage::Code, || code.listing());
    Ok((plan, code))
}

/// With debug assertions, panics at the line of a pass whose result the verifier refuses.
#[track_caller]
fn verified(graph: &Graph, plan: Plan) -> Plan {
    if cfg!(debug_assertions)
        && let Err(fault) = plan.verify(graph)
    {
        panic!("this pass broke the plan: {fault}\n{plan}\nfor the graph\n{graph}");
    }
    plan
}
