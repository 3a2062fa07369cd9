//! What each kind of node asks of its operands.

use crate::{DType, Kind, Layout, Node};

/// The name of a kind, its typing rule in words, and whether a node keeps that rule.
pub(crate) fn rule(
    kind: &Kind,
    operands: &[&Node],
    dtype: DType,
    shape: &[i64],
) -> (String, &'static str, bool) {
    let same_dtype = operands.iter().all(|node| node.dtype == dtype);
    let from = operands.first().map_or(&[][..], |node| &node.shape);
    let dims = |from: &[i64], fits: &dyn Fn(usize, i64, i64) -> bool| {
        same_dtype
            && from.len() == shape.len()
            && (0..shape.len()).all(|d| fits(d, from[d], shape[d]))
    };
    let (name, rule, holds) = match kind {
        Kind::Input(_) => ("input", "inputs are added on their own", false),
        Kind::Const(bits) => {
            let greatest = if dtype == DType::Bool { 1 } else { dtype.mask() };
            ("const", "the bits must fit the dtype", *bits <= greatest)
        }
        Kind::Iota => {
            let fits = matches!(shape, [size] if *size <= i32::MAX as i64);
            ("iota", "it is a vector of i32", dtype == DType::I32 && fits)
        }
        Kind::Apply(op, _) => {
            let dtypes: Vec<DType> = operands.iter().map(|node| node.dtype).collect();
            let holds =
                op.result(&dtypes) == Some(dtype) && operands.iter().all(|n| n.shape == shape);
            let rule =
                "operands have the result's shape, and storage types are cast before arithmetic";
            return (op.to_string(), rule, holds);
        }
        Kind::Reduce(op, _) => (
            "reduce",
            "it adds or takes an extreme, and each dimension keeps its size or becomes 1",
            op.identity(dtype).is_some() && dims(from, &|_, from, to| to == from || to == 1),
        ),
        Kind::Reshape(_) => (
            "reshape",
            "it keeps the dtype and the number of elements",
            same_dtype && operands[0].numel() == shape.iter().product::<i64>(),
        ),
        Kind::Permute(_, order) => {
            let complete = order.len() == from.len() && (0..from.len()).all(|d| order.contains(&d));
            (
                "permute",
                "it names each dimension once",
                complete && dims(from, &|d, _, to| to == from[order[d]]),
            )
        }
        Kind::Expand(_) => (
            "expand",
            "only dimensions of size 1 grow",
            dims(from, &|_, from, to| to == from || from == 1),
        ),
        &Kind::Slice { dim, start, step, .. } => {
            let inside = |from, to: i64| {
                to == 0 || (to - 1).saturating_mul(step).saturating_add(start) < from
            };
            let fits = |d, from, to| if d == dim { inside(from, to) } else { from == to };
            let forwards = dim < shape.len() && start >= 0 && step > 0;
            ("slice", "it steps forwards inside one dimension", forwards && dims(from, &fits))
        }
        &Kind::Overwrite { dim, start, step, .. } => {
            let inside = |part: i64, to| {
                part == 0 || (part - 1).saturating_mul(step).saturating_add(start) < to
            };
            let fits = |d, part, to| if d == dim { inside(part, to) } else { part == to };
            let forwards = dim < shape.len() && start >= 0 && step > 0;
            let holds = forwards && from == shape && dims(&operands[1].shape, &fits);
            ("overwrite", "the part has the shape of a slice of the whole", holds)
        }
        &Kind::Put(_, dim) => {
            let holds = (operands[0].dtype, from) == (dtype, shape)
                && is_put(operands[0], operands[1], operands[2], dim);
            ("put", "it takes a slice of the whole for each of a vector of i32 positions", holds)
        }
        Kind::Constants(bits) => {
            let greatest = if dtype == DType::Bool { 1 } else { dtype.mask() };
            let holds = shape == [bits.len() as i64] && bits.iter().all(|&bits| bits <= greatest);
            ("constants", "it is a vector, whose bits fit the dtype", holds)
        }
        Kind::Fold(order, _, part) => {
            let fits = |d: usize, from, to| match d + 2 == shape.len() {
                true => (from, to) == (order.length, 1),
                false => from == to,
            };
            let holds = matches!(dtype, DType::F32 | DType::F64)
                && shape.len() >= 2
                && order.is_valid()
                && (1..=order.parts()).contains(&operands.len())
                && *part < order.parts()
                && operands.iter().all(|node| dims(&node.shape, &fits));
            ("fold", "its order reduces the last dimension but one of some floats", holds)
        }
        Kind::Strided { dim, start, strides, .. } => {
            let parts = shape.split_at_checked(*dim).zip(from.split_at_checked(*dim));
            let holds = parts.is_some_and(|((before, rest), (outer, own))| {
                let (Some((sizes, after)), [length, inner @ ..]) =
                    (rest.split_at_checked(strides.len()), own)
                else {
                    return false;
                };
                let span = Layout { shape: sizes.to_vec(), strides: strides.clone() }.span();
                let forwards = *start >= 0 && strides.iter().all(|&stride| stride >= 0);
                (before, after) == (outer, inner) && forwards && span <= length - start
            });
            ("strided", "it steps forwards inside one dimension", same_dtype && holds)
        }
        Kind::Carried(_) => {
            let holds = shape.split_first().is_some_and(|(&steps, rest)| steps > 1 && rest == from);
            ("carried", "it adds a first dimension of steps", same_dtype && holds)
        }
        Kind::Last(_) => {
            let is_pair = |pair: &[&Node]| {
                matches!(pair, [carried, next] if matches!(carried.kind, Kind::Carried(_))
                    && (carried.dtype, &carried.shape) == (next.dtype, &next.shape)
                    && carried.shape[0] == from[0])
            };
            let holds = from.get(1..) == Some(shape) && operands.chunks(2).all(is_pair);
            ("last", "it takes pairs that have as many steps", holds && operands[0].dtype == dtype)
        }
        Kind::Product(_) => {
            let is_small = |size: &i64| (16..=128).contains(size) && size % 16 == 0;
            let fits = matches!((from, &operands[1].shape[..]), (&[rows @ (1..), depth], right @ &[inner, columns])
                if depth == inner && right.iter().all(is_small) && shape == [rows, columns]);
            let holds = fits && same_dtype && matches!(dtype, DType::F16 | DType::BF16);
            (
                "product",
                "it takes 16-bit floats, and the second's sizes are multiples of 16 up to 128",
                holds,
            )
        }
        Kind::Take(_) => {
            let addressable = from.split_first().is_some_and(|(size, row)| {
                (1..=i32::MAX as i64).contains(size) && shape.ends_with(row)
            });
            let positions = operands[1].dtype == DType::I32 && operands[1].shape == shape;
            let holds = addressable && positions && operands[0].dtype == dtype;
            (
                "take",
                "it reads 1 to 2^31 - 1 rows at i32 positions that end in a row's shape",
                holds,
            )
        }
        &Kind::Concat(_, dim) => {
            let aligned = operands
                .iter()
                .all(|node| dims(&node.shape, &|d, from, to| d == dim || from == to));
            let total =
                || operands.iter().fold(0i64, |sum, node| sum.saturating_add(node.shape[dim]));
            let holds =
                !operands.is_empty() && dim < shape.len() && aligned && total() == shape[dim];
            ("concat", "sizes add up along one dimension and match along the rest", holds)
        }
    };
    (name.into(), rule, holds)
}

/// Whether `slices` can be put at `positions` along a dimension of `whole`.
pub(crate) fn is_put(whole: &Node, slices: &Node, positions: &Node, dim: usize) -> bool {
    let (&[count], Some(1..=0x7fff_ffff)) = (&positions.shape[..], whole.shape.get(dim)) else {
        return false;
    };
    let mut shape = whole.shape.clone();
    shape[dim] = count;
    (slices.dtype, &slices.shape, positions.dtype) == (whole.dtype, &shape, DType::I32)
}
