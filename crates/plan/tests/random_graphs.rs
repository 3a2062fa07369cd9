//! On seeded random graphs, every pass gives a plan that verifies, and whose text parses back to it.

use proptest::prelude::*;
use proptest::sample::Index;
use proptest::test_runner::{Config, RngSeed};
use qfuse_ir::{DType, Graph, Invalid, Kind, Layout, NodeId, Op, Residence};
use qfuse_plan::{Limits, Plan, Switches, fuse};

/// Small enough that a small graph is cut, and reduced in pieces.
const LIMITS: Limits = Limits {
    tile: 64,
    spread_tile: 256,
    spread_run: 8,
    folded_bytes: 1024,
    line: 2,
    piece: 32,
    least_piece: 16,
    enough_pieces: 4,
    piece_line: 4,
    is_orderly: true,
    fuses_products: true,
};
const SIZES: [i64; 8] = [1, 2, 3, 4, 6, 16, 24, 100];

/// What a new node is, then what it reads and two choices that depend on its kind.
type Step = (u8, [Index; 3]);

fn input(graph: &mut Graph, dtype: DType, shape: &[i64]) -> Result<NodeId, Invalid> {
    graph.input(dtype, Layout::contiguous(shape), Residence::Device { align: dtype.size() })
}

/// Adds a node that reads `x`. The graph refuses some choices, such as the root of an integer.
fn grow(graph: &mut Graph, x: NodeId, (kind, [_, a, b]): Step) -> Result<NodeId, Invalid> {
    let (dtype, from) = (graph[x].dtype, graph[x].shape.clone());
    let (dim, mut shape) = (a.index(from.len()), from.clone());
    let alike = graph.nodes().filter(|(_, node)| node.dtype == dtype && node.shape == from);
    let other = *b.get(&alike.map(|(id, _)| id).collect::<Vec<_>>());
    let kind = match kind {
        0 => {
            let (op, arity) = *a.get(&Op::all().collect::<Vec<_>>());
            return graph.apply(op, &[x, other, x][..arity]);
        }
        1 => return graph.apply(Op::Cast(*a.get(&DType::all().collect::<Vec<_>>())), &[x]),
        2 => {
            let bits = a.index(usize::MAX) as u64 | u64::MAX << b.index(64);
            let constant = graph.add(Kind::Const(bits & dtype.mask()), dtype, from)?;
            return graph.apply(Op::Max, &[x, constant]);
        }
        3 | 4 => {
            shape[dim] = 1;
            shape[b.index(from.len())] = 1;
            let op = if dtype.is_float() { Op::Maximum } else { Op::Add };
            let reduced = graph.add(Kind::Reduce(op, x), dtype, shape)?;
            if kind == 3 {
                return Ok(reduced);
            }
            let wide = graph.add(Kind::Expand(reduced), dtype, from)?;
            return graph.apply(Op::Sub, &[x, wide]);
        }
        5 => {
            let mut order: Vec<usize> = (0..from.len()).collect();
            order.swap(dim, b.index(from.len()));
            shape = order.iter().map(|&dim| from[dim]).collect();
            Kind::Permute(x, order)
        }
        6 => {
            let (start, step) = (b.index(2) as i64, 1 + b.index(3) as i64);
            shape[dim] = (from[dim] - start + step - 1) / step;
            Kind::Slice { source: x, dim, start, step }
        }
        7 => {
            let inner = *b.get(&SIZES);
            shape = vec![graph[x].numel() / inner, inner];
            Kind::Reshape(x)
        }
        8 => {
            shape[dim] = *b.get(&SIZES);
            let part = if shape == from { other } else { input(graph, dtype, &shape)? };
            shape[dim] += from[dim];
            Kind::Concat(vec![x, part], dim)
        }
        9 => {
            shape[0] = *b.get(&SIZES);
            Kind::Take([x, input(graph, DType::I32, &shape)?])
        }
        10 => {
            let flat = graph.add(Kind::Iota, DType::I32, vec![graph[x].numel()])?;
            let counted = graph.add(Kind::Reshape(flat), DType::I32, shape)?;
            let counted = graph.apply(Op::Cast(dtype), &[counted])?;
            return graph.apply(Op::Add, &[x, counted]);
        }
        _ => {
            let holds = graph.apply(Op::Le, &[x, other])?;
            return graph.check(holds, "out of order").map(|()| x);
        }
    };
    graph.add(kind, dtype, shape)
}

fn random_graph(shape: &[i64], steps: Vec<Step>) -> Graph {
    let mut graph = Graph::default();
    let mut nodes = vec![input(&mut graph, DType::F32, shape).unwrap()];
    for step in steps {
        let x = *step.1[0].get(&nodes[nodes.len().saturating_sub(2)..]);
        nodes.extend(grow(&mut graph, x, step));
    }
    for &node in nodes.iter().rev().take(3) {
        graph.output(node, Layout::contiguous(&graph[node].shape)).unwrap();
    }
    graph
}

fn checked(graph: &Graph, plan: Plan) -> Plan {
    plan.verify(graph).unwrap_or_else(|fault| panic!("{fault} in\n{plan}for\n{graph}"));
    let parsed: Plan =
        plan.to_string().parse().unwrap_or_else(|error| panic!("{error} in\n{plan}"));
    let contents = |plan: &Plan| {
        let kernels = plan.kernels.iter().cloned().map(|k| {
            let values = k.values.into_iter().map(|v| (v.expr, v.dtype, v.axes, v.phase));
            (k.extents, k.pieces, k.backwards, values.collect::<Vec<_>>(), k.effects)
        });
        (plan.temps.clone(), kernels.collect::<Vec<_>>())
    };
    assert!(contents(&parsed) == contents(&plan), "this parses as another plan:\n{plan}");
    plan
}

fn seeded(cases: u32) -> Config {
    Config { cases, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}

/// A graph that a failure shows in its text form.
struct Shown(Graph);

impl std::fmt::Debug for Shown {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(f, "\n{}", self.0)
    }
}

fn graphs() -> impl Strategy<Value = Shown> {
    let shape = prop::collection::vec(prop::sample::select(&SIZES[..]), 1..4);
    let steps = prop::collection::vec((0..12u8, any::<[Index; 3]>()), 1..16);
    (shape, steps).prop_map(|(shape, steps)| Shown(random_graph(&shape, steps)))
}

#[test]
fn every_pass_gives_a_plan_that_verifies_and_parses_back() {
    let forms = ["tmp0", "backwards", "for each piece", "row ", "index ", "check ", "= 0x"];
    let unseen = std::cell::RefCell::new(forms.to_vec());
    proptest!(seeded(3000), |(Shown(graph) in graphs())| {
        let plan = checked(&graph, fuse::trace_outputs(&graph, &LIMITS, Switches::default()));
        let plan = checked(&graph, fuse::merge_kernels(plan, &LIMITS));
        let plan = checked(&graph, fuse::split_reductions(plan, &LIMITS));
        let text = checked(&graph, fuse::choose_directions(plan)).to_string();
        unseen.borrow_mut().retain(|form| !text.contains(form));
    });
    assert!(unseen.borrow().is_empty(), "no plan had {:?}", unseen.borrow());
}

/// Neither the parser nor the verifier may panic on a plan that is wrong.
#[test]
fn a_plan_with_a_word_changed_is_refused_or_parses_back() {
    let strangers = ["", "0", "-1", "a63", "v4294967295", "9223372036854775807", "\u{e9}", "\n"];
    proptest!(seeded(5000), |(Shown(graph) in graphs(), edit in any::<(Index, Index, bool)>())| {
        let (to, from, is_strange) = edit;
        let traced = fuse::trace_outputs(&graph, &LIMITS, Switches::default());
        let text = format!("\n{}", fuse::split_reductions(traced, &LIMITS));
        let alike = |a: &u8, b: &u8| a.is_ascii_alphanumeric() && b.is_ascii_alphanumeric();
        let mut words: Vec<&[u8]> = text.as_bytes().chunk_by(alike).collect();
        let word = if is_strange { from.get(&strangers).as_bytes() } else { *from.get(&words) };
        *to.get_mut(&mut words) = word;
        if let Ok(plan) = String::from_utf8_lossy(&words.concat()).parse::<Plan>()
            && plan.verify(&graph).is_ok()
        {
            checked(&graph, plan);
        }
    });
}
