"""Random ATen graphs, grown by running each new op in eager and keeping those that it accepts."""

import math
import operator
import random

import torch
from random_choices import FLOATS, FP8, INTEGERS, NUMBERS, SIZES, Unspecified
from random_updates import Updates
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from qfuse._tools.verify.hard import special_values
from qfuse._torch.copies import copied
from qfuse._torch.dialect import probe

aten = torch.ops.aten
UNARY = """neg abs sign round floor ceil trunc reciprocal rsqrt sqrt relu hardtanh isnan isinf
    logical_not bitwise_not nan_to_num clone isposinf isneginf zeros_like"""
LIBRARY = "exp exp2 expm1 log log2 log1p tanh erf sin cos sigmoid silu gelu softplus"
ARITHMETIC = """add sub mul div add sub mul div eq ne lt le gt ge bitwise_and bitwise_or
    bitwise_xor __lshift__ __rshift__ remainder fmod copysign rsub"""
BINARY = "minimum maximum logical_and logical_or logical_xor floor_divide"


def acts(node):
    """Whether it writes or draws."""
    op = node.target
    return isinstance(op, torch._ops.OpOverload) and (
        op._schema.is_mutable or torch.Tag.nondeterministic_seeded in op.tags
    )


class RandomGraph(Updates):
    def __init__(self, seed, device, largest=20_000):
        self.random = random.Random(seed)
        self.generator = torch.Generator().manual_seed(seed)
        # The graph's own draws start from this.
        self.seed = seed
        torch.manual_seed(seed)
        self.device, self.largest = device, largest
        self.graph, self.inputs, self.values = Graph(), [], []
        self.new_input(self.shape())
        growers = [self.unary, self.cast, self.clamp, self.choose, self.join, self.reinterpret]
        growers += 3 * [self.binary, self.view] + 2 * [self.reduce, self.normalize]
        growers += [self.look_up, self.exponent, self.rearrange, self.quantize]
        growers += [self.add_up, self.add_up, self.neighbour, self.search]
        self.mutates = self.random.random() < 0.2
        if self.mutates:
            growers += 5 * [self.mutate] + 3 * [self.put] + 2 * [self.draw]
            growers += [self.alias_input, self.column_loop]
        for _ in range(self.random.randint(1, 14)):
            try:
                self.random.choice(growers)(self.recent())
            except (RuntimeError, IndexError, TypeError, ValueError, Unspecified):
                continue
        results = {self.values[-1]: None} | dict.fromkeys(self.random.choices(self.values, k=2))
        self.graph.output(tuple(results))
        self.graph.eliminate_dead_code(lambda node: node.op != "call_function" or acts(node))

    def shape(self):
        while True:
            shape = self.random.choices(SIZES, k=self.random.choice([0, 1, 2, 2, 2, 3, 3, 4]))
            if shape and self.random.random() < 0.02:
                shape[self.random.randrange(len(shape))] = 0
            if math.prod(shape) <= self.largest and (
                math.prod(shape) * 30 > self.largest or self.largest <= 20_000
            ):
                return shape

    def recent(self):
        return self.values[-1] if self.random.random() < 0.6 else self.random.choice(self.values)

    def new_input(self, shape, dtype=None):
        r, dtype = self.random, dtype or self.random.choice(FLOATS * 2 + INTEGERS)
        order = (
            r.sample(range(len(shape)), len(shape)) if r.random() < 0.3 else list(range(len(shape)))
        )
        steps = [r.choice([1] * 8 + [2, 3]) for _ in shape]
        offsets = [r.choice([0] * 5 + [1]) for _ in shape]
        outer = [shape[dim] * steps[dim] + offsets[dim] for dim in order]
        data = torch.randn(outer, generator=self.generator) * r.choice([1, 4, 100])
        if dtype.is_floating_point and r.random() < 0.5:
            hard = special_values(dtype)
            if r.random() < 0.5:
                hard = torch.cat([hard, torch.tensor([math.nan, math.inf, -math.inf], dtype=dtype)])
            picks = hard[torch.randint(len(hard), outer, generator=self.generator)]
            data = torch.where(
                torch.rand(outer, generator=self.generator) < 0.1, picks, data.to(dtype)
            )
        data = (data if dtype.is_floating_point else data.long()).to(dtype).to(self.device)
        data = data.permute([order.index(dim) for dim in range(len(shape))])
        return self.given(
            data[tuple(slice(o, None, s) for o, s in zip(offsets, steps, strict=True))]
        )

    def given(self, data, initially=None):
        """`initially` is what it held before the writes so far."""
        with self.graph.inserting_before(
            next((n for n in self.graph.nodes if n.op != "placeholder"), self.graph._root)
        ):
            node = self.graph.placeholder(f"x{len(self.inputs)}")
        node.meta["val"] = data
        self.inputs.append(copied(data) if initially is None else initially)
        self.values.append(node)
        return node

    def call(self, op, *args, keep=lambda result: True, **kwargs):
        real_args, real_kwargs = map_arg((args, kwargs), lambda node: node.meta["val"])
        result = op(*real_args, **real_kwargs)
        several = not isinstance(result, torch.Tensor)
        if not keep(result[0] if several else result) or (
            not several and result.numel() > 4 * self.largest
        ):
            raise Unspecified
        node = self.graph.call_function(op, args, kwargs)
        node.meta["val"] = result
        if several:
            return self.call(operator.getitem, node, self.random.randrange(len(result)))
        self.values.append(node)
        return node

    def partner(self, x):
        """A tensor that broadcasts with `x`."""
        shape, r = x.meta["val"].shape, self.random
        fitting = [node for node in self.values if _broadcasts(node.meta["val"].shape, shape)]
        if r.random() < 0.6:
            return r.choice(fitting)
        shape = [size if r.random() < 0.7 else 1 for size in shape][r.choice([0, 0, 1, 9]) :]
        return self.new_input(
            shape,
            x.meta["val"].dtype if r.random() < 0.6 and x.meta["val"].dtype not in FP8 else None,
        )

    def dim(self, x):
        return self.random.randrange(-x.meta["val"].dim(), x.meta["val"].dim())

    def unary(self, x):
        if self.random.random() < 0.1:
            return self.call(
                aten.pow.Tensor_Scalar, x, self.random.choice([2, 0.5, -0.5, -1, 3, 2.4, 5])
            )
        names = LIBRARY if self.random.random() < 0.2 else UNARY
        return self.call(getattr(aten, self.random.choice(names.split())).default, x)

    def binary(self, x):
        r = self.random
        if r.random() < 0.2:
            name, y = r.choice(BINARY.split()), self.partner(x)
            self.avoid_unsteady_ties(x, y)
            self.avoid_zero_divisor(name, y)
            return self.call(getattr(aten, name).default, x, y)
        name = r.choice(ARITHMETIC.split())
        y = r.choice(NUMBERS) if r.random() < 0.4 else self.partner(x)
        self.avoid_zero_divisor(name, y)
        if name == "copysign" and isinstance(y, Node) and y.meta["val"].float().isnan().any():
            raise Unspecified
        options = (
            {"alpha": r.choice([2, -3, 0.3])} if name in ("add", "sub") and r.random() < 0.1 else {}
        )
        overload = (
            getattr(aten, name).Tensor
            if isinstance(y, Node) or name in ("add", "sub", "mul", "div")
            else getattr(aten, name).Scalar
        )
        return self.call(
            overload,
            *(
                (y, x)
                if isinstance(y, Node)
                and r.random() < 0.3
                and name not in ("copysign", "remainder", "fmod")
                else (x, y)
            ),
            **options,
        )

    def avoid_zero_divisor(self, name, y):
        divisor = y.meta["val"] if isinstance(y, Node) else torch.tensor(y)
        # The least integer over -1 traps in eager's scalar loop.
        if (
            name in ("floor_divide", "remainder", "fmod")
            and ((divisor.long() % 256 == 0) | (divisor == -1)).any()
        ):
            raise Unspecified

    def avoid_unsteady_ties(self, *nodes):
        """Where the vector loop picks the second of two zeros, the scalar loop picks the first."""
        zeros = sum(bool((node.meta["val"].double().abs() < 1e-7).any()) for node in nodes)
        if zeros > 1 and probe(torch.device(self.device))["extreme_tie"] == "second":
            raise Unspecified

    def cast(self, x, dtype=None):
        value, dtype = x.meta["val"], dtype or self.random.choice(FLOATS + INTEGERS + FP8)
        if (
            value.is_floating_point()
            and dtype in INTEGERS[:-1]
            and not (value.double().abs() < 2**31).all()
        ):
            raise Unspecified
        return self.call(aten._to_copy.default, x, dtype=dtype)

    def clamp(self, x):
        r = self.random
        if r.random() < 0.25:
            bounds = self.partner(x), self.partner(x)
            self.avoid_unsteady_ties(x, *bounds)
            return self.call(aten.clamp.Tensor, x, *bounds)
        return self.call(
            aten.clamp.default, x, r.choice([None, *NUMBERS]), r.choice([None, *NUMBERS])
        )

    def choose(self, x):
        mask = self.call(aten.gt.Scalar, self.partner(x), self.random.choice(NUMBERS))
        if self.random.random() < 0.3:
            return self.call(aten.masked_fill.Scalar, x, mask, self.random.choice(NUMBERS))
        return self.call(aten.where.self, mask, x, self.partner(x))

    def reduce(self, x, keepdim=None):
        r, value = self.random, x.meta["val"]
        keepdim = r.random() < 0.5 if keepdim is None else keepdim
        dims = r.sample(range(value.dim()), r.randint(0, min(2, value.dim())))
        op, along = r.choice(
            [(aten.amax.default, dims)] * 3
            + [(aten.amin.default, dims), (aten.sum.dim_IntList, dims)]
            + [
                (op, self.dim(x) if value.dim() else 0)
                for op in (
                    aten.max.dim,
                    aten.min.dim,
                    aten.argmax.default,
                    aten.any.dim,
                    aten.all.dim,
                )
            ]
        )
        return self.call(
            op,
            x,
            along,
            keepdim,
            keep=lambda result: not (result.is_floating_point() and (result == 0).any()),
        )

    def add_up(self, x, keepdim=None):
        """A reduction whose bits depend on its order."""
        r, value = self.random, x.meta["val"]
        dims = r.sample(range(value.dim()), r.randint(1, value.dim()))
        keepdim = r.random() < 0.5 if keepdim is None else keepdim
        spread = {"correction": 0, "keepdim": keepdim}
        if not value.numel():
            raise Unspecified
        return r.choice(
            [
                lambda: self.call(aten.sum.dim_IntList, x, dims, keepdim),
                lambda: self.call(aten.mean.dim, x, dims, keepdim),
                lambda: self.call(aten.std.correction, x, dims, **spread),
                lambda: self.call(aten.var_mean.correction, x, dims, **spread),
                lambda: self.call(
                    aten.linalg_vector_norm.default, x, r.choice([1, 2, 2, 3]), dims, keepdim
                ),
                lambda: self.call(aten._softmax.default, x, dims[0], False),
                lambda: self.call(
                    aten.native_layer_norm.default, x, value.shape[-1:], None, None, 1e-5
                ),
            ]
        )()

    def neighbour(self, x):
        r, value, scaled = self.random, x.meta["val"], {"value": self.random.choice([1, 0.3, -2])}
        ends = {"dtype": r.choice(FLOATS), "device": value.device}
        return r.choice(
            [
                lambda: self.call(
                    aten.addcmul.default, x, self.partner(x), self.partner(x), **scaled
                ),
                lambda: self.call(
                    aten.addcdiv.default, x, self.partner(x), self.partner(x), **scaled
                ),
                lambda: self.call(aten.pow.Tensor_Tensor, x, self.partner(x)),
                lambda: self.call(aten.round.decimals, x, decimals=r.choice([-1, 1, 2])),
                lambda: self.call(aten.roll.default, x, [r.choice([1, -3, 8])], [self.dim(x)]),
                lambda: self.call(
                    aten.mul.Tensor,
                    x,
                    self.call(aten.linspace.default, -1, 2.5, value.shape[-1], **ends),
                ),
            ]
        )()

    def search(self, x):
        """Steps that are alike but for a number, each of which may use what the last one left."""
        r, value = self.random, x.meta["val"]
        if value.dtype not in FLOATS or not value.numel():
            raise Unspecified
        dim, feeds_back, keeps = self.dim(x), r.random() < 0.4, r.choice(["least", "codes", "all"])
        least, codes, errors = self.call(aten.mean.dim, x, [dim], True), x, []
        for step in range(r.randint(4, 7)):
            tried = self.call(aten.mul.Tensor, codes if feeds_back else x, 1 + step / 7)
            tried = self.call(aten.round.default, tried)
            miss = self.call(aten.sub.Tensor, tried, x)
            errors.append(self.call(aten.sum.dim_IntList, miss, [dim], True))
            better = self.call(aten.lt.Tensor, errors[-1], least)
            codes = self.call(aten.where.self, better, tried, codes)
            least = self.call(aten.where.self, better, errors[-1], least)
        if keeps == "all":
            return self.call(aten.cat.default, errors, dim)
        return self.call(aten.neg.default, least if keeps == "least" else codes)

    def normalize(self, x):
        """The shape of a quantizer: groups, a reduction, and an op on both."""
        if self.random.random() < 0.5:
            x = self.regroup(x)
        peak = self.random.choice([self.reduce, self.reduce, self.add_up])(
            self.call(aten.abs.default, x) if self.random.random() < 0.5 else x, keepdim=True
        )
        return self.call(self.random.choice([aten.div.Tensor, aten.sub.Tensor]), x, peak)

    def quantize(self, x):
        """A division by a positive scale, and then what loses the quotient's low bits."""
        r = self.random
        if r.random() < 0.6:
            scale = self.reduce(self.call(aten.abs.default, x), keepdim=True)
        else:
            scale = self.call(aten.abs.default, self.partner(x))
        if r.random() < 0.5:
            scale = self.call(aten.clamp.default, scale, 1e-6, r.choice([None, 448.0]))
        steps = self.call(aten.div.Tensor, x, self.call(aten.div.Tensor, scale, r.choice([7, 448])))
        if r.random() < 0.5:
            steps = r.choice([self.clamp, self.binary, self.choose])(steps)
        if r.random() < 0.6:
            return self.call(aten.round.default, steps)
        return self.cast(steps, r.choice([torch.bfloat16, torch.float16, *FP8[:2]]))

    def regroup(self, x):
        shape, r = list(x.meta["val"].shape), self.random
        dim = r.randrange(len(shape))
        if r.random() < 0.4:
            shape[dim : dim + 2] = [math.prod(shape[dim : dim + 2])]
        inner = r.choice([size for size in SIZES if shape[dim] % size == 0])
        shape[dim : dim + 1] = [shape[dim] // inner, inner] if inner > 1 else [shape[dim]]
        if r.random() < 0.5:
            x = self.call(aten.clone.default, x, memory_format=torch.contiguous_format)
        return self.call(aten.view.default, x, shape)

    def view(self, x):
        r, value = self.random, x.meta["val"]
        return r.choice(
            [
                lambda: self.regroup(x),
                lambda: self.regroup(x),
                lambda: self.call(
                    aten.permute.default, x, r.sample(range(value.dim()), value.dim())
                ),
                lambda: self.call(
                    aten.slice.Tensor,
                    x,
                    self.dim(x),
                    r.choice([None, 1, 2, -3]),
                    r.choice([None, -1, 16]),
                    r.choice([1, 1, 2, 3]),
                ),
                lambda: self.call(aten.select.int, x, self.dim(x), r.choice([0, 1, -1])),
                lambda: self.call(aten.unsqueeze.default, x, self.dim(x)),
                lambda: self.call(aten.squeeze.default, x),
                lambda: self.call(aten.split.Tensor, x, r.choice([2, 4, 16]), self.dim(x)),
                lambda: self.call(
                    aten.expand.default,
                    x,
                    [r.choice([2, 16]), *(5 if n == 1 else n for n in value.shape)],
                ),
            ]
        )()

    def join(self, x):
        r, dim = self.random, self.dim(x)
        kind = r.randrange(4)
        if kind == 0:
            return self.call(
                aten.constant_pad_nd.default, x, r.choices([0, 1, 3, -1], k=2), r.choice(NUMBERS)
            )
        if kind == 1:
            step = r.choice([2, 2, 4, 8])
            parts = [
                self.call(aten.slice.Tensor, x, dim, start, None, step) for start in range(step)
            ]
            total = parts[0]
            for part in parts[1:]:
                total = self.call(r.choice([aten.add.Tensor, aten.sub.Tensor]), total, part)
            return total
        parts = [x] + [
            r.choice([self.partner, self.unary])(x) for _ in range(r.choice([1, 1, 2, 3]))
        ]
        return self.call(
            aten.stack.default if kind == 2 else aten.cat.default, parts, r.choice([dim, -1])
        )

    def indices(self, shape, size):
        return self.given(torch.randint(size, shape, generator=self.generator).to(self.device))

    def look_up(self, x):
        r, dim, shape = self.random, self.dim(x), list(x.meta["val"].shape)
        size, kind = shape[dim], r.randrange(6)
        if kind == 5:
            shape[dim] = r.choice([1, 3, 16])
            added = self.new_input(
                shape, x.meta["val"].dtype if x.meta["val"].dtype in INTEGERS else torch.int32
            )
            return self.call(aten.scatter_add.default, x, dim, self.indices(shape, size), added)
        if kind == 0:
            shape[dim] = r.choice([1, 2, size])
            return self.call(aten.gather.default, x, dim, self.indices(shape, size))
        if kind == 1:
            return self.call(
                aten.index_select.default, x, dim, self.indices([r.choice(SIZES)], size)
            )
        if kind == 2:
            table = self.new_input([16])
            codes = self.call(aten.bitwise_and.Scalar, self.cast(x, torch.int64), 15)
            return self.call(aten.index.Tensor, table, [codes])
        if kind == 3:
            count = r.choice([[r.choice(SIZES)], [r.choice([2, 3]), r.choice([1, 4, 5])]])
            dim %= len(shape)
            indices = [self.indices(count, size) for size in shape[dim : dim + r.choice([1, 1, 2])]]
            return self.call(aten.index.Tensor, x, [None] * dim + indices)
        steps = torch.randn(r.choice([1, 7, 15]), generator=self.generator).sort().values
        steps = self.given(
            steps.to(self.device, x.meta["val"].dtype)
            .double()
            .sort()
            .values.to(x.meta["val"].dtype)
        )
        return self.call(aten.bucketize.Tensor, x, steps, right=r.random() < 0.5)

    def exponent(self, x):
        r = self.random
        if not x.meta["val"].double().isfinite().all():
            raise Unspecified
        return r.choice(
            [
                lambda: self.call(aten.frexp.Tensor, x),
                lambda: self.call(aten.signbit.default, x),
                lambda: self.call(aten.exp2.default, self.call(aten.floor.default, x)),
                lambda: self.call(aten.pow.Scalar, 2, self.call(aten.round.default, x)),
                lambda: self.call(aten.ldexp.Tensor, x, self.call(aten.trunc.default, x)),
                lambda: self.call(aten.ceil.default, self.call(aten.log2.default, x)),
            ]
        )()

    def rearrange(self, x):
        r, dim = self.random, self.dim(x)
        return r.choice(
            [
                lambda: self.call(aten.unbind.int, x, dim),
                lambda: self.call(
                    aten.repeat.default, x, r.choices([1, 2, 3], k=x.meta["val"].dim())
                ),
                lambda: self.call(aten.transpose.int, x, dim, self.dim(x)),
                lambda: self.scatter(x, dim, r.choice([0, 1]), None, r.choice([1, 2])),
            ]
        )()

    def scatter(self, x, *where):
        part = self.unary(self.call(aten.slice.Tensor, x, *where))
        return self.call(
            aten.slice_scatter.default, x, self.cast(part, x.meta["val"].dtype), *where
        )

    def reinterpret(self, x):
        if x.meta["val"].is_floating_point() and x.meta["val"].float().isnan().any():
            raise Unspecified
        # A write could leave a NaN that is read as an integer, or a bool that is neither 0 nor 1.
        if self.mutates and x.meta["val"].dtype not in INTEGERS[:-1]:
            raise Unspecified
        dtypes = INTEGERS[:-1] + ([] if self.mutates else FLOATS + FP8)
        return self.call(aten.view.dtype, x, self.random.choice(dtypes))


def _broadcasts(a, b):
    return all(m == n or 1 in (m, n) for m, n in zip(reversed(a), reversed(b), strict=False))
