//! What a log says around its graphs: titles, `TORCH_TRACE` records, guards and size hints.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::Deserialize;

use crate::error::excerpt;
use crate::graph::{Graph, Kind, Size, Type, TypeKind};
use crate::text::Line;
use crate::{brackets, python};

/// The stage that a title, record or tlparse file starts with, in lower case with underscores.
const STAGES: [(&str, Kind); 17] = [
    ("__compiled_fn", Kind::Dynamo),
    ("dynamo_output_graph", Kind::Dynamo),
    ("before_pre_grad", Kind::PreGrad),
    ("after_pre_grad", Kind::PreGrad),
    ("inductor_pre_grad", Kind::PreGrad),
    ("aot_inference_graph", Kind::AotInference),
    ("aot_forward_graph", Kind::AotForward),
    ("aot_backward_graph", Kind::AotBackward),
    ("backward_graph", Kind::AotBackward),
    ("aot_joint_graph", Kind::AotJoint),
    ("joint_graph", Kind::AotJoint),
    ("before_post_grad", Kind::PostGrad),
    ("after_post_grad", Kind::PostGrad),
    ("inductor_post_grad", Kind::PostGrad),
    ("exported_program", Kind::Exported),
    ("exportedprogram", Kind::Exported),
    ("fx_graph_transformed", Kind::PostGrad),
];

/// How many lines may lie between a title and its graph.
const TITLE_REACH: usize = 6;
/// The most hints, and the most tensors, that are remembered.
const MOST_FACTS: usize = 20_000;
/// A longer name or description is no fact that PyTorch wrote.
const LONGEST_FACT: usize = 1024;

/// What a graph is called, and the stage that implies.
#[derive(Clone, Default)]
pub struct Title {
    pub name: String,
    pub kind: Option<Kind>,
}

impl Title {
    pub fn new(name: &str) -> Self {
        let name = excerpt(name, 200);
        let key = name.to_ascii_lowercase().replace(' ', "_");
        let stage = STAGES.iter().find(|(start, _)| key.starts_with(start));
        Self { name, kind: stage.map(|&(_, kind)| kind) }
    }
}

/// The types of a Dynamo graph's inputs, as told outside the graph.
#[derive(Default, Hash)]
pub struct Tensors(BTreeMap<String, Type>);

/// Dynamo's name for the value at a source such as `L['x']`, in a form that its versions share.
fn input_key(source: &str) -> String {
    let words = source.split(|c: char| !c.is_ascii_alphanumeric()).filter(|word| !word.is_empty());
    let mut key = words.collect::<Vec<_>>().join("_");
    key.make_ascii_lowercase();
    if key.starts_with("self_") { key.split_off("self_".len()) } else { key }
}

fn sizes(text: &str) -> Option<Vec<Size>> {
    let (inside, _) = brackets::enclosed(text)?;
    Some(
        brackets::items(inside).map(|size| size.parse().map_or(Size::Unknown, Size::Int)).collect(),
    )
}

impl Tensors {
    fn add(&mut self, source: &str, ty: &Type) {
        if self.0.len() < MOST_FACTS && source.len() < LONGEST_FACT {
            self.0.entry(input_key(source)).or_default().complete(ty);
        }
    }

    /// Reads a line that follows the graph: a guard, or a row of `TORCH_LOGS=graph_sizes`.
    pub fn observe(&mut self, code: &str) -> Option<()> {
        let mut ty = Type::of_kind(TypeKind::Tensor);
        let (source, rest) = if let Some(at) = code.find("check_tensor(") {
            brackets::split_once(&code[at + "check_tensor(".len()..], b',')?
        } else {
            let (name, shape) = code.starts_with("l_").then(|| code.split_once(": "))??;
            ty.shape = sizes(shape).filter(|shape| !shape.contains(&Size::Unknown));
            (name.trim_end_matches(" (concrete)"), "")
        };
        let rest = &rest[..rest.floor_char_boundary(LONGEST_FACT)];
        for item in brackets::items(rest) {
            match item.split_once('=') {
                Some(("size", shape)) => ty.shape = sizes(shape),
                Some(("stride", strides)) => {
                    ty.strides = sizes(strides).filter(|all| !all.contains(&Size::Unknown));
                    break;
                }
                Some(("device", index)) => {
                    let backend = if rest.contains("CUDA") { "cuda" } else { "cpu" };
                    let index = index.parse::<u32>().map(|index| format!("{backend}:{index}"));
                    ty.device = Some(index.unwrap_or_else(|_| backend.to_owned()));
                }
                None if item.starts_with("torch.") => ty.dtype = python::dtype_name(item),
                _ => {}
            }
        }
        self.add(source, &ty);
        Some(())
    }

    /// Completes the types of the graph's inputs, and takes hints for their symbols.
    pub fn apply(&self, graph: &mut Graph) {
        for input in &mut graph.inputs {
            let Some(told) = self.0.get(&input_key(&input.name)) else { continue };
            input.ty.complete(told);
            take_hints(&input.ty, told, &mut graph.hints);
        }
    }
}

/// Takes a hint for each symbol of `symbolic` from the number in its place in `example`.
pub fn take_hints(symbolic: &Type, example: &Type, hints: &mut BTreeMap<String, i64>) {
    let strides = symbolic.strides.iter().flatten().zip(example.strides.iter().flatten());
    for pair in symbolic.extents().zip(example.extents()).chain(strides) {
        if let (Size::Symbol { symbol }, &Size::Int(hint)) = pair {
            hints.entry(symbol.clone()).or_insert(hint);
        }
    }
}

#[derive(Deserialize)]
struct Named<'a> {
    name: &'a str,
}

#[derive(Deserialize)]
struct Symbol<'a> {
    symbol: &'a str,
    val: &'a str,
}

#[derive(Deserialize)]
struct DescribedTensor<'a> {
    id: u64,
    dtype: &'a str,
    device: &'a str,
    size: Vec<i64>,
    stride: Option<Vec<i64>>,
}

#[derive(Deserialize)]
struct DescribedSource<'a> {
    id: u64,
    source: &'a str,
}

#[derive(Deserialize)]
struct OutputGraph<'a> {
    #[serde(borrow)]
    sizes: BTreeMap<&'a str, Vec<serde_json::Value>>,
}

/// The JSON value that `text` starts with.
fn leading<'a, T: Deserialize<'a>>(text: &'a str) -> Option<T> {
    T::deserialize(&mut serde_json::Deserializer::from_str(text)).ok()
}

/// What one process has logged since its last graph.
#[derive(Default)]
pub struct Context {
    title: Title,
    /// How many more lines the title applies to.
    reach: usize,
    /// The class whose `forward` may come next.
    class: Option<String>,
    /// The last graph that wasn't a submodule, and the indentation of its `forward`.
    parent: Option<(Title, usize)>,
    /// The latest value of each symbol.
    pub hints: Arc<BTreeMap<String, i64>>,
    tensors: Tensors,
    /// The tensor whose source the next record may give.
    described: Option<(u64, Type)>,
}

impl Context {
    pub fn entitle(&mut self, title: Title) {
        (self.title, self.reach, self.parent) = (title, TITLE_REACH, None);
    }

    /// Reads a line outside any graph, and says whether it announces something new.
    #[inline]
    pub fn observe(&mut self, code: &str) -> bool {
        self.reach = self.reach.saturating_sub(1);
        if let Some(record) = code.strip_prefix("{\"") {
            return self.record(record).is_some();
        }
        if let Some(name) = code.strip_prefix("===== ").and_then(|rest| rest.strip_suffix(" ====="))
        {
            self.entitle(Title::new(name));
        } else if code == "ExportedProgram:" {
            self.entitle(Title::new("ExportedProgram"));
        } else if let Some(start) = code.strip_suffix("(torch.nn.Module):") {
            self.class = start.rsplit_once("class ").map(|(_, name)| excerpt(name, 200));
        } else {
            if let Some(rest) = code.strip_prefix("create_symbol ") {
                self.created_symbol(rest);
            }
            self.class = None;
            return false;
        }
        true
    }

    /// `s0 = 128 for L['x'].size()[0] ...`
    fn created_symbol(&mut self, text: &str) -> Option<()> {
        let (symbol, rest) = text.split_once(" = ")?;
        self.hint(symbol, rest.split(' ').next()?)
    }

    fn hint(&mut self, symbol: &str, value: &str) -> Option<()> {
        let value = value.parse().ok().filter(|_| python::is_symbol(symbol))?;
        if self.hints.get(symbol) != Some(&value) && self.hints.len() < MOST_FACTS {
            Arc::make_mut(&mut self.hints).insert(symbol.to_owned(), value);
        }
        Some(())
    }

    /// Reads a `TORCH_TRACE` header from its first key on. It is `None` unless a graph may follow.
    fn record(&mut self, text: &str) -> Option<()> {
        let (key, value) = text.split_at(memchr::memchr(b'"', text.as_bytes())?);
        let value = value.strip_prefix("\":")?;
        match key {
            "create_symbol" => {
                let Symbol { symbol, val } = leading(value)?;
                self.hint(symbol, val);
            }
            "dynamo_start" => self.tensors = Tensors::default(),
            "describe_tensor" => self.described = leading(value).map(described_type),
            "describe_source" => {
                let DescribedSource { id, source } = leading(value)?;
                let (_, ty) = self.described.take().filter(|(described, _)| *described == id)?;
                self.tensors.add(source, &ty);
            }
            "artifact" | "graph_dump" => self.entitle(Title::new(leading::<Named>(value)?.name)),
            "dynamo_output_graph" => {
                self.entitle(Title::new(key));
                self.output_sizes(value);
            }
            _ if key.ends_with("_graph") || key.ends_with("_code") || key.ends_with("_program") => {
                self.entitle(Title::new(key));
            }
            _ => {
                self.reach = 0;
                return text.contains("\"has_payload\"").then_some(());
            }
        }
        Some(())
    }

    /// Older traces give the shapes of a Dynamo graph in its header, and nowhere else.
    fn output_sizes(&mut self, value: &str) -> Option<()> {
        if !self.tensors.0.is_empty() {
            return None;
        }
        for (name, shape) in leading::<OutputGraph>(value)?.sizes {
            let size = |size: &serde_json::Value| size.as_i64().map_or(Size::Unknown, Size::Int);
            let shape = Some(shape.iter().map(size).collect());
            self.tensors.add(name, &Type { shape, ..Type::of_kind(TypeKind::Tensor) });
        }
        Some(())
    }

    /// The title and the class of the graph that starts at `line`.
    pub fn take_title(&mut self, line: &Line) -> (Option<Title>, Option<String>) {
        let class = self.class.take();
        if let (Some((parent, indent)), Some(class)) = (&self.parent, &class)
            && line.indent() > *indent
            && class != "GraphModule"
        {
            let name = format!("{}.{class}", parent.name);
            return (Some(Title { name, kind: parent.kind }), None);
        }
        let title = (std::mem::take(&mut self.reach) > 0).then(|| std::mem::take(&mut self.title));
        self.parent = class.as_ref().map(|class| {
            (title.clone().unwrap_or(Title { name: class.clone(), kind: None }), line.indent())
        });
        (title, class)
    }

    pub fn take_tensors(&mut self) -> Tensors {
        std::mem::take(&mut self.tensors)
    }
}

fn described_type(tensor: DescribedTensor) -> (u64, Type) {
    let sizes = |sizes: Vec<i64>| sizes.into_iter().map(Size::Int).collect();
    // `device(type='cuda', index=0)`
    let mut words = tensor.device.split(|c: char| !c.is_ascii_alphanumeric());
    let backend = words.nth(3);
    let device = backend.map(|backend| match words.find_map(|word| word.parse::<u32>().ok()) {
        Some(index) => format!("{backend}:{index}"),
        None => backend.to_owned(),
    });
    let ty = Type {
        dtype: python::dtype_name(tensor.dtype),
        shape: Some(sizes(tensor.size)),
        strides: tensor.stride.map(sizes),
        device,
        ..Type::of_kind(TypeKind::Tensor)
    };
    (tensor.id, ty)
}
