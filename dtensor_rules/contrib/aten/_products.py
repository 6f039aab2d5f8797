"""Products, distances and factorisations."""

from collections.abc import Sequence

from dtensor_rules.contrib.aten._dims import Facts, blanks, listed, whole
from dtensor_rules.contrib.aten._offer import offer


def _addbmm(self: Facts) -> str:
    added = listed(["m", "n"][max(2 - self.ndim, 0) :])
    return f"self{added}, batch1[b m k], batch2[b k n] -> sum[m n]; once self"


offer("addbmm addbmm_", _addbmm)
offer("addr_", "self[m n], vec1[m], vec2[n] -> [m n]")


def _trilinear(
    i1: Facts,
    expand1: Sequence[int],
    expand2: Sequence[int],
    expand3: Sequence[int],
    sumdim: Sequence[int],
) -> str:
    """It is an einsum: each list names the dims that one tensor lacks."""
    count = i1.ndim + len(expand1)
    *lacked, summed = ({dim % count for dim in it} for it in (expand1, expand2, expand3, sumdim))
    names = ["_" if all(dim in it for it in lacked) else f"d{dim}" for dim in range(count)]
    a, b, c, result = (
        listed([name for dim, name in enumerate(names) if dim not in absent])
        for absent in (*lacked, summed)
    )
    return f"i1{a}, i2{b}, i3{c} -> sum{result}; linear i1, i2, i3"


offer("_trilinear", _trilinear)

offer("_cdist_forward", "x1[... p _], x2[... r _] -> [... p r]")


def _cdist_backward(x1: Facts, cdist: Facts) -> str:
    if 0 in cdist.shape or 0 in x1.shape:  # the kernel then does not broadcast its result
        return f"x1{whole(x1)} -> {whole(x1)}"
    # Not all versions of torch give the first argument one name.
    return "_0[... p r], x1[... p m], x2[... r m], cdist[... p r] -> sum[... p m]; linear _0"


offer("_cdist_backward", _cdist_backward)
offer("_pdist_forward", "self[_ _] -> [_]")
offer("_pdist_backward", "_0[_], self[_ m] -> [_ m]; linear _0")


def _affine_grid(size: Sequence[int]) -> str:
    # Its backward makes a plain tensor. With a halo, even of no width, that runs on the shards.
    grid = f"[n {blanks(len(size) - 1)}]"
    return f"theta[n _ _] -> {grid}; linear theta; size[0] = size(n); halo n(0, 0)"


offer("affine_grid_generator", _affine_grid)
offer("linalg_matrix_sqrth", "self[... _ _] -> [... _ _]")
offer("linalg_polar", "A[... _ _] -> [... _ _], [... _ _]")
