//! Reads FX's type annotations, and the SymPy expressions in them.

use ruff_python_ast::{Expr, Number, Operator, UnaryOp};
use ruff_text_size::Ranged;

use super::literal::{dotted, integer};
use super::statements::parse_expression;
use crate::brackets;
use crate::graph::{Scalar, Size, SizeOp, Type, TypeKind};
use crate::size::MOST_AXES;

/// Each abbreviation that FX prints, and PyTorch's name for the dtype.
const DTYPES: [(&str, &str); 29] = [
    ("f32", "float32"),
    ("bf16", "bfloat16"),
    ("f16", "float16"),
    ("f64", "float64"),
    ("b8", "bool"),
    ("i8", "int8"),
    ("i16", "int16"),
    ("i32", "int32"),
    ("i64", "int64"),
    ("u8", "uint8"),
    ("u16", "uint16"),
    ("u32", "uint32"),
    ("u64", "uint64"),
    ("f8e4m3fn", "float8_e4m3fn"),
    ("f8e4m3fnuz", "float8_e4m3fnuz"),
    ("f8e5m2", "float8_e5m2"),
    ("f8e5m2fnuz", "float8_e5m2fnuz"),
    ("f8e5m3fnu", "float8_e5m3fnu"),
    ("f8e8m0fnu", "float8_e8m0fnu"),
    ("f4e2m1fnx2", "float4_e2m1fn_x2"),
    ("c32", "complex32"),
    ("c64", "complex64"),
    ("c128", "complex128"),
    ("bc32", "bcomplex32"),
    ("b1x8", "bits1x8"),
    ("b2x4", "bits2x4"),
    ("b4x2", "bits4x2"),
    ("b8x1", "bits8"),
    ("b16x1", "bits16"),
];

/// Each part of a size keeps its own text, so a longer one would take much memory.
const LONGEST_SIZE: usize = 4096;

pub fn abbreviated_dtype(abbreviation: &str) -> Option<&'static str> {
    DTYPES.iter().find(|(short, _)| *short == abbreviation).map(|&(_, name)| name)
}

/// `float32` for `torch.float32`.
pub fn dtype_name(constant: &str) -> Option<String> {
    let name = match constant.strip_prefix("torch.")? {
        "half" => "float16",
        "float" => "float32",
        "double" => "float64",
        "short" => "int16",
        "int" => "int32",
        "long" => "int64",
        name => name,
    };
    DTYPES.iter().any(|&(_, known)| known == name).then(|| name.to_owned())
}

fn is_numbered(name: &str, prefixes: &[&str]) -> bool {
    let stem = name.trim_end_matches(|c: char| c.is_ascii_digit());
    (1..20).contains(&(name.len() - stem.len())) && prefixes.contains(&stem)
}

/// Whether PyTorch names integer symbols so.
pub fn is_symbol(name: &str) -> bool {
    is_numbered(name, &["s", "u"])
}

fn function(name: &str) -> Option<(SizeOp, std::ops::RangeInclusive<usize>)> {
    Some(match name {
        "Max" | "max" => (SizeOp::Max, 2..=usize::MAX),
        "Min" | "min" => (SizeOp::Min, 2..=usize::MAX),
        "FloorDiv" | "CleanDiv" => (SizeOp::FloorDiv, 2..=2),
        "IntTrueDiv" | "FloatTrueDiv" | "TrueDiv" => (SizeOp::TrueDiv, 2..=2),
        "Mod" | "PythonMod" => (SizeOp::Mod, 2..=2),
        "Pow" | "PowByNatural" | "FloatPow" => (SizeOp::Pow, 2..=2),
        "CeilToInt" | "ceiling" | "math.ceil" => (SizeOp::Ceil, 1..=1),
        "FloorToInt" | "floor" | "math.floor" => (SizeOp::Floor, 1..=1),
        "TruncToInt" | "math.trunc" => (SizeOp::Trunc, 1..=1),
        _ => return None,
    })
}

/// The size that `expr` stands for. Its ranges refer to `code`.
pub fn size(expr: &Expr, code: &str) -> Option<Size> {
    let text = code.get(expr.range().to_std_range()).filter(|text| text.len() <= LONGEST_SIZE)?;
    let (op, operands): (_, Vec<&Expr>) = match expr {
        Expr::NumberLiteral(_) => return integer(expr)?.try_into().ok().map(Size::Int),
        Expr::Name(name) => return Some(Size::Symbol { symbol: name.id.to_string() }),
        Expr::UnaryOp(unary) if unary.op == UnaryOp::USub => (SizeOp::Neg, vec![&unary.operand]),
        Expr::BinOp(binary) => {
            let op = match binary.op {
                Operator::Add => SizeOp::Add,
                Operator::Sub => SizeOp::Sub,
                Operator::Mult => SizeOp::Mul,
                Operator::FloorDiv => SizeOp::FloorDiv,
                Operator::Div => SizeOp::TrueDiv,
                Operator::Mod => SizeOp::Mod,
                Operator::Pow => SizeOp::Pow,
                _ => return None,
            };
            (op, vec![&binary.left, &binary.right])
        }
        Expr::Call(call) => match (dotted(&call.func)?.as_str(), &call.arguments.args[..]) {
            ("ToFloat" | "Identity", [only]) => return size(only, code),
            (name, args) => {
                let (op, _) = function(name).filter(|(_, counts)| counts.contains(&args.len()))?;
                (op, args.iter().collect())
            }
        },
        _ => return None,
    };
    let args = operands.into_iter().map(|arg| size(arg, code)).collect::<Option<Vec<_>>>()?;
    Some(match (op, &args[..]) {
        (SizeOp::Neg, [Size::Int(number)]) => Size::Int(-number),
        _ => Size::Apply { op, args, text: text.to_owned() },
    })
}

/// The sizes in a tuple or list.
pub fn sizes(expr: &Expr, code: &str) -> Option<Vec<Size>> {
    let items = match expr {
        Expr::Tuple(tuple) => &tuple.elts,
        Expr::List(list) => &list.elts,
        Expr::Call(call) if dotted(&call.func)? == "torch.Size" => {
            return sizes(call.arguments.args.first()?, code);
        }
        _ => return None,
    };
    let sizes = items.iter().map(|item| size(item, code).unwrap_or(Size::Unknown));
    (items.len() <= MOST_AXES).then(|| sizes.collect())
}

pub fn size_of_text(text: &str) -> Option<Size> {
    if let Ok(number) = text.parse() {
        return Some(Size::Int(number));
    }
    if is_symbol(text) {
        return Some(Size::Symbol { symbol: text.to_owned() });
    }
    let (expr, code) = (text.len() <= LONGEST_SIZE).then(|| parse_expression(text))?.ok()?;
    size(&expr, &code)
}

/// What is inside `Sym(...)`.
fn scalar(text: &str) -> Type {
    let relations = ["Eq(", "Ne(", "True", "False", " < ", " <= ", " > ", " >= "];
    if relations.iter().any(|relation| text.contains(relation)) {
        return Type::of_kind(TypeKind::Bool);
    }
    let literal = parse_expression(text).ok().and_then(|(expr, _)| expr.number_literal_expr());
    if let Some(Number::Float(number)) = literal.map(|literal| literal.value) {
        let value = serde_json::Number::from_f64(number).map(Scalar::Float);
        return Type { value, ..Type::of_kind(TypeKind::Float) };
    }
    let mut words = text.split(|c: char| !c.is_ascii_alphanumeric() && c != '.');
    let is_float = |word: &str| {
        is_numbered(word, &["zf", "zuf"])
            || ["Float", "TrueDiv", "."].iter().any(|part| word.contains(part))
    };
    let floats = words.any(is_float) && !text.contains("ToInt(");
    let kind = if floats { TypeKind::Float } else { TypeKind::Int };
    Type { value: size_of_text(text).map(Scalar::Size), ..Type::of_kind(kind) }
}

/// `f32[2, 64][64, 1]cpu`, whose strides and device may be left out.
fn tensor(text: &str) -> Option<Type> {
    let (abbreviation, rest) = text.split_at(text.find('[')?);
    let dtype = abbreviated_dtype(abbreviation)?;
    let list = |text| brackets::items(text).take(MOST_AXES + 1).map(size_of_text);
    let (shape, rest) = brackets::enclosed(rest)?;
    let (strides, device) = match brackets::enclosed(rest) {
        Some((strides, device)) => (list(strides).collect(), device),
        None => (None, rest),
    };
    let shape: Vec<_> = list(shape).map(|size| size.unwrap_or(Size::Unknown)).collect();
    let is_device = device.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b':');
    Some(Type {
        dtype: Some(dtype.to_owned()),
        strides: strides.filter(|strides: &Vec<_>| strides.len() == shape.len().min(MOST_AXES)),
        shape: Some(shape).filter(|shape| shape.len() <= MOST_AXES),
        device: (is_device && !device.is_empty()).then(|| device.to_owned()),
        ..Type::of_kind(TypeKind::Tensor)
    })
}

/// The type that an annotation gives the value called `name`.
pub fn annotation(text: &str, name: &str) -> Type {
    if let Some(inside) = text.strip_prefix("Sym(").and_then(|rest| rest.strip_suffix(')')) {
        return scalar(inside);
    }
    match text.rsplit('.').next().unwrap_or(text) {
        "SymInt" if is_symbol(name) => Type::int(Size::Symbol { symbol: name.to_owned() }),
        "SymInt" | "int" => Type::of_kind(TypeKind::Int),
        "SymFloat" | "float" => Type::of_kind(TypeKind::Float),
        "SymBool" | "bool" => Type::of_kind(TypeKind::Bool),
        "Tensor" | "Parameter" | "FakeTensor" => Type::of_kind(TypeKind::Tensor),
        // A tensor subclass is printed around its type, as in `DTensor(f32[4], S(0))`.
        _ => tensor(text).unwrap_or_else(|| {
            let inside = text.find('(').and_then(|at| brackets::enclosed(&text[at..]));
            inside
                .and_then(|(inside, _)| tensor(brackets::items(inside).next()?))
                .unwrap_or_default()
        }),
    }
}
