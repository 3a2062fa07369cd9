//! Register allocation for straight-line code. When registers run out, the value whose next use is
//! furthest away gives up its own. Constants stay in memory unless a register is left over for them.

use iced_x86::Code;
use rustc_hash::FxHashMap;

use super::inst::{Address, Arg, Class, Emitter, Form, Inst, Virtual};
use super::opcodes::{FMADD, FMSUB, FNMADD, LOAD, STORE};

pub type Real = usize;

pub struct Allocated {
    /// Loads the constants that have registers of their own.
    pub prologue: Vec<Inst<Real>>,
    pub bodies: Vec<Vec<Inst<Real>>>,
}

/// Allocates for each body. The first is the one that runs most.
pub fn allocate(emitter: &mut Emitter, bodies: Vec<Vec<Inst<Virtual>>>) -> Allocated {
    let bodies: Vec<_> = bodies.into_iter().map(|body| tidy(emitter, body)).collect();
    let count = if emitter.has_masks() { 32 } else { 16 };
    let mut uses: FxHashMap<Virtual, usize> = FxHashMap::default();
    for register in bodies[0]
        .iter()
        .flat_map(sources)
        .filter(|r| matches!(emitter.classes[r.0], Class::Constant(_)))
    {
        *uses.entry(register).or_default() += 1;
    }
    let mut constants: Vec<Virtual> = uses.keys().copied().collect();
    constants.sort_by_key(|constant| (std::cmp::Reverse(uses[constant]), constant.0));
    let calls = bodies[0].iter().any(|inst| matches!(inst, Inst::Call { .. }));
    // Four more than the live values leave room for an instruction's constants from memory.
    constants.truncate(if calls {
        0
    } else {
        usize::saturating_sub(count, pressure(emitter, &bodies[0]) + 4)
    });

    let pinned: FxHashMap<Virtual, Real> =
        constants.iter().enumerate().map(|(n, &constant)| (constant, count - 1 - n)).collect();
    let mut allocator = Allocator::new(emitter, &pinned, count - constants.len(), &[]);
    constants.iter().for_each(|&constant| allocator.reload(constant, pinned[&constant]));
    let prologue = allocator.out;
    let bodies = bodies
        .iter()
        .map(|body| Allocator::new(emitter, &pinned, count - pinned.len(), body).run(body))
        .collect();
    Allocated { prologue, bodies }
}

fn register_of(arg: &Arg<Virtual>) -> Option<Virtual> {
    match *arg {
        Arg::Vector(register, _) | Arg::Mask(register) => Some(register),
        _ => None,
    }
}

fn result(inst: &Inst<Virtual>) -> Option<Virtual> {
    match inst {
        Inst::Machine { form, args, .. } if *form != Form::Effect => register_of(&args[0]),
        _ => None,
    }
}

fn sources(inst: &Inst<Virtual>) -> impl Iterator<Item = Virtual> {
    let (args, mask) = match inst {
        Inst::Machine { form, args, mask, .. } => {
            (&args[usize::from(*form != Form::Effect)..], *mask)
        }
        _ => (&[][..], None),
    };
    args.iter().filter_map(register_of).chain(mask)
}

/// Drops dead code, and has each FMA overwrite a value that dies there, which saves a copy.
fn tidy(emitter: &Emitter, mut body: Vec<Inst<Virtual>>) -> Vec<Inst<Virtual>> {
    let mut live = vec![false; emitter.classes.len()];
    body.reverse();
    body.retain_mut(|inst| {
        if let Inst::Machine { code, form: Form::Tied, args, .. } = inst
            && let Some(form) =
                [FMADD, FMSUB, FNMADD].iter().flatten().find(|form| form.0.on(emitter.isa) == *code)
        {
            let dies = |r: Virtual| !live[r.0] && emitter.classes[r.0] == Class::Vector;
            match args[1..].iter().position(|arg| register_of(arg).is_some_and(dies)) {
                Some(1) => args.swap(1, 2),
                Some(2) => {
                    args[1..].rotate_right(1);
                    *code = form.1.on(emitter.isa);
                }
                _ => {}
            }
        }
        let needed = result(inst).is_none_or(|register| live[register.0]);
        sources(inst).filter(|_| needed).for_each(|register| live[register.0] = true);
        needed
    });
    body.reverse();
    body
}

/// The most vectors, other than constants, that are live at once.
fn pressure(emitter: &Emitter, body: &[Inst<Virtual>]) -> usize {
    let mut live = vec![false; emitter.classes.len()];
    let (mut now, mut most) = (0, 0);
    for inst in body.iter().rev() {
        now -= result(inst).map_or(0, |register| usize::from(live[register.0]));
        for register in
            sources(inst).filter(|register| emitter.classes[register.0] == Class::Vector)
        {
            now += usize::from(!std::mem::replace(&mut live[register.0], true));
        }
        most = most.max(now);
    }
    most
}

struct Allocator<'a> {
    emitter: &'a mut Emitter,
    pinned: &'a FxHashMap<Virtual, Real>,
    /// What each vector register holds, and then each mask register from `k1` on.
    held: [Vec<Option<Virtual>>; 2],
    /// For each virtual register, the positions that still read it, last first.
    uses: FxHashMap<Virtual, Vec<usize>>,
    spilled: FxHashMap<Virtual, Address>,
    out: Vec<Inst<Real>>,
}

impl<'a> Allocator<'a> {
    fn new(
        emitter: &'a mut Emitter,
        pinned: &'a FxHashMap<Virtual, Real>,
        vectors: usize,
        body: &[Inst<Virtual>],
    ) -> Self {
        let mut uses: FxHashMap<Virtual, Vec<usize>> = FxHashMap::default();
        for (position, inst) in body.iter().enumerate().rev() {
            sources(inst).for_each(|register| uses.entry(register).or_default().push(position));
        }
        Allocator {
            emitter,
            pinned,
            held: [vec![None; vectors], vec![None; 7]],
            uses,
            spilled: FxHashMap::default(),
            out: Vec::new(),
        }
    }

    fn bank(&self, register: Virtual) -> usize {
        usize::from(self.emitter.classes[register.0] == Class::Mask)
    }

    fn find(&self, register: Virtual) -> Option<Real> {
        self.pinned.get(&register).copied().or_else(|| {
            self.held[self.bank(register)].iter().position(|&held| held == Some(register))
        })
    }

    fn home(&self, register: Virtual) -> Option<Address> {
        match self.emitter.classes[register.0] {
            Class::Constant(offset) => Some(Address::Pool(offset)),
            _ => self.spilled.get(&register).copied(),
        }
    }

    fn transfer(&mut self, register: Virtual, real: Real, address: Address, loads: bool) {
        let (arg, load, store) = match self.bank(register) {
            0 => (
                Arg::Vector(real, self.emitter.width),
                LOAD.on(self.emitter.isa),
                STORE.on(self.emitter.isa),
            ),
            _ => (Arg::Mask(real), Code::VEX_Kmovq_kr_km64, Code::VEX_Kmovq_m64_kr),
        };
        let (code, args) = if loads {
            (load, vec![arg, Arg::Memory(address)])
        } else {
            (store, vec![Arg::Memory(address), arg])
        };
        self.out.push(Inst::Machine { code, form: Form::Plain, args, mask: None });
    }

    fn reload(&mut self, register: Virtual, real: Real) {
        let home = self.home(register).expect("a value that is in no register is in memory");
        self.transfer(register, real, home, true);
    }

    fn evict(&mut self, bank: usize, real: Real) {
        if let Some(register) =
            self.held[bank][real].take().filter(|&register| self.home(register).is_none())
        {
            let address = Address::Work(self.emitter.reserve(self.emitter.width));
            self.spilled.insert(register, address);
            self.transfer(register, real, address, false);
        }
    }

    /// Gives `register` a real one, taking it from none of `keep`.
    fn take(&mut self, register: Virtual, keep: &[Virtual]) -> Real {
        let bank = self.bank(register);
        let distance = |held: Option<Virtual>| match held {
            None => usize::MAX,
            Some(other) if keep.contains(&other) => 0,
            Some(other) => 1 + self.uses[&other].last().copied().unwrap_or(0),
        };
        let real = (0..self.held[bank].len())
            .rev()
            .max_by_key(|&real| distance(self.held[bank][real]))
            .unwrap_or(0);
        self.evict(bank, real);
        self.held[bank][real] = Some(register);
        real
    }

    fn fetch(&mut self, register: Virtual, keep: &[Virtual]) -> Real {
        self.find(register).unwrap_or_else(|| {
            let real = self.take(register, keep);
            self.reload(register, real);
            real
        })
    }

    /// Notes that `register` has been read, and frees its real one if that was the last time.
    fn retire(&mut self, register: Virtual) {
        let bank = self.bank(register);
        if self.uses.get_mut(&register).is_some_and(|uses| uses.pop().is_some() && uses.is_empty())
        {
            self.held[bank]
                .iter_mut()
                .filter(|held| **held == Some(register))
                .for_each(|held| *held = None);
        }
    }

    fn run(mut self, body: &[Inst<Virtual>]) -> Vec<Inst<Real>> {
        for inst in body {
            match *inst {
                Inst::Machine { code, form, ref args, mask } => {
                    self.machine(inst, code, form, args, mask)
                }
                Inst::CopyTail { to, from, size, count } => {
                    self.out.push(Inst::CopyTail { to, from, size, count })
                }
                Inst::Gather { table, size, work } => {
                    self.out.push(Inst::Gather { table, size, work })
                }
                Inst::Call { op, dtype, work } => {
                    (0..2).for_each(|bank| {
                        (0..self.held[bank].len()).for_each(|real| self.evict(bank, real))
                    });
                    self.out.push(Inst::Call { op, dtype, work });
                }
            }
        }
        self.out
    }

    fn machine(
        &mut self,
        inst: &Inst<Virtual>,
        code: Code,
        form: Form,
        args: &[Arg<Virtual>],
        mask: Option<Virtual>,
    ) {
        let read: Vec<Virtual> = sources(inst).collect();
        let first = usize::from(form != Form::Effect);
        let foldable = args
            .iter()
            .rposition(|arg| !matches!(arg, Arg::Immediate(_)))
            .filter(|_| matches!(form, Form::Folding | Form::Tied));
        let mut placed: Vec<Arg<Real>> = Vec::with_capacity(args.len());
        for (position, &arg) in args.iter().enumerate().skip(first) {
            placed.push(match arg {
                Arg::Vector(register, bytes) => match self.home(register) {
                    Some(home) if foldable == Some(position) && self.find(register).is_none() => {
                        Arg::Memory(home)
                    }
                    _ => Arg::Vector(self.fetch(register, &read), bytes),
                },
                Arg::Mask(register) => Arg::Mask(self.fetch(register, &read)),
                Arg::Memory(address) => Arg::Memory(address),
                Arg::Immediate(value) => Arg::Immediate(value),
            });
        }
        let mask = mask.map(|register| self.fetch(register, &read));
        match (result(inst), form) {
            (Some(register), Form::Tied) => {
                placed[0] = Arg::Vector(self.overwrite(register, &read), self.emitter.width)
            }
            (Some(register), _) => {
                read.iter().for_each(|&source| self.retire(source));
                let real = self.take(register, &[]);
                placed.insert(
                    0,
                    if let Arg::Vector(_, bytes) = args[0] {
                        Arg::Vector(real, bytes)
                    } else {
                        Arg::Mask(real)
                    },
                );
            }
            (None, _) => read.iter().for_each(|&source| self.retire(source)),
        }
        self.out.push(Inst::Machine { code, form, args: placed, mask });
    }

    /// A register for `result` that holds the first source: its own if this is its last use.
    fn overwrite(&mut self, result: Virtual, read: &[Virtual]) -> Real {
        let source = self.fetch(read[0], read);
        let last =
            self.uses[&read[0]].len() == read.iter().filter(|&&other| other == read[0]).count();
        let real = if last && !self.pinned.contains_key(&read[0]) {
            source
        } else {
            self.take(result, read)
        };
        if real != source {
            let args = [real, source].map(|real| Arg::Vector(real, self.emitter.width)).to_vec();
            self.out.push(Inst::Machine {
                code: LOAD.on(self.emitter.isa),
                form: Form::Plain,
                args,
                mask: None,
            });
        }
        read.iter().for_each(|&source| self.retire(source));
        self.held[0][real] = Some(result);
        real
    }
}
