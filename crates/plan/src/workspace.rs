//! Which kernels may run side by side, and where temporaries lie. One takes the place of another
//! that is done with, so a long plan needs only what it uses at once.

use std::collections::BTreeSet;

use crate::{Buffer, Kernel, Plan};

/// The most kernels in a batch, which keeps planning time linear.
const LONGEST_BATCH: usize = 8;

/// The places of a plan's temporaries in one piece of memory.
#[derive(Debug, PartialEq)]
pub struct Workspace {
    /// Where each starts.
    pub offsets: Vec<usize>,
    /// The size of the whole.
    pub bytes: usize,
}

impl Plan {
    /// Cuts the kernels into runs, within which none must follow another.
    pub fn batches(&self) -> Vec<&[Kernel]> {
        let (mut batches, mut rest) = (Vec::new(), &self.kernels[..]);
        while !rest.is_empty() {
            let joins = |&n: &usize| rest[..n].iter().all(|other| !rest[n].must_follow(other));
            let length = (0..rest.len().min(LONGEST_BATCH)).take_while(joins).count();
            batches.extend(rest.split_off(..length));
        }
        batches
    }

    /// Temporaries share a place only if no batch lies within the lives of both.
    pub fn workspace(&self, align: usize) -> Workspace {
        let batches = if self.temps.is_empty() { Vec::new() } else { self.batches() };
        let used = |batch: &[Kernel]| -> BTreeSet<usize> {
            let buffers = batch.iter().flat_map(|kernel| {
                kernel.sources().chain(kernel.stores().map(|store| store.1.buffer))
            });
            buffers
                .filter_map(|buffer| if let Buffer::Temp(n) = buffer { Some(n) } else { None })
                .collect()
        };
        let used: Vec<BTreeSet<usize>> = batches.into_iter().map(used).collect();
        let mut last = vec![0; self.temps.len()];
        for (turn, temps) in used.iter().enumerate() {
            temps.iter().for_each(|&n| last[n] = turn);
        }
        // A place is its size and its offset.
        let (mut places, mut free, mut bytes) = (vec![None; self.temps.len()], BTreeSet::new(), 0);
        for (turn, temps) in used.iter().enumerate() {
            for &n in temps {
                places[n].get_or_insert_with(|| {
                    let size = (self.temps[n] as usize).next_multiple_of(align);
                    let smallest = free.range((size, 0)..=(2 * size, usize::MAX)).next().copied();
                    smallest.and_then(|place| free.take(&place)).unwrap_or_else(|| {
                        bytes += size;
                        (size, bytes - size)
                    })
                });
            }
            free.extend(temps.iter().filter(|&&n| last[n] == turn).filter_map(|&n| places[n]));
        }
        Workspace {
            offsets: places.iter().map(|place| place.map_or(0, |place| place.1)).collect(),
            bytes,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn copies(temps: usize, pairs: &[(&str, &str)]) -> Workspace {
        let sizes = (0..temps).map(|n| format!("tmp{n}: 32 bytes\n"));
        let kernels = pairs.iter().map(|(from, to)| {
            format!("kernel extents=[8] tile=[]\n  v0: f32[a0] = {from}[4*a0]\n  {to}[4*a0] = v0\n")
        });
        sizes.chain(kernels).collect::<String>().parse::<Plan>().unwrap().workspace(64)
    }

    #[test]
    fn a_chain_takes_two_places_in_turn() {
        let chain = [("in0", "tmp0"), ("tmp0", "tmp1"), ("tmp1", "tmp2"), ("tmp2", "out0")];
        assert_eq!(copies(3, &chain), Workspace { offsets: vec![0, 64, 0], bytes: 128 });
    }

    #[test]
    fn kernels_that_run_side_by_side_share_no_place() {
        let two = [("in0", "tmp0"), ("tmp0", "out0"), ("in1", "tmp1"), ("tmp1", "out1")];
        assert_eq!(copies(2, &two), Workspace { offsets: vec![0, 64], bytes: 128 });
    }
}
