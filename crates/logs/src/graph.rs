//! The call graph that every format is read to, and its JSON form.

use std::collections::BTreeMap;

use serde::ser::{Serialize, SerializeMap, Serializer};

/// The stage or format that a graph comes from. Of two prints of one graph that are typed equally
/// well, the one whose kind is earlier here is kept.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, serde::Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Kind {
    /// What Dynamo captured.
    Dynamo,
    /// A `torch.export` program.
    Exported,
    /// AOTAutograd's graph when no gradient is needed.
    AotInference,
    /// AOTAutograd's forward graph.
    AotForward,
    /// AOTAutograd's backward graph.
    AotBackward,
    /// Forward and backward before they are partitioned.
    AotJoint,
    /// Inductor's graph before AOTAutograd.
    PreGrad,
    /// Inductor's graph after AOTAutograd.
    PostGrad,
    /// An `fx_graph_runnable` script.
    Runnable,
    /// An FX graph of no known stage.
    #[default]
    Fx,
    /// FX's opcode table.
    Table,
    /// The wrapper that Inductor generates.
    OutputCode,
    /// The comment above one generated kernel.
    Fragment,
    /// TorchScript IR.
    Torchscript,
}

/// A straight-line graph. Its inputs and calls have distinct names.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Graph {
    /// Its stage or format.
    pub kind: Kind,
    /// What the log calls it.
    pub name: String,
    /// The file that holds it.
    pub file: String,
    /// Its first line, counted from 1.
    pub line: usize,
    /// Equal for graphs with the same input types, calls and outputs, whatever their names.
    pub fingerprint: String,
    /// Its arguments, then the values that it reads from elsewhere.
    pub inputs: Vec<Input>,
    /// Its calls, each after those whose results it uses.
    pub calls: Vec<Call>,
    /// What it returns, flattened.
    pub outputs: Vec<Value>,
    /// The value that each symbolic size had, where the log tells.
    pub hints: BTreeMap<String, i64>,
    /// Why it can't be replayed, and what to log instead.
    pub problem: Option<String>,
    /// What the reader assumed.
    pub notes: Vec<String>,
}

/// A value that a graph is given.
#[derive(Clone, Debug, PartialEq, serde::Serialize)]
pub struct Input {
    /// Its name.
    pub name: String,
    /// What is known of it.
    #[serde(rename = "type")]
    pub ty: Type,
}

/// One call. Its target is a name from the log, which nothing here has judged.
#[derive(Clone, Debug, Default, PartialEq, serde::Serialize)]
pub struct Call {
    /// The name of its result.
    pub name: String,
    /// A dotted name, or the name of a method.
    pub target: String,
    /// Whether the target is a method of the first argument.
    pub method: bool,
    /// Its positional arguments.
    pub args: Vec<Value>,
    /// Its keyword arguments.
    #[serde(serialize_with = "as_map")]
    pub kwargs: Vec<(String, Value)>,
    /// The type of its result.
    #[serde(rename = "type")]
    pub ty: Option<Type>,
    /// Its line in the log.
    pub line: usize,
    /// The user's line that it was traced from.
    pub source: Option<Source>,
}

/// A line of the user's program.
#[derive(Clone, Debug, PartialEq, serde::Serialize)]
pub struct Source {
    /// Its file.
    pub file: String,
    /// Its number.
    pub line: usize,
    /// Its text, which may be empty.
    pub code: String,
}

/// What sort of thing a value is.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, serde::Serialize)]
#[serde(rename_all = "snake_case")]
pub enum TypeKind {
    /// A tensor.
    Tensor,
    /// An integer, perhaps symbolic.
    Int,
    /// A float, perhaps symbolic.
    Float,
    /// A truth value.
    Bool,
    /// The log doesn't say.
    #[default]
    Unknown,
}

/// What a log says of a value. Whatever it leaves out is `None`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, serde::Serialize)]
pub struct Type {
    /// Tensor or scalar.
    pub kind: TypeKind,
    /// PyTorch's name for the dtype, such as `float32`.
    pub dtype: Option<String>,
    /// The size of each axis.
    pub shape: Option<Vec<Size>>,
    /// The stride of each axis, in elements.
    pub strides: Option<Vec<Size>>,
    /// The device, such as `cuda:0`.
    pub device: Option<String>,
    /// A scalar's value.
    pub value: Option<Scalar>,
}

/// The value of a scalar.
#[derive(Clone, Debug, PartialEq, Eq, Hash, serde::Serialize)]
#[serde(untagged)]
pub enum Scalar {
    /// An integer or a symbolic expression.
    Size(Size),
    /// A finite float.
    Float(serde_json::Number),
}

/// A size, stride or other integer that may be symbolic.
#[derive(Clone, Debug, PartialEq, Eq, Hash, serde::Serialize)]
#[serde(untagged)]
pub enum Size {
    /// Not logged, or not in a form that is understood.
    Unknown,
    /// A number.
    Int(i64),
    /// A symbol such as `s0`.
    Symbol {
        /// Its name.
        symbol: String,
    },
    /// An operation on sizes.
    Apply {
        /// The operation.
        op: SizeOp,
        /// Its operands, none of them unknown.
        args: Vec<Size>,
        /// The expression as logged.
        text: String,
    },
}

/// An operation on sizes, with Python's meaning.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, serde::Serialize)]
#[serde(rename_all = "lowercase")]
#[expect(missing_docs, reason = "the names are Python's")]
pub enum SizeOp {
    Add,
    Sub,
    Mul,
    FloorDiv,
    TrueDiv,
    Mod,
    Pow,
    Neg,
    Max,
    Min,
    Ceil,
    Floor,
    Trunc,
}

/// An argument or output.
#[derive(Clone, Debug, PartialEq, Eq, Hash, serde::Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Value {
    /// A float, as text that Python's `float` reads, since JSON has no infinities.
    Float(String),
    /// A string.
    Str(String),
    /// The input or call of this name.
    Ref(String),
    /// A list.
    List(Vec<Value>),
    /// A tuple.
    Tuple(Vec<Value>),
    /// Start, stop and step.
    Slice(Box<[Value; 3]>),
    /// `...`
    Ellipsis(()),
    /// A dotted name such as `torch.float32`.
    Constant(String),
    /// A device such as `cuda:0`.
    Device(String),
    /// A symbolic size.
    Size(Size),
    /// `None`.
    #[serde(untagged)]
    None,
    /// A truth value.
    #[serde(untagged)]
    Bool(bool),
    /// An integer, wide enough for both `int64` and `uint64`.
    #[serde(untagged)]
    Int(i128),
}

fn as_map<S: Serializer>(pairs: &[(String, Value)], serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_map(pairs.iter().map(|(key, value)| (key, value)))
}

struct Json<'a> {
    graph: &'a Graph,
    whole: bool,
}

impl Serialize for Json<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let graph = self.graph;
        let mut map = serializer.serialize_map(None)?;
        map.serialize_entry("kind", &graph.kind)?;
        map.serialize_entry("name", &graph.name)?;
        map.serialize_entry("file", &graph.file)?;
        map.serialize_entry("line", &graph.line)?;
        map.serialize_entry("fingerprint", &graph.fingerprint)?;
        map.serialize_entry("inputs", &graph.inputs)?;
        map.serialize_entry("ops", &graph.ops().collect::<Vec<_>>())?;
        if self.whole {
            map.serialize_entry("calls", &graph.calls)?;
            map.serialize_entry("outputs", &graph.outputs)?;
        }
        map.serialize_entry("hints", &graph.hints)?;
        map.serialize_entry("problem", &graph.problem)?;
        map.serialize_entry("notes", &graph.notes)?;
        map.end()
    }
}

impl Graph {
    /// The target of each call, without `torch.ops.`.
    pub fn ops(&self) -> impl Iterator<Item = &str> {
        self.calls.iter().map(|call| call.target.strip_prefix("torch.ops.").unwrap_or(&call.target))
    }

    /// The graph as a JSON object. Unless `whole`, its calls and outputs are left out.
    pub fn to_json(&self, whole: bool) -> String {
        serde_json::to_string(&Json { graph: self, whole }).expect("every key is a string")
    }
}

impl Call {
    pub(crate) fn function(target: impl Into<String>, args: Vec<Value>) -> Self {
        Self { target: target.into(), args, ..Self::default() }
    }

    /// The positional arguments, then the keyword arguments.
    pub fn operands(&self) -> impl Iterator<Item = &Value> {
        self.args.iter().chain(self.kwargs.iter().map(|(_, value)| value))
    }
}

impl Type {
    pub(crate) fn of_kind(kind: TypeKind) -> Self {
        Self { kind, ..Self::default() }
    }

    pub(crate) fn int(value: Size) -> Self {
        Self { value: Some(Scalar::Size(value)), ..Self::of_kind(TypeKind::Int) }
    }

    /// Takes from `other` what is not yet known.
    pub(crate) fn complete(&mut self, other: &Self) {
        fn fill<T: Clone>(field: &mut Option<T>, from: &Option<T>) {
            if field.is_none() {
                field.clone_from(from);
            }
        }
        if self.kind == TypeKind::Unknown {
            self.kind = other.kind;
        }
        if self.kind == other.kind {
            fill(&mut self.dtype, &other.dtype);
            fill(&mut self.shape, &other.shape);
            if self.shape == other.shape {
                fill(&mut self.strides, &other.strides);
            }
            fill(&mut self.device, &other.device);
            fill(&mut self.value, &other.value);
        }
    }

    /// The sizes, then a scalar's value.
    pub(crate) fn extents(&self) -> impl Iterator<Item = &Size> {
        let value = match &self.value {
            Some(Scalar::Size(size)) => Some(size),
            _ => None,
        };
        self.shape.iter().flatten().chain(value)
    }
}

impl Value {
    pub(crate) fn float(number: f64) -> Self {
        Self::Float(if number.is_nan() { "nan".to_owned() } else { format!("{number:?}") })
    }

    /// The members of a list, tuple or slice.
    pub(crate) fn members(&self) -> &[Value] {
        match self {
            Self::List(items) | Self::Tuple(items) => items,
            Self::Slice(bounds) => &bounds[..],
            _ => &[],
        }
    }

    /// Visits the name of each input or call that this value refers to.
    pub fn each_ref<'a>(&'a self, visit: &mut impl FnMut(&'a str)) {
        match self {
            Self::Ref(name) => visit(name),
            _ => self.members().iter().for_each(|member| member.each_ref(visit)),
        }
    }
}
