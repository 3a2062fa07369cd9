//! Finds the calls that must run in PyTorch, going by what was traced.

use std::collections::BTreeMap;

use qfuse_aten::{self as aten, Described, Number};
use rustc_hash::FxHashSet;

use crate::hazards::aliases;
use crate::{Arg, Call, Device, Graph, Host, HostError, Id, Node, Region, Stop, offsets};

/// These give an element the same bits in whichever of eager's loops it falls.
const BLIND_TO_GAPS: &str = "add sub mul div neg abs sign round floor ceil trunc clamp clamp_min clamp_max where eq ne lt le gt ge _to_copy clone";
const ALLOCATIONS: [&str; 3] = ["aten.empty", "aten.empty_like", "aten.new_empty"];

/// Calls, each with the reason why it isn't fused.
pub type Reasons = BTreeMap<Id, String>;

/// The calls that can't be fused.
pub fn survey(graph: &Graph, host: &dyn Host) -> Result<Reasons, HostError> {
    let mut reasons = Reasons::new();
    for (id, call) in graph.calls() {
        let reason = match graph[id].sources.first() {
            Some(&many) if graph[id].is_item() => match graph[many].call() {
                Some(_) => reasons.get(&many).cloned(),
                None => Some("it reads an input".into()),
            },
            _ if call.must_run => Some("nothing reads its result, but it may raise".into()),
            _ => why_unfused(graph, id, host)?,
        };
        reasons.extend(reason.map(|reason| (id, reason)));
    }
    offsets::add_reasons(graph, &mut reasons);
    // A kernel takes new memory for zeros, which would be a wasted pass if PyTorch is to fill it.
    for (id, _) in graph.calls().filter(|(_, call)| ALLOCATIONS.contains(&call.op.name.as_str())) {
        let mut users = aliases(graph, id).into_iter().flat_map(|id| &graph[id].users);
        if users.any(|user| graph[*user].call().is_none() || reasons.contains_key(user)) {
            reasons.entry(id).or_insert("it only allocates".into());
        }
    }
    Ok(reasons)
}

pub fn why_unfused(graph: &Graph, id: Id, host: &dyn Host) -> Result<Option<String>, HostError> {
    match result_of(graph, id, graph.device(id).unwrap_or(Device::Cpu), host) {
        Ok(_) => Ok(None),
        Err(Stop::Declined(reason)) => Ok(Some(reason)),
        Err(Stop::Host(error)) => Err(error),
    }
}

/// What a call gives when it is lowered by itself for a device.
pub fn result_of(
    graph: &Graph,
    id: Id,
    device: Device,
    host: &dyn Host,
) -> Result<Described, Stop> {
    let (node, decline) = (&graph[id], |reason: &str| Err(Stop::Declined(reason.into())));
    let Some(call) = node.call() else { return decline("it isn't a call") };
    if let Some(reason) = why_unsupported(call) {
        return decline(reason);
    }
    let has_gaps = || node.tensors().iter().any(|tensor| tensor.has_gaps());
    if node.is_write() && !node.is_update() && has_gaps() && strides_are_seen(graph, id) {
        return decline("it writes to a tensor with gaps, whose strides a later op sees");
    }
    if let Device::Other(kind) = device {
        return decline(&format!("qfuse has no target for {kind} devices"));
    }
    if let Some(Arg::Number(Number::Bool(true))) = call.keyword("pin_memory") {
        return decline("the result is in pinned memory");
    }
    for tensor in graph.tensors_at(id).filter(|_| graph.device(id).is_some()) {
        if tensor.strides.is_none() {
            return decline("a tensor isn't strided");
        }
        if tensor.device != device && (tensor.device != Device::Cpu || !tensor.shape.is_empty()) {
            return decline("it moves data between devices");
        }
    }
    let takes_keys = node.name().starts_with("aten._philox_")
        || (graph.viewed(id).is_some() && !node.is("aten.view", "dtype"));
    let operands = node.sources.iter().map(|&source| graph[source].ty.operand(device, takes_keys));
    let operands = operands.collect::<Result<Vec<_>, _>>()?;
    let alone = Region { device, nodes: vec![id], operands: node.sources.clone(), results: vec![] };
    let dialect = host.dialect(device)?;
    Ok(alone.write(graph, &operands, &dialect, host)?.last)
}

fn why_unsupported(call: &Call) -> Option<&'static str> {
    let name = call.op.name.as_str();
    let is_lowered = call.stand_in.is_some() || aten::supported_ops().any(|op| op == name);
    Some(match name {
        _ if is_lowered || call.op.traits.is_defined => return None,
        _ if call.op.traits.is_higher_order => "it runs in PyTorch with all the ops inside it",
        "aten._local_scalar_dense" | "aten.equal" | "tolist" => "Python reads this value",
        _ => "qfuse has no lowering for this op",
    })
}

/// Whether a value's gaps could make a difference to what comes of it.
fn strides_are_seen(graph: &Graph, root: Id) -> bool {
    let (mut waiting, mut found) = (vec![root], FxHashSet::from_iter([root]));
    while let Some(id) = waiting.pop() {
        for &user in &graph[id].users {
            let (node, is_write) = (&graph[user], graph[user].is_write());
            let is_blind = node
                .name()
                .strip_prefix("aten.")
                .is_some_and(|op| BLIND_TO_GAPS.split(' ').any(|blind| blind == op));
            // Gaps may still decide the stride of a dimension of size 1, or those of an empty result.
            let is_loose = || node.tensors().iter().flat_map(|x| &x.shape).any(|&size| size <= 1);
            if graph.viewed(user) == Some(id)
                || (is_write && node.sources[0] == id)
                || (is_blind && is_loose())
            {
                waiting.extend(found.insert(user).then_some(user));
            } else if !is_write
                && !is_blind
                && !node.call().is_some_and(packs)
                && !reduces_exactly(node)
            {
                return true;
            }
        }
    }
    false
}

/// Its result is row-major, and has the same bits in any order.
fn reduces_exactly(node: &Node) -> bool {
    matches!(node.name(), "aten.amax" | "aten.amin")
}

fn packs(call: &Call) -> bool {
    let format = call.keyword("memory_format");
    matches!(format, Some(Arg::Object(_, Ok(aten::Arg::Text(name)))) if name == "contiguous_format")
}
