//! Which thread holds which element of a fold's array, and the levels that need no shared memory.

use qfuse_ir::fold::{Pass, results};

/// The places in an array that the threads of one fold hold. One past its end holds nothing.
#[derive(Clone)]
pub struct Holding {
    /// What the first thread has in each register.
    pub registers: Vec<i64>,
    /// What each bit of a thread's number adds to that. Threads that differ in a bit with 0 have copies.
    pub bits: Vec<i64>,
}

/// A result that every thread makes in the same way.
pub struct Made<'a> {
    pub pass: &'a Pass,
    pub from: Sources,
}

#[derive(PartialEq)]
pub enum Sources {
    /// These of the thread's own registers, in turn.
    Own(Vec<usize>),
    /// This register of two threads, whose numbers differ in this bit. The lower comes first.
    Pair { register: usize, bit: usize },
}

impl Holding {
    /// The array's elements dealt out to the first `1 << used` threads, and copied to the others.
    pub fn dealt(length: i64, used: usize, bits: usize) -> Holding {
        let bits = (0..bits).map(|bit| if bit < used { 1 << bit } else { 0 }).collect();
        Holding { registers: (0..length).step_by(1 << used).collect(), bits }
    }

    fn at(&self, thread: usize, register: usize) -> i64 {
        let set = self.bits.iter().enumerate().filter(|(bit, _)| thread >> bit & 1 == 1);
        self.registers[register] + set.map(|(_, step)| step).sum::<i64>()
    }

    /// How the threads make a level's results from registers and where those then are, if they can.
    /// A pair's threads differ in a bit that `is_in_warp`.
    pub fn level<'a>(
        &self,
        level: &'a [Pass],
        is_in_warp: impl Fn(usize) -> bool,
    ) -> Option<(Vec<Made<'a>>, Holding)> {
        let all =
            level.iter().flat_map(|pass| (0..pass.results()).map(move |result| (pass, result)));
        let takes = |(pass, result): (&'a Pass, i64)| {
            (pass, pass.turns().map(|turn| turn.place(&pass.shape, result)).collect())
        };
        let takes: Vec<(&Pass, Vec<i64>)> = all.map(takes).collect();
        let mut by_first = vec![None; takes.iter().map(|each| each.1[0] + 1).max()? as usize];
        takes
            .iter()
            .enumerate()
            .for_each(|(result, each)| by_first[each.1[0] as usize] = Some(result));
        let result_from = |place: i64| *by_first.get(place as usize)?;
        let places = |from: &Sources, thread: usize| match *from {
            Sources::Own(ref registers) => {
                registers.iter().map(|&register| self.at(thread, register)).collect()
            }
            Sources::Pair { register, bit } => {
                vec![self.at(thread & !(1 << bit), register), self.at(thread | 1 << bit, register)]
            }
        };
        let (mut made, mut next) =
            (Vec::new(), Holding { registers: Vec::new(), bits: Vec::new() });
        for (register, result) in
            self.registers.iter().enumerate().filter_map(|(n, &at)| Some((n, result_from(at)?)))
        {
            let (pass, wanted) = &takes[result];
            let own =
                wanted.iter().map(|place| self.registers.iter().position(|held| held == place));
            let mut pairs = (0..self.bits.len())
                .filter(|&bit| is_in_warp(bit))
                .map(|bit| Sources::Pair { register, bit });
            let from = own.collect::<Option<_>>().map(Sources::Own);
            made.push(Made {
                pass,
                from: from.or_else(|| pairs.find(|pair| places(pair, 0) == *wanted))?,
            });
            next.registers.push(result as i64);
        }
        for bit in 0..self.bits.len() {
            let result = result_from(places(&made.first()?.from, 1 << bit)[0]);
            next.bits
                .push(result.map_or(results(level), |result| result as i64 - next.registers[0]));
        }
        let mut is_made = vec![false; takes.len()];
        for (register, Made { pass, from }) in made.iter().enumerate() {
            for thread in 0..1 << self.bits.len() {
                let result = usize::try_from(next.at(thread, register)).ok()?;
                if let Some((own, wanted)) = takes.get(result) {
                    (std::ptr::eq(*own, *pass) && places(from, thread) == *wanted).then_some(())?;
                    is_made[result] = true;
                }
            }
        }
        (!is_made.contains(&false)).then_some((made, next))
    }
}
