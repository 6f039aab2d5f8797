"""Random rules, each with a kernel that obeys it and is sensitive to every way of breaking it."""

import copy
import math
import random
from dataclasses import dataclass, field

import torch

NAMES = ("a", "b", "c")
START = 3
SIZES = (0, 1, 1, 2, 2, 3, 4, 4, 4, 5, 6, 7, 8, 8, 8, 10, 12)


@dataclass
class Pattern:
    # A dim is a list of parts. A part is a factor's name, or an int for a part that stays whole.
    dims: list
    combine: str = ""
    broadcast: set = field(default_factory=set)
    dropped: int = 0  # leading dims of the ellipsis that this operand lacks
    short: tuple | None = None  # a dim of blocks, and the elements that the last one lacks

    @property
    def parts(self):
        return [part for dim in self.dims for part in dim]


def _weights(count, like):
    return torch.arange(1, count + 1, dtype=like.dtype, device=like.device) / count


class OwnSum(torch.autograd.Function):
    """An all-reduce with a backward pass of its own, which expects a `term` or the `whole`."""

    @staticmethod
    def forward(ctx, values, shard, factor, expects):
        ctx.reduce = lambda tensor: shard.all_reduce(tensor, factor)
        ctx.expects = expects
        return ctx.reduce(values)

    @staticmethod
    def backward(ctx, grad):
        return ctx.reduce(grad) if ctx.expects == "term" else grad, None, None, None


class Case:
    """Its `kernel` is a product of its operands, reduced."""

    def __init__(self, seed):
        self.random = pick = random.Random(seed)
        self.ellipsis = [f"e{i}" for i in range(pick.choice((0, 0, 1, 2)))]
        self.factors = self.ellipsis + list("mnk"[: pick.randint(1, 3 - len(self.ellipsis) // 2)])
        self.sizes = {factor: pick.choice(SIZES) for factor in self.factors}
        self.named = named = self.factors[len(self.ellipsis) :]
        self.operands = {name: self._operand() for name in NAMES[: pick.randint(1, 3)]}
        self._bind_all_factors()
        # `a` has the dim (h g), and `b` has h alone, as grouped-query attention does.
        self.pair = named[:2] if len(named) > 1 and "b" in self.operands else []
        self.pair = self.pair if pick.random() < 0.4 else []
        if self.pair:
            self._make_pair()
        self.twins = (
            len(self.operands) < 3 and pick.random() < 0.15
        )  # the last operand is `a` again
        if self.twins:
            self.operands[NAMES[len(self.operands)]] = self.operands["a"]
        self.linear = []
        if pick.random() < 0.4:
            members = pick.sample(list(self.operands), pick.randint(1, len(self.operands)))
            self.linear = [members] if pick.random() < 0.5 else [[name] for name in members]
        self.zipped = pick.random() < 0.15
        self.offset = self._maybe(named, 0 if self.zipped else 0.4)
        self.sized = self._maybe(named, 0 if self.zipped else 0.3)
        self.collective = self._maybe(named, 0 if self.zipped else 0.25)
        self.results = [self._result() for _ in range(pick.choice((1, 1, 2)))]
        self.bias = self.out = None
        if len(self.results) == 1 and self.results[0].combine == "sum" and pick.random() < 0.6:
            self.bias = self.results[0]
        if not self.linear and not self.collective and pick.random() < 0.25:
            self.out = Pattern(self._dims(self._subset(0.85), whole=False))
        if self.pair and self.out:
            self._join_pair(self.out)
        self.in_list = pick.random() < 0.4  # the size and the offset are elements of `ints`
        self.like = self._maybe(list(self.operands), 0.25)
        self.keep = self._maybe(list(self.operands), 0.1)
        self.whole = self._maybe(named, 0.1)
        self.access = "" if self.twins else pick.choice(("",) * 6 + ("const", "scratch"))  # to `a`
        # Positions below this count for nothing, and a rank that has only those uses no operand.
        self.first_used = START + pick.randint(1, 6) if self.offset and pick.random() < 0.6 else 0
        self.memory = pick.choice(("dense", "dense", "transposed", "sliced"))  # of the results
        # A further result: the random numbers that the product is scaled by, or a view of `a`.
        self.extra = "" if self.linear else pick.choice(("",) * 4 + ("random", "view"))
        if self.extra == "view" and self.access == "scratch":
            self.extra = ""
        self.noise = None  # stands in for the draws
        # `a` stays a DTensor, and nothing writes to a plain tensor.
        others = [name for name in self.tensors if name not in ("a", "out")]
        self.plain = self._maybe(others, 0.3) if others and not self.twins else None
        self.backward = self._maybe(("term", "whole"), 0.6) if self.collective else None
        if self.backward:  # its collectives are its own, so no rank may skip them
            self.first_used = 0
        # With the whole gradient, each rank would count what joins a result after the reduction.
        if self.backward == "whole" and (self.bias or self.extra == "view"):
            self.backward = "term"
        self._shorten_last_block()
        # The problems of a call. Under zip they differ in their sizes, and `b` may serve them all.
        self.shares_b = (
            self.zipped and "b" in self.operands and not self.twins and pick.random() < 0.4
        )
        fixed = {*self.operands["b"].parts} & {*self.sizes} if self.shares_b else ()
        self.elements = [self]
        for _ in range(pick.randint(0, 2) if self.zipped else 0):
            self.elements.append(other := copy.copy(self))
            other.sizes = {
                factor: pick.choice(SIZES) or size or 1 for factor, size in self.sizes.items()
            }
            other.sizes |= {factor: self.sizes[factor] for factor in fixed}
        # The last element lies on a mesh of its own.
        self.two_meshes = (
            len(self.elements) > 1 and not self.shares_b and self.extra != "random"
        ) and pick.random() < 0.6

    def _maybe(self, options, chance):
        return self.random.choice(options) if self.random.random() < chance else None

    def _subset(self, chance):
        kept = [factor for factor in self.named if self.random.random() < chance]
        self.random.shuffle(kept)
        return (self.ellipsis if self.random.random() < chance else []) + kept

    def _dims(self, factors, whole=True):
        pick = self.random
        dims = [[factor] for factor in factors]
        for dim in dims:
            if whole and dim[0] in self.named and pick.random() < 0.3:
                dim.insert(pick.randint(0, 1), pick.choice((2, 3, 4)))
        if whole and pick.random() < 0.3:
            first = sum(factor in self.ellipsis for factor in factors)
            dims.insert(pick.randint(first, len(dims)), [pick.choice((1, 2, 4, 5))])
        return dims

    def _operand(self):
        pattern = Pattern(self._dims(self._subset(0.7)))
        lone = [dim[0] for dim in pattern.dims if len(dim) == 1 and dim[0] in self.sizes]
        pattern.broadcast = {factor for factor in lone if self.random.random() < 0.1}
        if self.ellipsis and self.ellipsis[0] in lone and self.random.random() < 0.2:
            pattern.dropped = 1
        return pattern

    def _bind_all_factors(self):
        first = self.operands["a"]
        first.broadcast, first.dropped = set(), 0
        if self.ellipsis and self.ellipsis[0] not in first.parts:
            first.dims[:0] = [[factor] for factor in self.ellipsis]
        for factor in self.named:
            if not any(factor in set(p.parts) - p.broadcast for p in self.operands.values()):
                first.dims.append([factor])

    def _join_pair(self, pattern):
        """Turns the dim of g into (h g), which then holds the only h."""
        h, g = self.pair
        if g in pattern.parts:
            pattern.dims = [self.pair if g in dim else dim for dim in pattern.dims if h not in dim]
            pattern.broadcast -= {h, g}

    def _make_pair(self):
        h, g = self.pair
        self.sizes |= {
            h: self.random.choice((1, 2, 2, 2, 2, 3, 4)),
            g: self.random.choice((2, 3, 4, 4)),
        }
        for name, factor in (("a", g), ("b", h)):
            pattern = self.operands[name]
            pattern.dims = [dim for dim in pattern.dims if not {h, g} & {*dim}] + [[factor]]
            pattern.broadcast -= {h, g}
        for pattern in self.operands.values():
            self._join_pair(pattern)

    def _shorten_last_block(self):
        """In `a`, and in proportion in the results."""
        a = self.operands["a"]
        blocks = [dim for dim in a.dims if self._is_blocks(dim) and self.sizes[dim[0]] > 0]
        if not blocks or self.random.random() < 0.4:
            return
        factor, block = blocks[0]
        starts = [dim for p in self.results for dim in p.dims if dim[0] == factor and len(dim) > 1]
        if all(map(self._is_blocks, starts)):
            a.short = blocks[0], self.random.choice((1, 1, block - 1))
            for pattern in self.results:
                for dim in (dim for dim in pattern.dims if dim in starts):
                    pattern.short = dim, a.short[1] * dim[1] // block

    def _is_blocks(self, dim):
        return len(dim) == 2 and isinstance(dim[1], int) and self._text(Pattern([dim]))[-3] != "_"

    def _result(self):
        kept = self._subset(0.7)
        if self.pair and self.pair[1] in kept and self.pair[0] not in kept:
            kept.append(self.pair[0])
        lacking = [factor for factor in self.factors if factor not in kept]
        words = ["sum", "sum", "mean"]
        if not self.linear and not self.collective:
            words += ["max", "min"]
        if any(self.sizes[factor] == 0 for factor in lacking) or self.collective:
            words = ["sum"]
        dims = self._dims(kept)
        pairs = [i for i in range(len(dims) - 1) if {*dims[i], *dims[i + 1]} <= set(self.named)]
        if pairs and self.random.random() < 0.3:
            dims[pairs[0]] += dims.pop(pairs[0] + 1)
        pattern = Pattern(dims, self.random.choice(words) if lacking else "")
        merged = any(len({*dim} & {*self.named}) > 1 for dim in dims)
        if self.pair and not merged and self.random.random() < 0.9:
            self._join_pair(pattern)
        return pattern

    def _text(self, pattern):
        words = []
        for dim in pattern.dims:
            if dim[0] in self.ellipsis:
                words += ["..."] if dim[0] == self.ellipsis[0] else []
            elif len(dim) == 1:
                words.append(dim[0] if dim[0] in self.named else "_")
            else:
                free = dim[0] == self.sized and self.sizes[self.sized] > 0 and dim[1] == 2
                words.append(f"({dim[0]} {'_' if free else dim[1]})")
        return f"[{' '.join(words)}]"

    @property
    def tensors(self):
        extra = {"bias": self.bias, "out": self.out}
        return self.operands | {name: p for name, p in extra.items() if p is not None}

    @property
    def rule(self):
        # The bias has the result's dims, and nothing tells the factors apart in a merged one.
        operands = ", ".join(name + self._text(p) for name, p in self.tensors.items())
        results = [p.combine + self._text(p) for p in self.results]
        if self.extra == "random":
            results.append(self._text(Pattern([[factor] for factor in self.factors])))
        elif self.extra == "view":
            results.append("same" + self._text(self.operands["a"]))
        text = f"{operands} -> {', '.join(results)}"
        groups, start = ("ints[0]", "ints[-1]") if self.in_list else ("groups", "start")
        clauses = {
            "linear " + ", ".join(map("+".join, self.linear)): self.linear,
            "once bias": self.bias,
            f"{groups} = size({self.sized})": self.sized,
            f"{start} += offset({self.offset})": self.offset,
            f"collective {self.collective}": self.collective,
            f"like {self.like}": self.like,
            f"keep {self.keep}": self.keep,
            f"whole {self.whole}": self.whole,
            f"{self.access} a": self.access,
            "random": self.extra == "random",
            f"plain {self.plain}": self.plain,
            f"backward {self.backward}": self.backward,
            "zip": self.zipped,
        }
        return "; ".join([text, *(clause for clause, used in clauses.items() if used)])

    @property
    def numbers(self):
        groups = self.sizes.get(self.sized, 0)
        return groups, START, [groups, 7, START]

    def shape(self, pattern):
        sizes = self.sizes | dict.fromkeys(pattern.broadcast, 1)
        shape = [math.prod(sizes.get(part, part) for part in dim) for dim in pattern.dims]
        if pattern.short:
            shape[pattern.dims.index(pattern.short[0])] -= pattern.short[1]
        return shape[pattern.dropped :]

    def _align(self, tensor, pattern, linear, heads):
        """Folds the whole parts away, by position, and orders the dims as `factors`."""
        tensor = tensor[(None,) * pattern.dropped]
        if pattern.short:
            at, block = pattern.dims.index(pattern.short[0]), pattern.short[0][1]
            padding = (0, -tensor.shape[at] % block)
            tensor = torch.nn.functional.pad(tensor.movedim(at, -1), padding).movedim(-1, at)
        shape = []
        for dim, size in zip(pattern.dims, tensor.shape, strict=True):
            dim = [heads, dim[1]] if dim == self.pair else dim
            fixed = math.prod(part for part in dim if isinstance(part, int))
            shape += [part if isinstance(part, int) else size // fixed for part in dim]
        tensor, parts = tensor.reshape(shape), pattern.parts
        for i in reversed(range(len(parts))):
            if isinstance(parts[i], int):
                tensor = tensor.movedim(i, -1)
                tensor = (tensor * _weights(parts.pop(i), tensor)).sum(-1)
                tensor = tensor if linear else tensor.sin()
        order = [parts.index(factor) for factor in self.factors if factor in parts]
        index = tuple(slice(None) if factor in parts else None for factor in self.factors)
        return tensor.permute(order)[index] if linear else tensor.permute(order)[index].cos() + 2

    def _all_reduce(self, shard, values, expects):
        if self.backward:
            return OwnSum.apply(values, shard, self.collective, expects)
        return shard.all_reduce(values, self.collective)

    def _spell_out(self, values, pattern, shard, ends_short=False):
        """Reduces over the factors that `pattern` lacks, and gives the rest its dims."""
        kept = [factor for factor in self.factors if factor in pattern.parts]
        lacking = [i for i, factor in enumerate(self.factors) if factor not in kept]
        if lacking:
            reduce = {"mean": torch.mean, "max": torch.amax, "min": torch.amin}
            values = reduce.get(pattern.combine, torch.sum)(values, lacking)
        if shard is not None and self.collective not in kept:
            values = self._all_reduce(shard, values, self.backward)
        values = values.permute([kept.index(part) for part in pattern.parts if part in kept])
        for i, part in enumerate(pattern.parts):
            if isinstance(part, int):
                values = (values[..., None] * _weights(part, values)).movedim(-1, i)
        sizes = iter(values.shape)
        values = values.reshape([math.prod(next(sizes) for _ in dim) for dim in pattern.dims])
        if pattern.short and ends_short:
            at = pattern.dims.index(pattern.short[0])
            values = values.narrow(at, 0, values.shape[at] - pattern.short[1])
        return values

    def _lay_out(self, result):
        if self.memory == "transposed" and result.ndim > 1:
            return result.transpose(0, -1).contiguous().transpose(0, -1)
        if self.memory == "sliced" and result.ndim > 0:
            return torch.cat([result, result], -1)[..., result.shape[-1] :]
        return result

    def kernel(self, a, b, c, bias, out, groups, start, ints, flag):
        if not self.zipped:
            return self._compute(a, b, c, bias, out, groups, start, ints, flag)
        b = [b] * len(a) if self.shares_b else b
        columns = [[] for _ in range(len(self.results) + bool(self.extra))]
        for i, element in enumerate(self.elements):
            tensors = [given[i] if given else None for given in (a, b, c, bias, out)]
            results = element._compute(*tensors, groups, start, ints, flag)
            for column, result in zip(
                columns, results if len(columns) > 1 else [results], strict=True
            ):
                column.append(result)
        return columns[0] if len(columns) == 1 else tuple(columns)

    def _compute(self, a, b, c, bias, out, groups, start, ints, flag, shard=None):
        if self.in_list:
            groups, start = ints[0], ints[2]
        given = {"a": a.clone() if self.access == "scratch" else a, "b": b, "c": c}
        if self.access == "scratch":
            a.detach().fill_(torch.nan)
        members = {name for group in self.linear for name in group}
        heads = b.shape[-1] if self.pair else None
        terms = {n: self._align(given[n], p, n in members, heads) for n, p in self.operands.items()}
        first = self.operands["a"]
        ends_short = first.short and a.shape[first.dims.index(first.short[0])] % first.short[0][1]
        values = -2 if flag else 1
        for group in self.linear:
            values = values * sum([terms.pop(name) for name in group])
        for term in terms.values():
            values = values * term
        if self.sized:
            assert groups == values.shape[self.factors.index(self.sized)]
        if self.whole:
            assert self.sizes[self.whole] == values.shape[self.factors.index(self.whole)]
        if self.extra == "random":
            noise = torch.rand(values.shape, dtype=a.dtype, device=a.device)
            noise = noise if self.noise is None else self.noise
            values = values * noise
        if self.offset:
            dim = self.factors.index(self.offset)
            positions = torch.arange(values.shape[dim], dtype=a.dtype, device=a.device) + start
            weights = (positions.sin() + 2) * (positions >= self.first_used)
            idle = start + values.shape[dim] <= self.first_used < START + self.sizes[self.offset]
            values = (values.movedim(dim, -1) * weights).movedim(-1, dim)
            values = values.new_zeros(values.shape) if idle else values
        if self.collective:
            total = values.sum(self.factors.index(self.collective), keepdim=True)
            values = values + (total if shard is None else self._all_reduce(shard, total, "term"))
        results = [
            self._lay_out(self._spell_out(values, p, shard, ends_short)) for p in self.results
        ]
        if bias is not None:
            results[0] = results[0] + bias
        if out is not None:
            out.add_(self._spell_out(values, self.out, None))
        if self.extra:
            results.append(noise if self.extra == "random" else a.view_as(a))
        return results[0] if len(results) == 1 else tuple(results)

    def collective_kernel(self, shard, *args):
        return self._compute(*args[:9], shard=shard)
