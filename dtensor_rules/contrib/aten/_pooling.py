"""Pooling and resampling treat each plane on its own, so batch and channels split."""

from dtensor_rules.contrib.aten._dims import blanks
from dtensor_rules.contrib.aten._offer import offer

for _n in (2, 3):
    _X = f"[... {blanks(_n)}]"
    offer(f"avg_pool{_n}d _adaptive_avg_pool{_n}d", f"self{_X} -> {_X}")
    offer(
        f"avg_pool{_n}d_backward _adaptive_avg_pool{_n}d_backward",
        f"grad_output{_X}, self{_X} -> {_X}; linear grad_output",
    )
    offer(f"max_pool{_n}d_with_indices adaptive_max_pool{_n}d", f"self{_X} -> {_X}, {_X}")
    offer(
        f"max_pool{_n}d_with_indices_backward adaptive_max_pool{_n}d_backward "
        f"fractional_max_pool{_n}d_backward",
        f"grad_output{_X}, self{_X}, indices{_X} -> {_X}; linear grad_output",
    )
    offer(f"max_unpool{_n}d", f"self{_X}, indices{_X} -> {_X}; linear self")
