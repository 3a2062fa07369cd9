//! The text form of a graph: one statement a line, with `#` starting a comment line.
//!
//! ```text
//! %x: f32[4,8] = input strides=[8,1]
//! %size: f32[4,8] = abs %x
//! %peak: f32[4,1] = reduce maximum %size
//! output %peak
//! ```

use std::collections::HashMap;
use std::fmt;
use std::str::FromStr;

use crate::fold::Order;
use crate::{DType, Graph, Kind, Layout, NodeId, Op, Origin, Residence, Write, scalar};

/// What is wrong with a graph's text, and where.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("line {line}: {message}")]
pub struct ParseError {
    /// The line, counted from 1.
    pub line: usize,
    /// The fault.
    pub message: String,
}

fn list<T: ToString>(items: &[T]) -> String {
    format!("[{}]", items.iter().map(T::to_string).collect::<Vec<_>>().join(","))
}

impl fmt::Display for Graph {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        for (id, node) in self.nodes() {
            write!(f, "%{}: {}{} = ", id.index(), node.dtype, list(&node.shape))?;
            let names: String =
                node.kind.operands().iter().map(|id| format!(" %{}", id.index())).collect();
            match &node.kind {
                Kind::Input(position) => {
                    let input = &self.inputs()[*position];
                    write!(f, "input strides={}", list(&input.layout.strides))?;
                    match input.residence {
                        Residence::Device { align } => writeln!(f, " align={align}"),
                        Residence::Host => writeln!(f, " host"),
                    }
                }
                Kind::Const(bits) => writeln!(f, "const {}", scalar::show(node.dtype, *bits)),
                Kind::Iota => writeln!(f, "iota"),
                Kind::Apply(op, _) => writeln!(f, "{op}{names}"),
                Kind::Reduce(op, _) => writeln!(f, "reduce {op}{names}"),
                Kind::Reshape(_) => writeln!(f, "reshape{names}"),
                Kind::Permute(_, order) => writeln!(f, "permute{names} order={}", list(order)),
                Kind::Expand(_) => writeln!(f, "expand{names}"),
                Kind::Slice { dim, start, step, .. } => {
                    writeln!(f, "slice{names} dim={dim} start={start} step={step}")
                }
                Kind::Concat(_, dim) => writeln!(f, "concat{names} dim={dim}"),
                Kind::Product(_) => writeln!(f, "product{names}"),
                Kind::Take(_) => writeln!(f, "take{names}"),
                Kind::Overwrite { dim, start, step, .. } => {
                    writeln!(f, "overwrite{names} dim={dim} start={start} step={step}")
                }
                Kind::Put(_, dim) => writeln!(f, "put{names} dim={dim}"),
                Kind::Constants(bits) => {
                    let numbers: Vec<_> =
                        bits.iter().map(|&n| scalar::show(node.dtype, n)).collect();
                    writeln!(f, "constants {}", list(&numbers))
                }
                Kind::Fold(order, _, part) => writeln!(f, "fold{names} part={part} order={order}"),
                Kind::Strided { dim, start, strides, .. } => {
                    writeln!(f, "strided{names} dim={dim} start={start} strides={}", list(strides))
                }
                Kind::Carried(_) => writeln!(f, "carried{names}"),
                Kind::Last(_) => writeln!(f, "last{names}"),
            }?;
        }
        for check in self.checks() {
            writeln!(f, "check %{} {}", check.node.index(), check.message)?;
        }
        for Write { input, layout, offset, node, positions, .. } in self.writes() {
            write!(f, "write %{} %{}", self.inputs()[*input].node.index(), node.index())?;
            if let Some((at, dim)) = positions {
                write!(f, " %{} dim={dim}", at.index())?;
            }
            let (shape, strides) = (list(&layout.shape), list(&layout.strides));
            writeln!(f, " shape={shape} strides={strides} offset={offset}")?;
        }
        for output in self.outputs() {
            writeln!(
                f,
                "output %{} strides={}",
                output.node.index(),
                list(&output.layout.strides)
            )?;
        }
        Ok(())
    }
}

type Parsed<T> = Result<T, Box<dyn std::error::Error>>;

fn parse_list<T: FromStr>(text: &str) -> Parsed<Vec<T>> {
    let wrong = || format!("expected a list such as [4,8], not `{text}`");
    let inner = text.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')).ok_or_else(wrong)?;
    inner.split_terminator(',').map(|item| Ok(item.trim().parse().map_err(|_| wrong())?)).collect()
}

/// The words of a statement that are still to be read.
struct Words<'a>(Vec<&'a str>);

impl<'a> Words<'a> {
    /// Splits at spaces outside brackets.
    fn new(text: &'a str) -> Self {
        let mut inside = false;
        let words = text.split(|c: char| {
            inside = (inside || c == '[') && c != ']';
            c.is_whitespace() && !inside
        });
        Words(words.filter(|word| !word.is_empty()).collect())
    }

    fn next(&mut self, what: &str) -> Parsed<&'a str> {
        if self.0.is_empty() {
            Err(format!("expected {what}").into())
        } else {
            Ok(self.0.remove(0))
        }
    }

    /// What follows `prefix` in the first word that has it.
    fn take(&mut self, prefix: &str) -> Option<&'a str> {
        let position = self.0.iter().position(|word| word.starts_with(prefix))?;
        Some(&self.0.remove(position)[prefix.len()..])
    }

    fn number<T: FromStr>(&mut self, key: &str, default: Option<T>) -> Parsed<T> {
        let value = self.take(key).map_or(default, |text| text.parse().ok());
        Ok(value.ok_or_else(|| format!("expected `{key}` and a whole number"))?)
    }

    fn layout(&mut self, shape: &[i64]) -> Parsed<Layout> {
        Ok(match self.take("strides=") {
            Some(text) => Layout { shape: shape.to_vec(), strides: parse_list(text)? },
            None => Layout::contiguous(shape),
        })
    }

    fn finish(self) -> Parsed<()> {
        self.0.first().map_or(Ok(()), |word| Err(format!("unexpected `{word}`").into()))
    }
}

#[derive(Default)]
struct Parser<'a> {
    graph: Graph,
    names: HashMap<&'a str, NodeId>,
}

impl<'a> Parser<'a> {
    fn operand(&self, words: &mut Words) -> Parsed<NodeId> {
        let name = words.take("%").ok_or("expected an operand such as %x")?;
        Ok(*self.names.get(name).ok_or_else(|| format!("%{name} is not defined above"))?)
    }

    fn operands(&self, words: &mut Words) -> Parsed<Vec<NodeId>> {
        let count = words.0.iter().filter(|word| word.starts_with('%')).count();
        (0..count).map(|_| self.operand(words)).collect()
    }

    /// The input, its new value and any positions. With no `shape`, all of the input is written.
    fn write(&mut self, words: &mut Words) -> Parsed<()> {
        let (target, node) = (self.operand(words)?, self.operand(words)?);
        let Kind::Input(input) = self.graph[target].kind else {
            return Err("only an input is written".into());
        };
        let positions = match self.operands(words)?[..] {
            [] => None,
            [at] => Some((at, words.number("dim=", None)?)),
            _ => return Err("a write has one vector of positions".into()),
        };
        let layout = match words.take("shape=") {
            Some(shape) => words.layout(&parse_list(shape)?)?,
            None => self.graph.inputs()[input].layout.clone(),
        };
        let (offset, origin) = (words.number("offset=", Some(0))?, self.graph.origin());
        Ok(self.graph.write(Write { input, layout, offset, node, positions, origin })?)
    }

    fn statement(&mut self, line: &'a str) -> Parsed<()> {
        if let Some(rest) = line.strip_prefix("write ") {
            let mut words = Words::new(rest);
            return self.write(&mut words).and_then(|()| words.finish());
        }
        if let Some(rest) = line.strip_prefix("check ") {
            let (name, message) = rest.split_once(' ').unwrap_or((rest, ""));
            let node = self.operand(&mut Words::new(name))?;
            return Ok(self.graph.check(node, message)?);
        }
        if let Some(rest) = line.strip_prefix("output ") {
            let mut words = Words::new(rest);
            let node = self.operand(&mut words)?;
            let layout = words.layout(&self.graph[node].shape)?;
            self.graph.output(node, layout)?;
            return words.finish();
        }
        let form = "expected `%name: dtype[shape] = op ...`, `check`, `write` or `output`";
        let (name, rest) =
            line.strip_prefix('%').and_then(|rest| rest.split_once(':')).ok_or(form)?;
        let (tensor, body) = rest.split_once('=').ok_or(form)?;
        let (dtype, shape) = tensor.split_at(tensor.find('[').ok_or(form)?);
        let dtype = DType::from_name(dtype.trim())
            .ok_or_else(|| format!("unknown dtype `{}`", dtype.trim()))?;
        let mut words = Words::new(body);
        let node = self.definition(&mut words, dtype, parse_list(shape.trim())?)?;
        if self.names.insert(name.trim(), node).is_some() {
            return Err(format!("%{name} is defined twice").into());
        }
        words.finish()
    }

    fn definition(&mut self, words: &mut Words, dtype: DType, shape: Vec<i64>) -> Parsed<NodeId> {
        let op = |name| Op::from_name(name, dtype).ok_or_else(|| format!("unknown op `{name}`"));
        let kind = match words.next("an op")? {
            "input" => {
                let residence = match words.take("host") {
                    Some(_) => Residence::Host,
                    None => {
                        Residence::Device { align: words.number("align=", Some(dtype.size()))? }
                    }
                };
                return Ok(self.graph.input(dtype, words.layout(&shape)?, residence)?);
            }
            "const" => {
                let text = words.next("a value")?;
                Kind::Const(
                    scalar::parse(dtype, text).ok_or_else(|| format!("`{text}` is no {dtype}"))?,
                )
            }
            "iota" => Kind::Iota,
            "constants" => {
                let numbers: Vec<String> = parse_list(words.next("a list")?)?;
                let bits = numbers.iter().map(|text| scalar::parse(dtype, text));
                Kind::Constants(
                    bits.collect::<Option<_>>().ok_or(format!("a number is no {dtype}"))?,
                )
            }
            "fold" => {
                let order = words.take("order=").and_then(Order::parse);
                let order = order.ok_or("expected `order=` and an order")?.into();
                Kind::Fold(order, self.operands(words)?, words.number("part=", Some(0))?)
            }
            "strided" => Kind::Strided {
                source: self.operand(words)?,
                dim: words.number("dim=", None)?,
                start: words.number("start=", Some(0))?,
                strides: parse_list(words.take("strides=").ok_or("expected `strides=`")?)?,
            },
            "carried" => Kind::Carried(self.operand(words)?),
            "last" => Kind::Last(self.operands(words)?),
            "reduce" => Kind::Reduce(op(words.next("an op")?)?, self.operand(words)?),
            "reshape" => Kind::Reshape(self.operand(words)?),
            "expand" => Kind::Expand(self.operand(words)?),
            "permute" => Kind::Permute(
                self.operand(words)?,
                parse_list(words.take("order=").ok_or("expected `order=`")?)?,
            ),
            "slice" => Kind::Slice {
                source: self.operand(words)?,
                dim: words.number("dim=", None)?,
                start: words.number("start=", Some(0))?,
                step: words.number("step=", Some(1))?,
            },
            "concat" => Kind::Concat(self.operands(words)?, words.number("dim=", None)?),
            "product" => Kind::Product([self.operand(words)?, self.operand(words)?]),
            "take" => Kind::Take([self.operand(words)?, self.operand(words)?]),
            "overwrite" => Kind::Overwrite {
                operands: [self.operand(words)?, self.operand(words)?],
                dim: words.number("dim=", None)?,
                start: words.number("start=", Some(0))?,
                step: words.number("step=", Some(1))?,
            },
            "put" => Kind::Put(
                [self.operand(words)?, self.operand(words)?, self.operand(words)?],
                words.number("dim=", None)?,
            ),
            name => Kind::Apply(op(name)?, self.operands(words)?),
        };
        Ok(self.graph.add(kind, dtype, shape)?)
    }
}

impl FromStr for Graph {
    type Err = ParseError;

    /// Parses the text form. Each node's [`Origin`] is its line.
    fn from_str(text: &str) -> Result<Graph, ParseError> {
        let mut parser = Parser::default();
        for (line, statement) in (1..).zip(text.lines().map(str::trim)) {
            if !statement.is_empty() && !statement.starts_with('#') {
                parser.graph.set_origin(Origin(line as u32));
                parser
                    .statement(statement)
                    .map_err(|fault| ParseError { line, message: fault.to_string() })?;
            }
        }
        Ok(parser.graph)
    }
}
