//! Spells each overwrite in other nodes: as a narrower write to an input, as a select in a
//! [column loop](super::columns), or as a concatenation.

use qfuse_ir::{DType, Graph, Kind, NodeId, Op};

use super::changes::narrowed;
use super::columns::Columns;
use super::rebuild::Rebuild;

/// The most parts that take turns in a concatenation.
const MOST_INTERLEAVED: i64 = 16;

/// The graph with no overwrite, and with its writes narrowed, if it needs any of that.
pub fn spell_overwrites(graph: &Graph) -> Option<Graph> {
    let kinds: Vec<Kind> = graph.nodes().map(|(id, _)| read_through(graph, id)).collect();
    let columns = Columns::find(graph, &kinds);
    let has_overwrites = kinds.iter().any(|kind| matches!(kind, Kind::Overwrite { .. }));
    (has_overwrites || !columns.is_empty() || !graph.writes().is_empty()).then(|| {
        let spelled = spelled(graph, &kinds, columns).and_then(|graph| without_unused(&graph));
        spelled.expect("an overwrite's parts are well typed")
    })
}

/// A node's kind. A slice passes by the overwrites that don't touch it, and is the part of one that
/// wrote just that. After a wider overwrite it stays, so that all of a loop's steps are alike.
fn read_through(graph: &Graph, id: NodeId) -> Kind {
    let Kind::Slice { mut source, dim, start, step: 1 } = graph[id].kind else {
        return graph[id].kind.clone();
    };
    let window = |id: NodeId| match graph[id].kind {
        Kind::Overwrite { operands, dim: own, start, step: 1 } if own == dim => {
            Some((operands, start..start + graph[operands[1]].shape[dim]))
        }
        _ => None,
    };
    let read = start..start + graph[id].shape[dim];
    while let Some(([whole, part], written)) = window(source) {
        if written == read
            && window(whole).is_none_or(|before| before.1.count() <= read.clone().count())
        {
            return Kind::Reshape(part);
        } else if written.start < read.end && read.start < written.end {
            break;
        }
        source = whole;
    }
    Kind::Slice { source, dim, start, step: 1 }
}

/// How often the roots and the nodes that they need read each node.
fn uses<'a>(graph: &Graph, roots: &[NodeId], kind: impl Fn(NodeId) -> &'a Kind) -> Vec<u32> {
    let mut uses = vec![0; graph.nodes().len()];
    roots.iter().for_each(|root| uses[root.index()] += 1);
    for (id, _) in graph.nodes().rev() {
        if uses[id.index()] > 0 {
            kind(id).operands().iter().for_each(|operand| uses[operand.index()] += 1);
        }
    }
    uses
}

fn without_unused(graph: &Graph) -> Option<Graph> {
    let mut graphs = Rebuild::new(graph)?;
    let uses = uses(graph, &graphs.roots(), |id| &graph[id].kind);
    for (id, node) in graph.nodes().filter(|(id, _)| uses[id.index()] > 0) {
        if graphs.images[id.index()].is_none() {
            graphs.images[id.index()] = graphs.copy(id, &graphs.images_of(&node.kind)?);
        }
    }
    graphs.finish()
}

fn spelled(graph: &Graph, kinds: &[Kind], mut columns: Columns) -> Option<Graph> {
    let mut graphs = Rebuild::new(graph)?;
    graphs.writes = narrowed(graph, &columns.masked);
    let uses = uses(graph, &graphs.roots(), |id| &kinds[id.index()]);
    // Overwrites that only the next one reads become one concatenation with it.
    let mut is_joined = vec![false; kinds.len()];
    for (id, _) in graph.nodes().filter(|(id, _)| uses[id.index()] > 0) {
        if let Kind::Overwrite { operands: [whole, _], dim, step: 1, .. } = kinds[id.index()]
            && let Kind::Overwrite { dim: own, step: 1, .. } = kinds[whole.index()]
        {
            let is_masked = [id, whole].iter().any(|id| columns.masked.contains(id));
            is_joined[whole.index()] = own == dim && uses[whole.index()] == 1 && !is_masked;
        }
    }
    for (id, node) in graph.nodes().filter(|(id, _)| uses[id.index()] > 0 && !is_joined[id.index()])
    {
        graphs.new.set_origin(node.origin);
        let image = match kinds[id.index()] {
            Kind::Input(_) => continue,
            _ if columns.has(id) => columns.spell(&mut graphs, id),
            Kind::Overwrite { dim, step: 1, .. } => concatenated(&mut graphs, id, dim, &is_joined),
            Kind::Overwrite { dim, start, step, .. } => {
                let operands = graphs.images_of(&node.kind)?;
                stepped(&mut graphs, [operands[0], operands[1]], dim, start, step)
            }
            ref kind => graphs.add(
                kind.with_operands(&graphs.images_of(kind)?),
                node.dtype,
                node.shape.clone(),
            ),
        };
        graphs.images[id.index()] = Some(image?);
    }
    graphs.finish()
}

/// The pieces that are left of each part, the last overwrite's first, and then those of the whole.
fn concatenated(
    graphs: &mut Rebuild,
    id: NodeId,
    dim: usize,
    is_joined: &[bool],
) -> Option<NodeId> {
    let (old, mut layers, mut next) = (graphs.old, Vec::new(), id);
    while let Kind::Overwrite { operands: [whole, part], start, .. } = old[next].kind
        && (next == id || is_joined[next.index()])
    {
        layers.push((part, start));
        next = whole;
    }
    let (mut open, mut pieces) = (vec![(0, old[id].shape[dim])], Vec::new());
    for (node, start) in layers.into_iter().chain([(next, 0)]) {
        let end = start + old[node].shape[dim];
        for (from, to) in std::mem::take(&mut open) {
            let (first, last) = (start.clamp(from, to), end.clamp(from, to));
            if first < last {
                let window = [first - start, last - first, 1];
                pieces.push((first, graphs.slice(graphs.images[node.index()]?, dim, window)?));
            }
            open.extend([(from, first), (last, to)].into_iter().filter(|gap| gap.0 < gap.1));
        }
    }
    pieces.sort_unstable();
    match pieces[..] {
        [] => graphs.images[next.index()],
        [(_, only)] => Some(only),
        _ => graphs.like(
            Kind::Concat(pieces.iter().map(|piece| piece.1).collect(), dim),
            old[id].shape.clone(),
        ),
    }
}

/// A part in every `step`th place is one of `step` that take turns, if it runs through the whole
/// dimension. Otherwise each place looks it up.
fn stepped(
    graphs: &mut Rebuild,
    [whole, part]: [NodeId; 2],
    dim: usize,
    start: i64,
    step: i64,
) -> Option<NodeId> {
    let (shape, count) = (graphs.new[whole].shape.clone(), graphs.new[part].shape[dim]);
    if graphs.new[part].numel() == 0 {
        return Some(whole);
    }
    let mut own = shape.clone();
    if step <= MOST_INTERLEAVED && count * step == shape[dim] && start < step {
        own.splice(dim..=dim, [count, 1]);
        let phase = |n| {
            let node =
                if n == start { part } else { graphs.slice(whole, dim, [n, count, step])? };
            graphs.like(Kind::Reshape(node), own.clone())
        };
        let phases = (0..step).map(phase).collect::<Option<_>>()?;
        own[dim + 1] = step;
        let stacked = graphs.like(Kind::Concat(phases, dim + 1), own)?;
        return graphs.like(Kind::Reshape(stacked), shape);
    }
    let number = |graphs: &mut Rebuild, n: i64| {
        graphs.add(Kind::Const(n as u64), DType::I32, vec![shape[dim]])
    };
    let step = step.min(shape[dim]);
    let (first, apart, most) =
        (number(graphs, start)?, number(graphs, step)?, number(graphs, count - 1)?);
    let place = graphs.add(Kind::Iota, DType::I32, vec![shape[dim]])?;
    let place = graphs.apply(Op::Sub, &[place, first])?;
    let index = graphs.apply(Op::Div, &[place, apart])?;
    let index = graphs.apply(Op::MinU, &[index, most])?;
    let again = graphs.apply(Op::Mul, &[index, apart])?;
    let is_here = graphs.apply(Op::Eq, &[again, place])?;
    own[..=dim].rotate_right(1);
    let operands = [graphs.move_dim(part, dim, 0)?, graphs.along(index, &own, 0)?];
    let taken = graphs.like(Kind::Take(operands), own)?;
    let (is_here, taken) = (graphs.along(is_here, &shape, dim)?, graphs.move_dim(taken, 0, dim)?);
    graphs.select(is_here, taken, whole)
}
