//! Folds. A level is made in registers or by shuffles where [`Holding`] finds that it can be, and
//! otherwise from a copy of its array in shared memory.

use qfuse_ir::fold::{Pass, Run, Turn, results};
use qfuse_ir::{DType, Op, Rule, Term, scalar};
use qfuse_plan::{Axis, Expr, Fold, ValueId};

use super::ops::{c_type, literal};
use super::text::{guard, sum, times};
use super::{Emitter, When};
use crate::holding::{Holding, Made, Sources};

/// Each warp works through an array this short by itself, which spares the barriers after it.
const FOR_ONE_WARP: i64 = 256;
const UNROLLED_TURNS: i64 = 64;

/// A fold that is being written. Its array is `level{number}[register][part]`.
struct Folding<'a> {
    dtype: DType,
    parts: usize,
    rules: Vec<&'a Rule>,
    /// For each bit of a thread's number in the fold, its place in `threadIdx.x`.
    bits: Vec<u32>,
    holding: Holding,
    number: usize,
    length: i64,
    /// The parts that the array has, of which the rest are 0.
    filled: usize,
    /// For each register, the tests that it holds an element, where its place doesn't tell.
    inside: Vec<Vec<String>>,
}

fn formula(term: &Term) -> String {
    match term {
        Term::Total(part) => format!("a[{part}]"),
        Term::Next(part) => format!("b[{part}]"),
        Term::Had => "had".into(),
        Term::Adds => "adds".into(),
        Term::One => "one".into(),
        Term::Apply(op, operands) => {
            let operands: Vec<String> = operands.iter().map(formula).collect();
            match op {
                Op::Add => format!("({})", operands.join(" + ")),
                Op::Sub => format!("({})", operands.join(" - ")),
                Op::Mul => format!("({})", operands.join(" * ")),
                Op::Div => format!("({})", operands.join(" / ")),
                _ => format!("fma({})", operands.join(", ")),
            }
        }
    }
}

/// The number that some bits of `threadIdx.x` spell, each with its weight.
fn from_bits(bits: impl Iterator<Item = (u32, i64)>) -> String {
    let mut runs: Vec<(u32, u32, i64)> = Vec::new();
    for (bit, weight) in bits.filter(|entry| entry.1 != 0) {
        match runs.last_mut() {
            Some((first, count, low)) if (*first + *count, *low << *count) == (bit, weight) => {
                *count += 1
            }
            _ => runs.push((bit, 1, weight)),
        }
    }
    sum(runs.into_iter().map(|(first, count, weight)| {
        times(&format!("(int)(threadIdx.x >> {first} & {})", (1 << count) - 1), weight)
    }))
}

impl Folding<'_> {
    /// The statement that takes `element` into `total`.
    fn take(&self, run: &Run, is_copy: bool, had: &str, total: &str, element: &str) -> String {
        if is_copy {
            return format!("FOR(part, {}) {total}[part] = {element}[part];", self.parts);
        }
        let rule = self.rules.iter().position(|&rule| *rule == *run.rule).unwrap_or(0);
        format!("rule{rule}({total}, {element}, {had}, {});", run.weight)
    }

    fn turn(&self, turn: &Turn, total: &str, element: &str) -> String {
        self.take(turn.run, turn.is_copy(), &turn.had.to_string(), total, element)
    }
}

/// A register's place for the first thread, its number along each axis, and its tests.
type Register = (i64, Vec<(Axis, i64)>, Vec<String>);

impl<'a> Emitter<'a> {
    /// Computes the folds that are ready at some time, each once for all its parts.
    pub(super) fn folds(&mut self, when: When) {
        let kernel = self.kernel;
        let fold_of = |id: ValueId| match &kernel[id].expr {
            Expr::Fold(fold, operands, _) => Some((fold, operands)),
            _ => None,
        };
        let mut waiting: Vec<ValueId> =
            kernel.reductions().map(|(id, _)| id).filter(|&id| self.is_due(id, when)).collect();
        waiting.retain(|&id| fold_of(id).is_some());
        while let Some(first) = waiting.first().and_then(|&id| fold_of(id)) {
            let parts: Vec<ValueId> =
                waiting.extract_if(.., |id| fold_of(*id) == Some(first)).collect();
            self.fold(first.0, &parts);
        }
    }

    /// Computes a fold for the values that are its parts, and leaves them in each of its threads.
    fn fold(&mut self, fold: &'a Fold, wanted: &[ValueId]) {
        let value = &self.kernel[wanted[0]];
        wanted.iter().for_each(|&id| self.declare(id));
        self.out.open(self.each(value.axes));
        let mut f = self.start_fold(fold, value.expr.operands(), value.dtype);
        for level in &fold.order.levels {
            let is_regular = f.inside.iter().all(Vec::is_empty);
            let in_registers = f.holding.level(level, |bit| f.bits[bit] < 5).filter(|_| is_regular);
            f.holding = match in_registers {
                Some((made, holding)) => {
                    self.level_in_registers(&f, &made);
                    holding
                }
                None => self.level_through_memory(&f, level),
            };
            (f.number, f.length, f.filled) = (f.number + 1, results(level), f.parts);
            f.inside.clear();
        }
        let is_everywhere = f.holding.bits.iter().all(|&step| step == 0);
        if !is_everywhere {
            self.share(&f);
        }
        for &id in wanted {
            let Expr::Fold(.., part) = self.kernel[id].expr else { continue };
            let result = if is_everywhere {
                format!("level{}[0][{part}]", f.number)
            } else {
                format!("array{}[{part}]", f.number)
            };
            self.out.line(format!("{} = {result};", self.value(id)));
        }
        self.out.close();
    }

    fn start_fold(&mut self, fold: &'a Fold, operands: &[ValueId], dtype: DType) -> Folding<'a> {
        let (t, parts, mut rules) = (c_type(dtype), fold.order.parts(), Vec::<&Rule>::new());
        for run in fold.order.levels.iter().flatten().flat_map(|pass| &pass.runs) {
            if !rules.contains(&&*run.rule) {
                self.out.open(format!(
                    "const auto rule{} = []({t}* a, const {t}* b, {t} had, {t} adds) ",
                    rules.len()
                ));
                let each: Vec<String> = run.rule.parts.iter().map(formula).collect();
                let one = literal(dtype, scalar::from_f64(dtype, 1.0));
                self.out.line(format!(
                    "const {t} one = {one}, total[{parts}] = {{{}}};",
                    each.join(", ")
                ));
                self.out.line(format!("FOR(part, {parts}) a[part] = total[part];"));
                self.out.close_with("};");
                rules.push(&run.rule);
            }
        }
        let mut bits: Vec<(u32, i64)> = Vec::new();
        let mut registers: Vec<Register> = vec![Default::default()];
        for &(axis, step) in fold.at.terms() {
            let (split, extent) = (self.splits[axis], self.kernel.extents[axis]);
            bits.extend(
                (0..split.threads.ilog2())
                    .map(|bit| (split.shift + bit, (step * split.vector) << bit)),
            );
            let overlaps = extent < split.span() && step * extent < fold.order.length;
            let mut more = Vec::new();
            for (place, numbers, tests) in &registers {
                for n in 0..split.registers() {
                    let (unrolled, lane) = (n / split.vector, n % split.vector);
                    let test = overlaps.then(|| self.inside(axis, &unrolled.to_string())).flatten();
                    let place = place + step * (unrolled * split.threads * split.vector + lane);
                    more.push((
                        place,
                        [&numbers[..], &[(axis, n)]].concat(),
                        tests.iter().cloned().chain(test).collect(),
                    ));
                }
            }
            registers = more;
        }
        bits.sort_unstable();
        self.out.open(format!("const {t} level0[][{parts}] = "));
        for (_, numbers, _) in &registers {
            let number = |axis| {
                numbers
                    .iter()
                    .find(|entry| entry.0 == axis)
                    .map_or(format!("i{axis}"), |entry| entry.1.to_string())
            };
            let each: Vec<String> = operands.iter().map(|&id| self.element(id, number)).collect();
            self.out.line(format!("{{{}}},", each.join(", ")));
        }
        self.out.close_with("};");
        let (bits, steps) = bits.into_iter().unzip();
        let (registers, inside) =
            registers.into_iter().map(|(place, _, tests)| (place, tests)).unzip();
        let (holding, length, filled) =
            (Holding { registers, bits: steps }, fold.order.length, operands.len());
        Folding { dtype, parts, rules, bits, holding, number: 0, length, filled, inside }
    }

    fn level_in_registers(&mut self, f: &Folding, made: &[Made]) {
        let (t, parts, number) = (c_type(f.dtype), f.parts, f.number);
        self.out.line(format!("{t} level{}[{}][{parts}] = {{}};", number + 1, made.len()));
        for (result, Made { pass, from }) in made.iter().enumerate() {
            let total = format!("level{}[{result}]", number + 1);
            match *from {
                Sources::Own(ref registers) => {
                    for (turn, register) in pass.turns().zip(registers) {
                        self.out.line(f.turn(&turn, &total, &format!("level{number}[{register}]")));
                    }
                }
                Sources::Pair { register, bit } => {
                    let commutes = pass.runs.iter().all(|run| *run.rule == Rule::sum());
                    let (threads, mask) = (self.threads(), 1 << f.bits[bit]);
                    self.out.open("");
                    self.out.line(format!("{t} pair[2][{parts}];"));
                    self.out.line(format!(
                        "pair_up<{threads}, {mask}, {}>(pair, level{number}[{register}]);",
                        !commutes
                    ));
                    for (n, turn) in pass.turns().enumerate() {
                        self.out.line(f.turn(&turn, &total, &format!("pair[{n}]")));
                    }
                    self.out.close();
                }
            }
        }
    }

    /// Copies the array to `array{number}` in shared memory, one part after another.
    fn share(&mut self, f: &Folding) {
        let (t, number, length) = (c_type(f.dtype), f.number, f.length);
        let others: Vec<u32> =
            (0..self.threads().ilog2()).filter(|bit| !f.bits.contains(bit)).collect();
        // The padding keeps neighbouring folds' arrays out of each other's banks.
        let pitch = (length * f.filled as i64 + 3) / 4 * 4 + if others.is_empty() { 0 } else { 4 };
        self.folding_bytes = self.folding_bytes.max((pitch << others.len()) * f.dtype.size());
        let start = from_bits(others.iter().zip(0..).map(|(&bit, n)| (bit, pitch << n)));
        self.out.line(format!("{t}* const array{number} = ({t}*)folding + ({start});"));
        self.out.line("__syncthreads();");
        let steps = || f.bits.iter().copied().zip(f.holding.bits.iter().copied());
        let copies: i64 = steps().filter(|entry| entry.1 == 0).map(|entry| 1 << entry.0).sum();
        self.out.open(guard(
            Vec::from_iter((copies != 0).then(|| format!("(threadIdx.x & {copies:#x}) == 0")))
                .as_slice(),
        ));
        self.out.line(format!("const int first = {};", from_bits(steps())));
        let furthest: i64 = f.holding.bits.iter().map(|&step| step.max(0)).sum();
        for (register, &place) in f.holding.registers.iter().enumerate() {
            let mut tests = f.inside.get(register).cloned().unwrap_or_default();
            tests.extend(
                (place + furthest >= length).then(|| format!("first < {}", length - place)),
            );
            let store = format!(
                "array{number}[part * {length} + first + {place}] = level{number}[{register}][part];"
            );
            self.out.line(format!("{}FOR(part, {}) {store}", guard(&tests), f.filled));
        }
        self.out.close();
        self.out.line("__syncthreads();");
    }

    fn level_through_memory(&mut self, f: &Folding, level: &[Pass]) -> Holding {
        self.share(f);
        let (t, count, next) = (c_type(f.dtype), results(level), f.number + 1);
        let most = if f.length <= FOR_ONE_WARP { f.bits.len().min(5) } else { f.bits.len() };
        let used = most.min((count as u64).next_power_of_two().ilog2() as usize);
        let holding = Holding::dealt(count, used, f.bits.len());
        self.out.line(format!("{t} level{next}[{}][{}] = {{}};", holding.registers.len(), f.parts));
        self.out.open(format!("FOR(n, {}) ", holding.registers.len()));
        let thread = from_bits(f.bits.iter().copied().zip(holding.bits.iter().copied()));
        self.out.line(format!("const unsigned result = n * {} + {thread};", 1 << used));
        let mut done = 0;
        for pass in level {
            self.out.open(format!("if (result - {done} < {}) ", pass.results()));
            self.pass_from_memory(f, pass, &format!("(result - {done})"));
            self.out.close();
            done += pass.results();
        }
        self.out.close();
        holding
    }

    fn pass_from_memory(&mut self, f: &Folding, pass: &Pass, result: &str) {
        let (t, total, mut had) = (c_type(f.dtype), format!("level{}[n]", f.number + 1), 0);
        for run in &pass.runs {
            let along = |dim: usize| {
                let inner: i64 = pass.shape[dim + 1..].iter().product();
                times(&format!("({result} / {inner} % {})", pass.shape[dim]), run.strides[dim])
            };
            let place = sum((0..pass.shape.len())
                .map(along)
                .chain([run.start.to_string(), times("turn", run.step)]));
            let parts: Vec<String> = (0..f.filled as i64)
                .map(|part| format!("array{}[{} + {place}]", f.number, part * f.length))
                .collect();
            self.out.open(match run.turns {
                turns @ ..=UNROLLED_TURNS => format!("FOR(turn, {turns}) "),
                // Left to itself, NVRTC unrolls thousands of turns, which takes it many seconds.
                turns => {
                    format!("_Pragma(\"unroll 16\") for (int turn = 0; turn < {turns}; ++turn) ")
                }
            });
            self.out.line(format!("const {t} element[{}] = {{{}}};", f.parts, parts.join(", ")));
            let take = |is_copy| {
                f.take(run, is_copy, &format!("{had} + turn * {}", run.weight), &total, "element")
            };
            self.out.line(match had == 0 && !run.rule.starts_from_zero {
                true => format!("if (turn == 0) {{ {} }} else {}", take(true), take(false)),
                false => take(false),
            });
            self.out.close();
            had += run.turns * run.weight;
        }
    }
}
