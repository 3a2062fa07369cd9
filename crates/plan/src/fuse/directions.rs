//! Starts a second walk over a buffer at its far end, which is still in the cache.

use rustc_hash::FxHashMap;

use crate::{Buffer, Plan};

/// Turns a kernel around if the last one to read its largest load went forwards.
pub fn choose_directions(mut plan: Plan) -> Plan {
    let mut went_forwards: FxHashMap<Buffer, bool> = FxHashMap::default();
    for kernel in &mut plan.kernels {
        let largest =
            kernel.loads().max_by_key(|(_, access)| access.at.axes().volume(&kernel.extents));
        if let Some(buffer) = largest.map(|(_, access)| access.buffer) {
            kernel.backwards = went_forwards.get(&buffer) == Some(&true);
            went_forwards.insert(buffer, !kernel.backwards);
        }
    }
    plan
}
