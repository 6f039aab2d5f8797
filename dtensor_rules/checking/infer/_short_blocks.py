"""A rule with blocks also admits calls whose last block is short, so those are tried too."""

from collections.abc import Iterator
from dataclasses import dataclass

from dtensor_rules._errors import ShardingError
from dtensor_rules.checking.child._experiments import is_child
from dtensor_rules.checking.infer._draft import ELLIPSIS, Draft, factors_in
from dtensor_rules.checking.simulator._blocks import Blocks, with_short_block
from dtensor_rules.checking.simulator._experiment import Failure
from dtensor_rules.checking.simulator._harness import Harness


def _blocks(draft: Draft, factor: str) -> Blocks:
    found = {}
    for name, dims in draft.operands.items():
        for at, dim in enumerate(dims):
            if len(dim.parts) == 2 and dim.parts[0] == factor and isinstance(dim.parts[1], int):
                found[name] = at - len(dims) if ELLIPSIS in dims[:at] else at, dim.parts[1]
    return found


@dataclass(frozen=True)
class ShortBlockFailure:
    factor: str
    harness: Harness  # of the sample with the short block
    failure: Failure

    @property
    def is_refusal(self) -> bool:
        """The op's results do not fit the rule at such sizes, so a real call raises."""
        return isinstance(self.failure.error, ShardingError)


def short_block_failures(harness: Harness) -> Iterator[ShortBlockFailure]:
    draft = Draft.of(harness.options().rule.rule)
    # The sample does not show that the op takes such sizes.
    for factor in sorted(factors_in(draft.dims)) if is_child() else ():
        sample = with_short_block(harness.sample, _blocks(draft, factor))
        if sample is None or (short := harness.with_sample(sample)) is None:
            continue
        options = short.options()
        # Results that do not fit show on one rank, before a kernel can balk at its short shard.
        trials = [options.replicated(), *options.along(factor)[:2]]
        if (failure := short.first_failure(trials)) is not None:
            yield ShortBlockFailure(factor, short, failure)
