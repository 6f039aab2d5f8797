"""Random rules with halo, carry, bounds and index, each with a kernel that breaks if one is off."""

import random

import torch

FACTORS = "bstd"  # batch, sequence, a second dim that may have a halo, and columns
TENSORS = ("x", "y", "h", "w", "cu", "cu_x", "ids", "out")
ROWS = 2  # of the state, which the recurrence mixes


def _weights(count, like):
    return torch.arange(1, count + 1, dtype=like.dtype, device=like.device) / count


class SequenceCase:
    """The kernel weighs a window of `x`, scales that by `y` and by experts, and scans it."""

    def __init__(self, seed):
        self.random = pick = random.Random(seed)
        self.sizes = {factor: pick.choice((1, 2, 2, 3, 4)) for factor in "bde"}
        self.sizes |= {
            "s": pick.choice((1, 2, 3, 5, 7, 8, 8, 9, 11, 12)),
            "t": pick.choice((1, 4, 5)),
        }
        self.carry = pick.choice(("", "", "", "in turn", "at once", "at once", "elementwise"))
        self.halos = {
            factor: self._widths() for factor, p in (("s", 0.6), ("t", 0.25)) if self._odds(p)
        }
        self.of = "s" in self.halos and (bool(self.carry) or self._odds(0.4))
        self.block = pick.choice((1, 1, 2))  # elements of `x` for each step of `s`
        self.short = self.block > 1 and not self.of and self._odds(0.3)
        self.offset = self.of or self._odds(0.3)
        self.bounds = None
        if self._odds(0.5):
            inner = (pick.randint(0, self.sizes["s"]) for _ in range(pick.randint(0, 3)))
            self.bounds = [0, *sorted(inner), self.sizes["s"]]
        self.per = self.carry and self.bounds and self._odds(0.6)
        others = self.carry or self.halos or self.bounds
        self.indexed = pick.choice("eeebs") if self._odds(0.4) or not others else None
        self.other = pick.choice(("size", "-1"))
        self.has_state = self.carry and self._odds(0.6)
        self.flag = self.carry and self._odds(0.4)
        self.linear = self.carry in ("at once", "elementwise") or (
            not self.carry and self._odds(0.3)
        )
        self.out = not self.linear and self.indexed != "e" and self._odds(0.15)
        self.orders = {name: pick.sample(FACTORS, 4) for name in ("x", "result", "h")}
        trimmed = {*self.halos} - ({"s"} if self.of else set())
        self.reduced = [
            f for f in FACTORS if f not in trimmed and not self.out and self._odds(0.12)
        ]
        averaged = self.reduced and self.indexed != "e" and not self.short and self._odds(0.3)
        self.combine = "mean" if averaged else "sum"
        self.plain = [name for name in ("y", "w", "cu", "cu_x", "ids") if self._odds(0.3)]
        self.like = pick.choice("xy") if self._odds(0.2) else None

    def _odds(self, chance):
        return self.random.random() < chance

    def _widths(self):
        return [self.random.choice((0, 0, 1, 2, 3, 5, "all")) for _ in range(2)]

    @property
    def dims(self):
        """By operand. The state has a row for each segment, and then the rows that are mixed."""
        mixed = ["_"] * (self.carry != "elementwise")
        dims = {
            "x": [
                f"(s {self.block})" if f == "s" and self.block > 1 else f for f in self.orders["x"]
            ],
            "y": ["s", "b", *"d" * (self.carry == "elementwise")],
            "h": ["_"] * bool(self.bounds) + mixed + self.orders["h"][:],
            "w": ["e"],
            "out": self.orders["result"],
        }
        dims["h"].remove("s")
        used = {"h": self.carry, "w": self.indexed == "e", "out": self.out}
        return {name: own for name, own in dims.items() if used.get(name, True)}

    @property
    def rule(self):
        dims = {name: f"[{' '.join(own)}]" for name, own in self.dims.items()}
        kept = " ".join(f for f in self.orders["result"] if f not in self.reduced)
        results = [f"{self.combine}[{kept}]", *[f"last{dims.get('h')}"] * bool(self.carry)]
        of_x = " of x" * self.of
        options = " per cu" * bool(self.per) + " last if flag" * bool(self.flag)
        clauses = {
            **{f"halo {f}({a}, {b}){of_x * (f == 's')}": True for f, (a, b) in self.halos.items()},
            f"carry h along s{options}": self.carry,
            f"cu = bounds(s); cu_x = bounds(s{of_x})": self.bounds,
            f"start += offset(s); x_start += offset(s{of_x})": self.offset,
            f"ids = index({self.indexed}) else {self.other}": self.indexed,
            "linear x" + "+h" * bool(self.carry): self.linear,
            f"plain {', '.join(self.plain)}": self.plain,
            f"like {self.like}": self.like,
        }
        operands = ", ".join(name + own for name, own in dims.items())
        head = f"{operands} -> {', '.join(results)}"
        return "; ".join([head, *(clause for clause, used in clauses.items() if used)])

    def tensors(self, draw):
        """`draw` takes a shape and gives floats."""
        length = self.sizes["s"] * self.block - self.short
        sizes = self.sizes | {f"(s {self.block})": length, "_": ROWS}
        shapes = {name: [sizes[dim] for dim in own] for name, own in self.dims.items()}
        if self.carry and self.bounds:
            shapes["h"][0] = len(self.bounds) - 1
        made = {
            name: draw(shape) for name, shape in shapes.items() if name != "h" or self.has_state
        }
        if self.bounds:
            made["cu"] = made["cu_x"] = torch.tensor(self.bounds, dtype=torch.int32)
        if self.indexed:
            size = self.sizes[self.indexed]
            names = [*range(size)] * 2 + [size if self.other == "size" else -1]
            names = names[:1] if self._odds(0.2) else names
            made["ids"] = torch.tensor(self.random.choices(names, k=5))
        return made

    def _window(self, factor, readers, read, like):
        """A weight for each pair of positions."""
        before, after = (1 << 20 if w == "all" else w for w in self.halos.get(factor, (0, 0)))
        back = (readers[:, None] - read).to(like.dtype)
        return (back.cos() + 2) / 3 * ((back <= before) & (back >= -after))

    def _scan(self, u, y, h, segments):
        """`u` is [b s t d], and the state here [segments rows b t d]."""
        order = [f for f in self.orders["h"] if f != "s"]
        rows = 1 if self.carry == "elementwise" else ROWS
        table = u.new_zeros(segments.shape[1], rows, *u[:, 0].shape)
        if h is not None:
            h = h if self.bounds else h[None]
            h = h[:, None] if self.carry == "elementwise" else h
            table = h.permute(0, 1, *(2 + order.index(f) for f in "btd"))
        outputs, weights = [], _weights(rows, u).view(-1, 1, 1, 1)
        for step, gate, segment in zip(u.unbind(1), y.sigmoid(), segments, strict=True):
            chosen = segment.view(-1, 1, 1, 1, 1)
            state = (table * chosen).sum(0)
            state = gate[:, None] * (state * 0.7 + state.flip(0) * 0.3 * weights) + weights * step
            state = state.tanh() if self.carry == "in turn" else state
            table = table.where(~chosen, state)
            outputs.append((state * weights).sum(0))
        table = table.permute(0, 1, *(2 + "btd".index(f) for f in order))
        table = table[:, 0] if self.carry == "elementwise" else table
        return torch.stack(outputs, 1), (table if self.bounds else table[0]).contiguous()

    def kernel(self, x, y, h, w, cu, cu_x, ids, out, start, x_start, flag):
        x = x.permute([self.orders["x"].index(f) for f in FACTORS])
        x = torch.nn.functional.pad(x, (0, 0, 0, 0, 0, -x.shape[1] % self.block))
        x = torch.einsum("bsktd,k->bstd", x.unflatten(1, (-1, self.block)), _weights(self.block, x))
        x = x if self.linear else x.sin()
        y = y if self.carry == "elementwise" else y[..., None]
        own, read, across = (torch.arange(n, device=x.device) for n in (len(y), *x.shape[1:3]))
        window = self._window("s", own + start, read + x_start, x)
        segments = torch.ones_like(own, dtype=torch.bool)[:, None]
        if self.bounds:
            segments, others = (
                (at[:, None] >= c[:-1]) & (at[:, None] < c[1:])
                for at, c in ((own, cu), (read, cu_x))
            )
            window = window * (segments[:, None] & others).any(-1)
        u = torch.einsum("sr,tq,brqd->bstd", window, self._window("t", across, across, x), x)
        u = u * (y.cos() + 2).transpose(0, 1)[:, :, None]
        u = u * ((own + start) % 3 + 1)[:, None, None] if self.offset else u
        if self.indexed:
            size = len(w) if self.indexed == "e" else u.shape[FACTORS.index(self.indexed)]
            hits = (
                _weights(len(ids), x)
                @ torch.eye(size + 1, size, dtype=x.dtype, device=x.device)[ids]
            )
            by_factor = {"b": (-1, 1, 1, 1), "s": (-1, 1, 1)}
            u = u * (
                hits @ w.cos() if self.indexed == "e" else 1 + hits.view(by_factor[self.indexed])
            )
        u, last = self._scan(u, y, h, segments) if self.carry else (u, None)
        u = u.permute([FACTORS.index(f) for f in self.orders["result"]])
        if self.out:
            out.add_(u)
        if self.reduced:
            u = getattr(u, self.combine)([self.orders["result"].index(f) for f in self.reduced])
        u = u.contiguous()
        return (u, last if flag or not self.flag else None) if self.carry else u
