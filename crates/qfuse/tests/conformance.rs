//! Every CPU target against the scalar meaning of the ops, with a guard page after every tensor.
//!
//! The reference applies each op as written, so this tests the exact rewrites too.

use libtest_mimic::{Arguments, Completion, Trial};
use memmap2::MmapMut;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use qfuse::{Graph, Isa, Target};
use qfuse_ir::{DType, Kind, Layout, NodeId, Op, Residence, scalar};

/// Bytes that end where a page begins that, on Unix, faults when touched.
struct Guarded(MmapMut, usize);

impl Guarded {
    const PAGE: usize = 1 << 16;

    fn new(dtype: DType, elements: &[u64]) -> Guarded {
        let bytes: Vec<u8> = elements
            .iter()
            .flat_map(|bits| bits.to_le_bytes().into_iter().take(dtype.size() as usize))
            .collect();
        let end = bytes.len().next_multiple_of(Self::PAGE);
        let mut guarded = Guarded(MmapMut::map_anon(end + Self::PAGE).unwrap(), bytes.len());
        #[cfg(unix)]
        {
            // SAFETY: the page belongs to the mapping, and `bytes` never hands it out.
            let status = unsafe {
                libc::mprotect(guarded.0.as_mut_ptr().add(end).cast(), Self::PAGE, libc::PROT_NONE)
            };
            assert_eq!(status, 0);
        }
        guarded.bytes().copy_from_slice(&bytes);
        guarded
    }

    fn bytes(&mut self) -> &mut [u8] {
        let end = self.0.len() - Self::PAGE;
        &mut self.0[end - self.1..end]
    }
}

const HARD: [f64; 20] = [
    0.0,
    -0.0,
    1.0,
    -1.0,
    0.5,
    -2.5,
    3.0,
    8.0,
    31.0,
    64.0,
    127.0,
    -128.0,
    255.0,
    448.0,
    -464.0,
    1e-42,
    3e38,
    f64::INFINITY,
    f64::NEG_INFINITY,
    f64::NAN,
];

/// A hard value or arbitrary bits, chosen by `seed`.
fn element(dtype: DType, seed: u64) -> u64 {
    let mixed = (seed + 1)
        .wrapping_mul(0x9e37_79b9_7f4a_7c15)
        .rotate_left(29)
        .wrapping_mul(0xbf58_476d_1ce4_e5b9);
    match dtype {
        DType::Bool => mixed >> 63,
        _ if mixed >> 62 == 0 => mixed >> 1 & dtype.mask(),
        _ => scalar::from_f64(dtype, HARD[(mixed >> 32) as usize % HARD.len()]),
    }
}

fn is_nan(dtype: DType, bits: u64) -> bool {
    scalar::to_f64(dtype, bits).is_nan()
}

/// An op's result, unless it is unspecified.
fn reference(op: Op, from: DType, args: &[Option<u64>]) -> Option<u64> {
    let mut bits = [0; 3];
    for (slot, arg) in bits.iter_mut().zip(args) {
        *slot = (*arg)?;
    }
    let specified = match op {
        Op::Cast(to) if from.is_float() && to.is_int() => {
            scalar::to_f64(from, bits[0]).abs() < to.int_range().1 as f64
        }
        Op::Bitcast(_) => !is_nan(from, bits[0]),
        _ => true,
    };
    specified.then(|| scalar::eval(op, from, bits))
}

/// Runs a graph of elementwise ops on vectors, and compares each output that is specified.
fn assert_conforms(graph: &Graph, length: usize, isa: Isa) {
    let mut values: Vec<Vec<Option<u64>>> = Vec::new();
    for (id, node) in graph.nodes() {
        let at = |n: usize| match &node.kind {
            Kind::Const(bits) => Some(*bits),
            Kind::Apply(op, operands) => reference(
                *op,
                graph[operands[0]].dtype,
                &operands.iter().map(|operand| values[operand.index()][n]).collect::<Vec<_>>(),
            ),
            _ => Some(element(node.dtype, (id.index() * length + n) as u64)),
        };
        values.push((0..length).map(at).collect());
    }
    let filled = |node: NodeId| {
        Guarded::new(
            graph[node].dtype,
            &values[node.index()].iter().flatten().copied().collect::<Vec<_>>(),
        )
    };
    let mut inputs: Vec<Guarded> = graph.inputs().iter().map(|input| filled(input.node)).collect();
    let mut outputs: Vec<Guarded> = graph
        .outputs()
        .iter()
        .map(|output| Guarded::new(graph[output.node].dtype, &vec![0x5a5a; length]))
        .collect();
    let inputs: Vec<&[u8]> = inputs.iter_mut().map(|input| &*input.bytes()).collect();
    let mut outputs: Vec<&mut [u8]> = outputs.iter_mut().map(Guarded::bytes).collect();
    qfuse::compile(graph, Target::Cpu(isa)).unwrap().run(&inputs, &mut outputs).unwrap();
    for (output, bytes) in graph.outputs().iter().zip(outputs) {
        let dtype = graph[output.node].dtype;
        for (n, bytes) in bytes.chunks(dtype.size() as usize).enumerate() {
            let actual = bytes.iter().rfold(0, |bits, &byte| bits << 8 | byte as u64);
            let expected = values[output.node.index()][n].unwrap_or(actual);
            let same = actual == expected || (is_nan(dtype, actual) && is_nan(dtype, expected));
            assert!(
                same,
                "{isa} gives {actual:#x} for {expected:#x} at {n} of %{} in\n{graph}",
                output.node.index()
            );
        }
    }
}

fn input(graph: &mut Graph, dtype: DType, length: usize) -> NodeId {
    graph
        .input(
            dtype,
            Layout::contiguous(&[length as i64]),
            Residence::Device { align: dtype.size() },
        )
        .unwrap()
}

/// Every op with a defined result, and its number of operands.
fn exact_ops() -> Vec<(Op, usize)> {
    let conversions = DType::all().flat_map(|to| [(Op::Cast(to), 1), (Op::Bitcast(to), 1)]);
    Op::all().filter(|entry| !matches!(entry.0, Op::Math(_))).chain(conversions).collect()
}

fn every_op_on_every_dtype(isa: Isa) {
    let mut tested = 0;
    for ((op, arity), dtype) in
        exact_ops().into_iter().flat_map(|op| DType::all().map(move |dtype| (op, dtype)))
    {
        for length in [1, 7, 32, 2053] {
            let mut graph = Graph::default();
            let dtype_of = |n| if op == Op::Select && n == 0 { DType::Bool } else { dtype };
            let operands: Vec<NodeId> =
                (0..arity).map(|n| input(&mut graph, dtype_of(n), length)).collect();
            let Ok(result) = graph.apply(op, &operands) else { break };
            graph.output(result, Layout::contiguous(&[length as i64])).unwrap();
            assert_conforms(&graph, length, isa);
            tested += 1;
        }
    }
    assert!(tested > 700, "only {tested} graphs were well typed");
}

/// A graph of one op for each choice, which takes the result of the op before it.
fn chain(first: usize, length: usize, choices: Vec<[u16; 4]>) -> Graph {
    let mut graph = Graph::default();
    let mut nodes = vec![input(&mut graph, DType::all().nth(first).unwrap(), length)];
    for [op, picks @ ..] in choices {
        let last = nodes[nodes.len() - 1];
        let dtype = graph[last].dtype;
        let takes = |&(op, arity): &(Op, usize)| {
            op.result(&vec![dtype; arity]).is_some()
                || (op == Op::Select && dtype == dtype.widened())
        };
        let ops: Vec<(Op, usize)> = exact_ops().into_iter().filter(takes).collect();
        let (op, arity) = ops[op as usize % ops.len()];
        let mut operands: Vec<NodeId> = (0..arity)
            .map(|n| {
                let (pick, dtype) = (
                    picks[n] as usize,
                    if op == Op::Select && n == 0 { DType::Bool } else { dtype },
                );
                let earlier: Vec<NodeId> =
                    nodes.iter().copied().filter(|&node| graph[node].dtype == dtype).collect();
                match pick % 8 {
                    0..4 if !earlier.is_empty() => earlier[pick / 8 % earlier.len()],
                    0..5 => input(&mut graph, dtype, length),
                    _ => graph
                        .constant(dtype, HARD[pick / 8 % HARD.len()], &[length as i64])
                        .unwrap(),
                }
            })
            .collect();
        operands[if op == Op::Select { 1 } else { picks[2] as usize / 256 % arity }] = last;
        nodes.push(graph.apply(op, &operands).unwrap());
    }
    for node in [nodes[nodes.len() / 2], nodes[nodes.len() - 1]] {
        graph.output(node, Layout::contiguous(&[length as i64])).unwrap();
    }
    graph
}

fn chains_of_ops(isa: Isa) {
    let config = ProptestConfig {
        cases: 1500,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    };
    let choices = prop::collection::vec(any::<[u16; 4]>(), 1..20);
    proptest!(config, |(first in 0..16usize, length in 200..240usize, choices in choices)| {
        assert_conforms(&chain(first, length, choices), length, isa);
    });
}

fn trial(name: &str, test: fn(Isa), isa: Isa) -> Trial {
    Trial::ignorable_test(format!("{name}::{isa}"), move || {
        if !isa.is_available() {
            return Ok(Completion::ignored_with(format!("this processor lacks {isa}")));
        }
        test(isa);
        Ok(Completion::Completed)
    })
}

fn main() {
    let trials = Isa::ALL.into_iter().flat_map(|isa| {
        [
            trial("every_op_on_every_dtype", every_op_on_every_dtype, isa),
            trial("chains_of_ops", chains_of_ops, isa),
        ]
    });
    libtest_mimic::run(&Arguments::from_args(), trials.collect()).exit();
}
