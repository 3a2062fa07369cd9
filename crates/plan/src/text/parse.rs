//! Parses plans and kernels as they are written, with no rewrites, and verifies each kernel.

use std::str::FromStr;

use qfuse_ir::fold::Order;
use qfuse_ir::{DType, Op, ParseError, scalar};

use crate::{
    Access, Affine, Axis, AxisSet, Buffer, Carry, Effect, Expr, Factor, Fold, Kernel, Plan,
    Product, Sink, Table, Value, ValueId,
};

type Parsed<T> = Result<T, String>;
/// A statement, after its line's number.
type Line<'a> = (usize, &'a str);

/// What is left of a statement. Spaces between its parts don't count.
struct Cursor<'a>(&'a str);

impl<'a> Cursor<'a> {
    /// Passes `text` if it comes next.
    fn eat(&mut self, text: &str) -> bool {
        self.0.trim_start().strip_prefix(text).map(|rest| self.0 = rest).is_some()
    }

    fn expected<T>(&self, what: &str) -> Parsed<T> {
        Err(format!("expected {what} at `{}`", self.0.trim_start()))
    }

    fn expect(&mut self, text: &str) -> Parsed<()> {
        if self.eat(text) { Ok(()) } else { self.expected(&format!("`{text}`")) }
    }

    fn is_done(&self) -> bool {
        self.0.trim_start().is_empty()
    }

    fn finish(&self) -> Parsed<()> {
        if self.is_done() { Ok(()) } else { self.expected("the end of the line") }
    }

    /// A name or a number.
    fn word(&mut self) -> &'a str {
        let text = self.0.trim_start();
        let end = text.find(|c: char| !c.is_ascii_alphanumeric() && !"-._".contains(c));
        let word;
        (word, self.0) = text.split_at(end.unwrap_or(text.len()));
        word
    }

    /// The number in the next word, if that is `prefix` and a number.
    fn numbered<T: FromStr>(&mut self, prefix: &str) -> Option<T> {
        let mut ahead = Cursor(self.0);
        let number = ahead.word().strip_prefix(prefix)?.parse().ok()?;
        *self = ahead;
        Some(number)
    }

    fn number<T: FromStr>(&mut self) -> Parsed<T> {
        self.numbered("").map_or_else(|| self.expected("a whole number"), Ok)
    }

    fn value(&mut self) -> Parsed<ValueId> {
        self.numbered("v").map(ValueId).map_or_else(|| self.expected("a value such as v0"), Ok)
    }

    fn axis(&mut self) -> Parsed<Axis> {
        let axis = self.numbered("a").filter(|&axis| axis < AxisSet::CAPACITY);
        axis.map_or_else(|| self.expected("an axis from a0 to a63"), Ok)
    }

    fn list<T>(&mut self, item: impl Fn(&mut Self) -> Parsed<T>) -> Parsed<Vec<T>> {
        self.expect("[")?;
        let mut items = Vec::new();
        while !self.eat("]") {
            if !items.is_empty() {
                self.expect(",")?;
            }
            items.push(item(self)?);
        }
        Ok(items)
    }

    fn axes(&mut self) -> Parsed<AxisSet> {
        Ok(self.list(Self::axis)?.into_iter().collect())
    }

    fn affine(&mut self) -> Parsed<Affine> {
        let mut sum = Affine::default();
        loop {
            let number = self.number()?;
            if !self.eat("*") {
                sum.offset = number;
                return Ok(sum);
            }
            let axis = self.axis()?;
            if sum.axes().has(axis) {
                return Err(format!("a{axis} has two steps"));
            }
            sum.add_term(axis, number);
            if !self.eat("+") {
                return Ok(sum);
            }
        }
    }

    fn buffer(&mut self) -> Option<Buffer> {
        (self.numbered("in").map(Buffer::Input))
            .or_else(|| self.numbered("out").map(Buffer::Output))
            .or_else(|| self.numbered("tmp").map(Buffer::Temp))
    }

    fn factor(&mut self) -> Parsed<Factor> {
        let (buffer, offset, step) =
            (self.buffer(), self.after("at", Self::number)?, self.after("by", Self::number)?);
        buffer
            .and_then(|buffer| Factor::new(buffer, offset, step))
            .ok_or("a factor lacks its buffer".into())
    }

    fn product(&mut self, dtype: DType) -> Parsed<Access> {
        self.expect("(")?;
        self.expect(&dtype.to_string())?;
        let &[rows, depth, columns] = &self.list(Self::number::<u32>)?[..] else {
            return self.expected("three sizes");
        };
        let [rows, depth, columns] = [rows, depth, columns].map(|size| i64::from(size.max(1)));
        let factors = [self.after("of", Self::factor)?, self.after(",", Self::factor)?];
        self.expect(")")?;
        self.place_in(Buffer::Product(Product { dtype, rows, depth, columns, factors }))
    }

    fn access(&mut self) -> Parsed<Access> {
        let Some(buffer) = self.buffer() else { return self.expected("a buffer such as in0") };
        self.place_in(buffer)
    }

    fn place_in(&mut self, buffer: Buffer) -> Parsed<Access> {
        self.expect("[")?;
        let at = self.affine()?;
        self.expect("]")?;
        Ok(Access { buffer, at })
    }

    fn row(&mut self) -> Parsed<(Table, ValueId)> {
        let position = self.value()?;
        self.expect("of")?;
        let length = self.number()?;
        self.expect("at")?;
        let first = self.access()?;
        self.expect(",")?;
        let step = self.number()?;
        self.expect("apart")?;
        Ok((Table { first, step, length }, position))
    }

    fn expr(&mut self, dtype: DType) -> Parsed<Expr> {
        if Cursor(self.0).buffer().is_some() {
            return Ok(Expr::Load(self.access()?));
        }
        let op = |name| Op::from_name(name, dtype).ok_or_else(|| format!("unknown op `{name}`"));
        Ok(match self.word() {
            "product" => Expr::Load(self.product(dtype)?),
            "index" => Expr::Index(self.affine()?),
            "row" => self.row().map(|(table, position)| Expr::Lookup(table, position))?,
            "reduce" => {
                let (op, operand) = (op(self.word())?, self.value()?);
                self.expect("over")?;
                Expr::Reduce(op, operand, self.axes()?)
            }
            "constants" => {
                let bits = self.list(|cursor| constant(dtype, cursor.word()))?;
                Expr::Constants(bits.into(), self.after("at", Self::affine)?)
            }
            "entry" => {
                let position = self.value()?;
                self.expect("of")?;
                Expr::Entry(self.list(|cursor| constant(dtype, cursor.word()))?.into(), position)
            }
            "fold" => {
                let (part, operands) =
                    (self.number()?, self.after("of", |cursor| Ok(cursor.values()))?);
                let at = self.after("at", Self::affine)?;
                self.expect("by")?;
                let order =
                    Order::parse(std::mem::take(&mut self.0).trim()).ok_or("expected an order")?;
                Expr::Fold(Fold { order: order.into(), at }, operands, part)
            }
            "carried" => {
                let (tensor, at) = (self.number()?, self.after("at", Self::affine)?);
                let (of_loop, steps) =
                    (self.after("by loop", Self::number)?, self.after("over", Self::axis)?);
                Expr::Carried(
                    Carry { of_loop, steps, tensor, at },
                    self.after("from", Self::value)?,
                )
            }
            "last" => Expr::Last(self.values()),
            text if self.is_done() => Expr::Const(constant(dtype, text)?),
            name => Expr::Apply(op(name)?, self.values()),
        })
    }

    fn values(&mut self) -> Vec<ValueId> {
        std::iter::from_fn(|| self.numbered("v").map(ValueId)).collect()
    }

    fn after<T>(&mut self, text: &str, read: impl Fn(&mut Self) -> Parsed<T>) -> Parsed<T> {
        self.expect(text)?;
        read(self)
    }

    fn effect(&mut self) -> Parsed<Effect> {
        if self.eat("check") {
            let sink = Sink::Check(self.number()?);
            self.expect(":")?;
            return Ok(Effect { value: self.value()?, sink });
        }
        if self.eat("row") {
            let (table, position) = self.row()?;
            let value = self.after("=", Self::value)?;
            return Ok(Effect { value, sink: Sink::Scatter(table, position) });
        }
        let access = self.access()?;
        self.expect("=")?;
        let value = self.value()?;
        let is_partial = self.eat("for each piece");
        Ok(Effect {
            value,
            sink: if is_partial { Sink::Partial(access) } else { Sink::Store(access) },
        })
    }
}

fn constant(dtype: DType, text: &str) -> Parsed<u64> {
    let bits = match text.strip_prefix("0x") {
        Some(digits) => u64::from_str_radix(digits, 16).ok(),
        None => scalar::parse(dtype, text),
    };
    bits.ok_or_else(|| format!("`{text}` is no {dtype}"))
}

/// An empty kernel, and the tile that it is said to have.
fn heading(cursor: &mut Cursor) -> Parsed<(Kernel, AxisSet)> {
    cursor.expect("kernel")?;
    cursor.expect("extents=")?;
    let extents = cursor.list(Cursor::number)?;
    cursor.expect("tile=")?;
    let tile = cursor.axes()?;
    let pieces = cursor.eat("pieces=").then(|| cursor.list(Cursor::number)).transpose()?;
    let kernel =
        Kernel { extents, pieces, backwards: cursor.eat("backwards"), ..Kernel::default() };
    kernel.verify_domain()?;
    Ok((kernel, tile))
}

fn statement(kernel: &mut Kernel, cursor: &mut Cursor) -> Parsed<()> {
    let Some(id) = cursor.numbered::<usize>("v") else {
        kernel.effects.push(cursor.effect()?);
        return Ok(());
    };
    if id != kernel.values.len() {
        return Err(format!(
            "expected v{}, since values are numbered in order",
            kernel.values.len()
        ));
    }
    cursor.expect(":")?;
    let name = cursor.word();
    let dtype = DType::from_name(name).ok_or_else(|| format!("unknown dtype `{name}`"))?;
    let axes = cursor.axes()?;
    cursor.expect("=")?;
    let expr = cursor.expr(dtype)?;
    cursor.finish()?;
    kernel.verify_expr(id, &expr, dtype)?;
    let (phase, facts) = (kernel.axes_and_phase(&expr).1, kernel.facts_of(&expr, dtype));
    kernel.values.push(Value { expr, dtype, axes, phase, facts });
    kernel.find_serial();
    kernel.verify_axes(&kernel.values[id])
}

/// Reads all of one line.
fn read<T>(
    (line, text): Line,
    reader: impl FnOnce(&mut Cursor) -> Parsed<T>,
) -> Result<T, ParseError> {
    let mut cursor = Cursor(text);
    let parsed = reader(&mut cursor).and_then(|parsed| cursor.finish().map(|()| parsed));
    parsed.map_err(|message| ParseError { line, message })
}

/// A fault of the kernel as a whole is put down to its heading.
fn kernel(first: Line, body: &[Line]) -> Result<Kernel, ParseError> {
    let (mut kernel, tile) = read(first, heading)?;
    body.iter().try_for_each(|&line| read(line, |cursor| statement(&mut kernel, cursor)))?;
    let message = match kernel.verify() {
        Err(fault) => fault.to_string(),
        Ok(()) if kernel.tile() != tile => format!("the tile is {}, not {tile}", kernel.tile()),
        Ok(()) => return Ok(kernel),
    };
    Err(ParseError { line: first.0, message })
}

fn temp(position: usize, cursor: &mut Cursor) -> Parsed<i64> {
    cursor.expect(&format!("{}:", Buffer::Temp(position)))?;
    let bytes = cursor.number()?;
    cursor.expect("bytes")?;
    if bytes < 0 { Err("a size can't be negative".into()) } else { Ok(bytes) }
}

impl FromStr for Plan {
    type Err = ParseError;

    /// Parses the text form. Each kernel passes [`Kernel::verify`].
    fn from_str(text: &str) -> Result<Plan, ParseError> {
        let is_statement = |(_, text): &Line| !text.is_empty() && !text.starts_with('#');
        let lines: Vec<Line> =
            (1..).zip(text.lines().map(str::trim)).filter(is_statement).collect();
        let count = lines.iter().take_while(|line| line.1.starts_with("tmp")).count();
        let (temps, kernels) = lines.split_at(count);
        let temps = temps.iter().enumerate().map(|(n, &line)| read(line, |cursor| temp(n, cursor)));
        let kernels = kernels.chunk_by(|_, next| !next.1.starts_with("kernel"));
        Ok(Plan {
            temps: temps.collect::<Result<_, _>>()?,
            kernels: kernels
                .map(|lines| kernel(lines[0], &lines[1..]))
                .collect::<Result<_, _>>()?,
        })
    }
}
