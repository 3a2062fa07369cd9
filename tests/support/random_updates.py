"""The ways in which a random graph writes in place, and draws."""

import torch
from random_choices import FLOATS, FP8, NUMBERS, Unspecified

aten = torch.ops.aten


class Updates:
    """A part of `RandomGraph`."""

    def draw(self, x):
        """Its result may go unused. Later ops avoid unsteady values, so it must be the same each
        time."""
        like = x.meta["val"]
        if like.dtype not in FLOATS:
            raise Unspecified
        return self.random.choice(
            [
                lambda: self.call(aten.rand_like.default, x),
                lambda: self.call(aten.randn_like.default, x),
                lambda: self.call(aten.randint_like.low_dtype, x, 1, 9),
                lambda: self.call(aten.randint_like.default, x, 2**16, dtype=torch.int32),
                lambda: self.call(aten.bernoulli_.float, self.call(aten.clone.default, x), 0.3),
                lambda: self.call(aten.bernoulli.default, self.call(aten.rand_like.default, x)),
                lambda: self.call(aten.uniform_.default, self.call(aten.clone.default, x), 1, 2),
            ]
        )()

    def alias_input(self, _x):
        """Another input with the memory of one that there is."""
        r, at = self.random, self.random.randrange(len(self.inputs))
        now = self.graph.find_nodes(op="placeholder")[at].meta["val"]
        take = r.choice(
            [lambda x: x[1:], lambda x: x[:-1], lambda x: x[0], lambda x: x.mT, lambda x: x[...]]
        )
        return self.given(take(now), take(self.inputs[at]))

    def window(self, x):
        """A view whose inverse is less plain than those of `view`."""
        r, dim, value = self.random, self.dim(x), x.meta["val"]
        size = r.choice([1, 2, 3, 32])
        return r.choice(
            [
                lambda: self.call(aten.unfold.default, x, dim, size, size + r.choice([0, 1])),
                lambda: self.call(aten.diagonal.default, x, r.choice([0, 1])),
                lambda: self.call(aten.transpose.int, x, dim, self.dim(x)),
                lambda: self.call(aten.narrow.default, x, dim, 1, value.shape[dim] - 1),
            ]
        )()

    def mutate(self, x):
        """Writes in place to a value or a view of it, which may be an input's memory."""
        r = self.random
        for _ in range(r.choice([0, 0, 1, 1, 2])):
            x = r.choice([self.view, self.view, self.window])(x)
        value, number, other = x.meta["val"], r.choice(NUMBERS), self.partner(x)
        if _overlaps_itself(value) or value.dtype in FP8:
            raise Unspecified
        if torch._C._is_alias_of(value, other.meta["val"]):
            other = self.call(aten.clone.default, other)
        if other.meta["val"].is_floating_point() and not value.is_floating_point():
            other = self.call(aten.gt.Scalar, other, 0)
        if torch.broadcast_shapes(value.shape, other.meta["val"].shape) != value.shape:
            raise Unspecified
        op, *args = r.choice(
            [
                (aten.add_.Tensor, other),
                (aten.mul_.Tensor, other),
                (aten.div_.Tensor, number),
                (aten.copy_.default, other),
                (aten.clamp_.default, None, number),
                (aten.fill_.Scalar, number),
                (aten.round_.default,),
                (aten.neg_.default,),
                (aten.zero_.default,),
                (aten.masked_fill_.Scalar, self.call(aten.gt.Scalar, other, 0), number),
            ]
        )
        return self.call(op, x, *args)

    def put(self, x):
        """Writes through a mask, or at indices that don't repeat, to a value or a view of it."""
        r = self.random
        if r.random() < 0.4:
            x = r.choice([self.view, self.window])(x)
        value, dim = x.meta["val"], self.dim(x)
        if _overlaps_itself(value) or value.dtype in FP8 or not value.numel():
            raise Unspecified
        dim, kind = dim % value.dim(), r.randrange(5)
        if kind == 0:
            mask = self.call(aten.gt.Scalar, self.new_input(list(value.shape[: dim + 1])), 0)
            return self.call(aten.index_put_.default, x, [mask], self.new_input([], value.dtype))
        order = torch.randperm(value.shape[dim], generator=self.generator)
        at = self.given(order[: r.choice([1, 3, 20, len(order)])].to(self.device))
        if r.random() < 0.5:
            rows = self.call(aten.index_select.default, x, dim, at)
            rows = self.cast(self.unary(rows), value.dtype)
        else:
            shape = [*value.shape[:dim], len(at.meta["val"]), *value.shape[dim + 1 :]]
            rows = self.new_input(shape, value.dtype)
        if kind == 1:
            return self.call(aten.index_copy_.default, x, dim, at, rows)
        indices = [None] * dim + [at]
        if kind == 2 and dim + 1 < value.dim():
            indices.append(self.indices(list(at.meta["val"].shape), value.shape[dim + 1]))
            rows = self.call(aten.select.int, rows, dim + 1, 0)
        op = aten.index_put.default if kind == 3 else aten.index_put_.default
        return self.call(op, x, indices, rows)

    def column_loop(self, x):
        """Each step takes a slice, and changes the later ones by what it finds there."""
        r, value, dim = self.random, x.meta["val"], self.dim(x)
        size = value.shape[dim]
        if _overlaps_itself(value) or value.dtype not in FLOATS or not 4 <= size <= 17:
            raise Unspecified
        if r.random() < 0.3:
            x = self.call(aten.clone.default, x)
        factor, skipped = self.new_input([size, size], value.dtype), r.choice([0, 1])
        shape = [-1 if n == dim % value.dim() else 1 for n in range(value.dim())]
        keeps_codes = r.random() < 0.5
        for step in range(r.choice([0, 0, 1]), size - r.choice([0, 0, 1])):
            column = self.call(aten.slice.Tensor, x, dim, step, step + 1)
            code = self.call(aten.round.default, column)
            error = self.call(aten.sub.Tensor, column, code)
            row = self.call(aten.select.int, factor, 0, step)
            row = self.call(aten.slice.Tensor, row, 0, step + skipped)
            change = self.call(aten.mul.Tensor, error, self.call(aten.view.default, row, shape))
            later = self.call(aten.slice.Tensor, x, dim, step + skipped)
            self.call(aten.sub_.Tensor, later, change)
            if keeps_codes:
                self.call(aten.copy_.default, column, code)
        return self.call(aten.neg.default, x)


def _overlaps_itself(x):
    return any(stride == 0 and size > 1 for size, stride in zip(x.shape, x.stride(), strict=True))
