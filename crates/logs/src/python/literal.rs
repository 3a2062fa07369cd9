//! Reads the expressions that name something and compute nothing.

use ruff_python_ast::{Expr, ExprCall, Number};

pub fn string(expr: &Expr) -> Option<&str> {
    Some(expr.as_string_literal_expr()?.value.to_str())
}

pub fn integer(expr: &Expr) -> Option<u64> {
    match &expr.as_number_literal_expr()?.value {
        Number::Int(number) => number.as_u64(),
        _ => None,
    }
}

/// A name with its attributes, such as `torch.ops.aten.abs`. FX writes an attribute that is no
/// identifier as `getattr(self, "0")`.
pub fn dotted(expr: &Expr) -> Option<String> {
    let (owner, attribute) = match expr {
        Expr::Name(name) => return Some(name.id.to_string()),
        Expr::Attribute(read) => (dotted(&read.value)?, read.attr.as_str()),
        Expr::Call(call) if call.func.as_name_expr()?.id == "getattr" => {
            let [owner, attribute] = &call.arguments.args[..] else { return None };
            let owner = dotted(owner).filter(|owner| owner.split('.').next() == Some("self"))?;
            (owner, string(attribute)?)
        }
        _ => return None,
    };
    Some(owner + "." + attribute)
}

fn device_call(call: &ExprCall) -> Option<String> {
    if !matches!(dotted(&call.func)?.as_str(), "device" | "torch.device") {
        return None;
    }
    let backend = string(call.arguments.find_argument_value("type", 0)?)?;
    match call.arguments.find_argument_value("index", 1) {
        Some(index) => Some(format!("{backend}:{}", integer(index)?)),
        None => Some(backend.to_owned()),
    }
}

/// `'cuda:0'` or `device(type='cuda', index=0)`.
pub fn device(expr: &Expr) -> Option<String> {
    match expr {
        Expr::Call(call) => device_call(call),
        _ => string(expr).map(str::to_owned),
    }
}
