//! Lowers Python's assignments and expressions to calls and values.

use ruff_python_ast::{self as ast, CmpOp, Expr, Number, Operator, Stmt, UnaryOp};

use super::literal::{device, dotted, integer, string};
use super::types::{annotation, is_symbol, size};
use crate::builder::Builder;
use crate::error::{Fault, excerpt};
use crate::graph::{Call, Value};

/// Lowers the parts of one statement.
pub struct Lowering<'a> {
    pub builder: &'a mut Builder,
    /// The text that the ranges of the syntax refer to.
    pub code: &'a str,
    /// Whether a name such as `s0` is a symbolic size.
    pub symbolic: bool,
}

fn operator(op: Operator) -> &'static str {
    match op {
        Operator::Add => "add",
        Operator::Sub => "sub",
        Operator::Mult => "mul",
        Operator::MatMult => "matmul",
        Operator::Div => "truediv",
        Operator::Mod => "mod",
        Operator::Pow => "pow",
        Operator::LShift => "lshift",
        Operator::RShift => "rshift",
        Operator::BitOr => "or_",
        Operator::BitXor => "xor",
        Operator::BitAnd => "and_",
        Operator::FloorDiv => "floordiv",
    }
}

fn comparison(op: CmpOp) -> Option<&'static str> {
    Some(match op {
        CmpOp::Eq => "eq",
        CmpOp::NotEq => "ne",
        CmpOp::Lt => "lt",
        CmpOp::LtE => "le",
        CmpOp::Gt => "gt",
        CmpOp::GtE => "ge",
        CmpOp::Is => "is_",
        CmpOp::IsNot => "is_not",
        CmpOp::In | CmpOp::NotIn => return None,
    })
}

fn negated(value: &Value) -> Option<Value> {
    match value {
        Value::Int(number) => Some(Value::Int(-number)),
        Value::Float(text) => text.parse().ok().map(|number: f64| Value::float(-number)),
        _ => None,
    }
}

fn holds_dict(expr: &Expr) -> bool {
    match expr {
        Expr::Dict(_) => true,
        Expr::List(ast::ExprList { elts, .. }) | Expr::Tuple(ast::ExprTuple { elts, .. }) => {
            elts.iter().any(holds_dict)
        }
        _ => false,
    }
}

impl Lowering<'_> {
    /// Lowers a statement, and gives the value of a `return`.
    pub fn statement(&mut self, statement: &Stmt) -> Result<Option<Value>, Fault> {
        match statement {
            Stmt::Assign(assign) => _ = self.assign(&assign.targets, &assign.value)?,
            Stmt::AnnAssign(ast::StmtAnnAssign {
                target,
                annotation: ty,
                value: Some(value),
                ..
            }) => {
                let value = self.assign(std::slice::from_ref(target), value)?;
                let ty = string(ty).map(str::to_owned).or_else(|| dotted(ty)).unwrap_or_default();
                self.builder.annotate(&value, &annotation(&ty, ""));
            }
            Stmt::AugAssign(update) => {
                let name = dotted(&update.target);
                let op = format!("i{}", operator(update.op).trim_end_matches('_'));
                let value =
                    self.operation(name.as_deref(), &op, &[&update.target, &update.value])?;
                self.store(&update.target, &value)?;
            }
            Stmt::Expr(expression) => _ = self.value(&expression.value)?,
            Stmt::Return(ast::StmtReturn { value, .. }) => {
                let nothing = Ok(Value::Tuple(Vec::new()));
                return value.as_ref().map_or(nothing, |value| self.value(value)).map(Some);
            }
            Stmt::AnnAssign(_) | Stmt::Delete(_) | Stmt::Pass(_) => {}
            _ => return Err(self.unsupported()),
        }
        Ok(None)
    }

    fn unsupported(&self) -> Fault {
        Fault::Unsupported(format!("`{}`", excerpt(self.code, 80)))
    }

    fn assign(&mut self, targets: &[Expr], value: &Expr) -> Result<Value, Fault> {
        // FX frees values with `a = b = None`.
        if value.is_none_literal_expr() && targets.iter().all(Expr::is_name_expr) {
            for target in targets.iter().filter_map(Expr::as_name_expr) {
                if !self.builder.is_bound(&target.id) {
                    self.builder.bind(&target.id, Value::None)?;
                }
            }
            return Ok(Value::None);
        }
        let name = targets.first().and_then(Expr::as_name_expr).map(|name| name.id.as_str());
        let value = self.named(name, value)?;
        targets.iter().try_for_each(|target| self.store(target, &value))?;
        Ok(value)
    }

    /// Assigns `value` to a name, a tuple of names or a subscript.
    pub fn store(&mut self, target: &Expr, value: &Value) -> Result<(), Fault> {
        let value = self.builder.copy(value)?;
        match target {
            Expr::Name(name) => self.builder.bind(&name.id, value),
            Expr::Tuple(ast::ExprTuple { elts, .. }) | Expr::List(ast::ExprList { elts, .. }) => {
                let names = elts.iter().map(|name| Some(name.as_name_expr()?.id.as_str()));
                let names: Vec<_> =
                    names.collect::<Option<_>>().ok_or_else(|| self.unsupported())?;
                self.builder.unpack(&names, &value)
            }
            Expr::Subscript(item) => {
                let args = vec![self.value(&item.value)?, self.value(&item.slice)?, value];
                self.builder.call(None, Call::function("operator.setitem", args)).map(drop)
            }
            _ => Err(self.unsupported()),
        }
    }

    pub fn value(&mut self, expr: &Expr) -> Result<Value, Fault> {
        self.named(None, expr)
    }

    fn values<'e>(&mut self, all: impl IntoIterator<Item = &'e Expr>) -> Result<Vec<Value>, Fault> {
        all.into_iter().map(|expr| self.value(expr)).collect()
    }

    /// Lowers an expression. If it is a call, the result is named after `name`.
    fn named(&mut self, name: Option<&str>, expr: &Expr) -> Result<Value, Fault> {
        if let Some(value) = self.symbolic_size(expr) {
            return Ok(value);
        }
        match expr {
            Expr::NoneLiteral(_) => Ok(Value::None),
            Expr::BooleanLiteral(literal) => Ok(Value::Bool(literal.value)),
            Expr::EllipsisLiteral(_) => Ok(Value::Ellipsis(())),
            Expr::StringLiteral(literal) => Ok(Value::Str(literal.value.to_str().to_owned())),
            Expr::NumberLiteral(literal) => match (&literal.value, integer(expr)) {
                (Number::Float(number), _) => Ok(Value::float(*number)),
                (_, Some(number)) => Ok(Value::Int(number.into())),
                _ => Err(Fault::unsupported("a complex number, or an integer of over 64 bits,")),
            },
            Expr::List(list) => self.values(&list.elts).map(Value::List),
            Expr::Tuple(tuple) => self.values(&tuple.elts).map(Value::Tuple),
            // Its values are all that matters of a dict that is returned. A call refuses one.
            Expr::Dict(dict) => self.values(dict.iter_values()).map(Value::Tuple),
            Expr::Slice(slice) => {
                self.slice([&slice.lower, &slice.upper, &slice.step].map(Option::as_deref))
            }
            Expr::Name(variable) => self.variable(&variable.id),
            Expr::Attribute(read) => self.attribute(name, expr, read),
            Expr::Subscript(item) => self.operation(name, "getitem", &[&item.value, &item.slice]),
            Expr::BinOp(ast::ExprBinOp { left, op, right, .. }) => {
                self.operation(name, operator(*op), &[left, right])
            }
            Expr::UnaryOp(unary) => self.unary(name, unary),
            Expr::Compare(compare) => match (&compare.ops[..], &compare.comparators[..]) {
                (&[op], [right]) => {
                    let op = comparison(op).ok_or_else(|| self.unsupported())?;
                    self.operation(name, op, &[&compare.left, right])
                }
                _ => Err(self.unsupported()),
            },
            Expr::Call(call) => match self.spelled_value(expr, call)? {
                Some(value) => Ok(value),
                None => self.call(call).and_then(|call| self.builder.call(name, call)),
            },
            _ => Err(self.unsupported()),
        }
    }

    fn symbolic_size(&self, expr: &Expr) -> Option<Value> {
        let size = self.symbolic.then(|| size(expr, self.code))??;
        let (mut any, mut all) = (false, true);
        size.each_symbol(&mut |symbol| {
            any = true;
            // A size that depends on data, such as `u0`, is the result of a call.
            all &= is_symbol(symbol) && (symbol.starts_with('s') || !self.builder.is_bound(symbol));
        });
        (any && all).then_some(Value::Size(size))
    }

    fn variable(&mut self, name: &str) -> Result<Value, Fault> {
        match name {
            _ if self.builder.is_bound(name) => self.builder.resolve(name),
            "inf" => Ok(Value::float(f64::INFINITY)),
            "nan" => Ok(Value::float(f64::NAN)),
            "Ellipsis" => Ok(Value::Ellipsis(())),
            _ => self.builder.resolve(name),
        }
    }

    /// The dotted name that `expr` is, unless it starts with one of the graph's values.
    fn global(&self, expr: &Expr) -> Option<String> {
        dotted(expr).filter(|path| !self.builder.is_bound(path.split('.').next().unwrap_or(path)))
    }

    fn attribute(
        &mut self,
        name: Option<&str>,
        expr: &Expr,
        read: &ast::ExprAttribute,
    ) -> Result<Value, Fault> {
        let Some(path) = self.global(expr) else {
            let args = vec![self.value(&read.value)?, Value::Str(read.attr.to_string())];
            return self.builder.call(name, Call::function("getattr", args));
        };
        match path.split_once('.') {
            Some(("self", attribute)) => self.builder.attribute(attribute),
            Some(("math" | "torch", number @ ("inf" | "nan"))) => self.variable(number),
            _ => Ok(Value::Constant(path)),
        }
    }

    fn slice(&mut self, bounds: [Option<&Expr>; 3]) -> Result<Value, Fault> {
        let [start, stop, step] =
            bounds.map(|bound| bound.map_or(Ok(Value::None), |b| self.value(b)));
        Ok(Value::Slice(Box::new([start?, stop?, step?])))
    }

    fn operation(&mut self, name: Option<&str>, op: &str, args: &[&Expr]) -> Result<Value, Fault> {
        let args = self.values(args.iter().copied())?;
        self.builder.call(name, Call::function(format!("operator.{op}"), args))
    }

    fn unary(&mut self, name: Option<&str>, unary: &ast::ExprUnaryOp) -> Result<Value, Fault> {
        let operand = self.value(&unary.operand)?;
        let target = match unary.op {
            UnaryOp::USub => match negated(&operand) {
                Some(number) => return Ok(number),
                None => "operator.neg",
            },
            UnaryOp::UAdd => "operator.pos",
            UnaryOp::Invert => "operator.invert",
            UnaryOp::Not => "operator.not_",
        };
        self.builder.call(name, Call::function(target, vec![operand]))
    }

    /// The value that a call only spells, such as `slice(None, 2)` or `device(type='cpu')`.
    fn spelled_value(&mut self, expr: &Expr, call: &ast::ExprCall) -> Result<Option<Value>, Fault> {
        let Some(function) = self.global(&call.func) else { return Ok(None) };
        Ok(match (function.as_str(), &call.arguments.args[..]) {
            ("device" | "torch.device", _) => device(expr).map(Value::Device),
            ("slice", [stop]) => Some(self.slice([None, Some(stop), None])?),
            ("slice", [start, stop, step @ ..]) if step.len() < 2 => {
                Some(self.slice([Some(start), Some(stop), step.first()])?)
            }
            ("float", [text]) => string(text).and_then(|text| text.parse().ok()).map(Value::float),
            ("torch.Size", [sizes @ (Expr::List(_) | Expr::Tuple(_))]) => {
                Some(Value::List(self.value(sizes)?.members().to_vec()))
            }
            ("pytree.tree_unflatten", [leaves, _]) => Some(self.value(leaves)?),
            ("getattr", _) => {
                match dotted(expr).as_deref().and_then(|path| path.strip_prefix("self.")) {
                    Some(attribute) => Some(self.builder.attribute(attribute)?),
                    None => None,
                }
            }
            _ => None,
        })
    }

    /// Lowers the arguments of a call, and gives the call without adding it.
    pub fn call(&mut self, call: &ast::ExprCall) -> Result<Call, Fault> {
        let mut lowered = match (self.global(&call.func), &*call.func) {
            (Some(target), _) => Call::function(target, Vec::new()),
            (None, Expr::Attribute(method)) => {
                let receiver = vec![self.value(&method.value)?];
                Call { method: true, ..Call::function(method.attr.as_str(), receiver) }
            }
            // A node may take the name of the built-in that a later node calls.
            (None, Expr::Name(function)) => Call::function(function.id.as_str(), Vec::new()),
            (None, _) => return Err(self.unsupported()),
        };
        self.arguments(
            &mut lowered,
            &call.arguments.args,
            call.arguments
                .keywords
                .iter()
                .map(|keyword| (keyword.arg.as_ref().map(ast::Identifier::as_str), &keyword.value)),
        )?;
        Ok(lowered)
    }

    /// Adds arguments to `call`. A keyword without a name stands for `**`.
    pub fn arguments<'e>(
        &mut self,
        call: &mut Call,
        args: &[Expr],
        kwargs: impl Iterator<Item = (Option<&'e str>, &'e Expr)>,
    ) -> Result<(), Fault> {
        let mut has_dict = args.iter().any(holds_dict);
        call.args.extend(self.values(args)?);
        for (key, value) in kwargs {
            has_dict |= holds_dict(value);
            let key = key.ok_or_else(|| self.unsupported())?;
            call.kwargs.push((key.to_owned(), self.value(value)?));
        }
        if has_dict {
            self.builder.report(Fault::DictArgument(excerpt(&call.target, 120)));
        }
        Ok(())
    }
}
