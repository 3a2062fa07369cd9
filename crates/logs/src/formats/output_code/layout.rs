//! Sorts the lines that were kept of a generated module into its parts.

use std::collections::HashMap;

use ruff_python_ast::{Expr, Number, Stmt};

use super::fragment::Fragment;
use super::{FRAGMENT, HEADER, is_call};
use crate::error::excerpt;
use crate::graph::{Scalar, Type, TypeKind};
use crate::scan::Block;
use crate::text::Line;
use crate::{brackets, python};

#[derive(Default)]
pub struct Kernel<'a> {
    /// It is empty if the log ends in the kernel's fragment.
    pub name: &'a str,
    /// Such as `in_ptr0` and `out_ptr0`. Only Triton kernels have them here.
    pub parameters: Vec<&'a str>,
    pub fragment: Option<Fragment<'a>>,
}

#[derive(Default)]
pub struct Module<'a> {
    /// Such as `0_inference`.
    pub name: String,
    pub kernels: Vec<Kernel<'a>>,
    /// The body of `call`.
    pub call: Option<Vec<Line<'a>>>,
    /// The bodies of the functions that `call` is split into for CUDA graphs, by number.
    pub partitions: HashMap<&'a str, Vec<Line<'a>>>,
    /// The benchmark's value for each input and constant.
    pub examples: Vec<(String, Type)>,
}

/// `arg0_1 = 1280` or `arg1_1 = rand_strided((4, 8), (8, 1), device='cpu', dtype=torch.float32)`.
fn example(line: Line) -> Option<(String, Type)> {
    let (Stmt::Assign(assign), statement) = python::parse_line(line)? else { return None };
    let ty = match &*assign.value {
        Expr::Call(call) => {
            let argument = |name, position| call.arguments.find_argument_value(name, position);
            Type {
                shape: python::sizes(argument("size", 0)?, &statement.code),
                strides: python::sizes(argument("stride", 1)?, &statement.code),
                dtype: python::dtype_name(&python::dotted(argument("dtype", 2)?)?),
                device: python::device(argument("device", 3)?),
                ..Type::of_kind(TypeKind::Tensor)
            }
        }
        Expr::NumberLiteral(ruff_python_ast::ExprNumberLiteral {
            value: Number::Float(number),
            ..
        }) => {
            let value = serde_json::Number::from_f64(*number).map(Scalar::Float);
            Type { value, ..Type::of_kind(TypeKind::Float) }
        }
        number => Type::int(python::size(number, &statement.code)?),
    };
    Some((python::dotted(assign.targets.first()?)?, ty))
}

impl<'a> Module<'a> {
    pub fn of(block: &'a Block) -> Self {
        let mut module = Self::default();
        let mut lines = block.lines().peekable();
        while let Some(line) = lines.next() {
            let partition = line.code.strip_prefix("def partition_");
            if !is_call(line.code) && partition.is_none() {
                module.read(line);
                continue;
            }
            let mut body = Vec::new();
            while let Some(next) = lines.next_if(|next| next.indent() > line.indent()) {
                body.push(next);
                if next.code.starts_with("return ") {
                    break;
                }
            }
            match partition.and_then(|rest| rest.split_once('(')) {
                Some((number, _)) => _ = module.partitions.insert(number, body),
                None => module.call = Some(body),
            }
        }
        module
    }

    fn read(&mut self, line: Line<'a>) {
        let code = line.code;
        let unnamed = self.kernels.last_mut().filter(|kernel| kernel.name.is_empty());
        if let Some(id) = code.strip_prefix(HEADER) {
            self.name = excerpt(id.trim_matches(['[', ']', '\'']), 200);
        } else if code == FRAGMENT {
            let fragment = Some(Fragment::new(line.number));
            self.kernels.push(Kernel { fragment, ..Kernel::default() });
        } else if let Some(quoted) = code.strip_prefix('#') {
            if let Some(fragment) = unnamed.and_then(|kernel| kernel.fragment.as_mut()) {
                fragment.add(quoted.trim_start(), line.number);
            }
        } else if let Some((name, _)) = code.split_once(" = async_compile.") {
            match unnamed {
                Some(kernel) => kernel.name = name,
                None => self.kernels.push(Kernel { name, ..Kernel::default() }),
            }
        } else if code.starts_with("def ") {
            let list = code.find('(').and_then(|at| brackets::enclosed(&code[at..]));
            if let (Some(kernel), Some((list, _))) = (self.kernels.last_mut(), list) {
                kernel.parameters = brackets::items(list).collect();
            }
        } else {
            self.examples.extend(example(line));
        }
    }
}
