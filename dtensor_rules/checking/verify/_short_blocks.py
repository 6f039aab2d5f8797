"""A rule with blocks also admits calls whose last block is short, so those are tried too."""

from collections.abc import Iterator

from dtensor_rules._errors import ShardingError
from dtensor_rules.checking.child._experiments import is_child
from dtensor_rules.checking.infer._draft import ELLIPSIS, Draft, factors_in
from dtensor_rules.checking.simulator._blocks import Blocks, with_short_block
from dtensor_rules.checking.simulator._harness import Harness
from dtensor_rules.checking.simulator._violation import violation


def _blocks(draft: Draft, factor: str) -> Blocks:
    found = {}
    for name, dims in draft.operands.items():
        for at, dim in enumerate(dims):
            if len(dim.parts) == 2 and dim.parts[0] == factor and isinstance(dim.parts[1], int):
                found[name] = at - len(dims) if ELLIPSIS in dims[:at] else at, dim.parts[1]
    return found


def check_short_blocks(harness: Harness) -> Iterator[str]:
    """Raises RuleViolation for wrong values, and yields what real calls would be refused for."""
    draft = Draft.of(harness.options().rule.rule)
    # The sample does not show that the op takes such sizes.
    for factor in sorted(factors_in(draft.dims)) if is_child() else ():
        sample = with_short_block(harness.sample, _blocks(draft, factor))
        if sample is None or (short := harness.with_sample(sample)) is None:
            continue
        failure = short.first_failure(short.options().along(factor)[:2])
        if failure is not None and isinstance(failure.error, ShardingError):
            yield f"a short last block of {factor}, as the op's results then do not fit the rule"
        elif failure is not None:
            cure = (
                f"It is right for whole blocks. If the last may be short, add `whole {factor}`, or "
                "make the kernel count its blocks from the start. Otherwise let it refuse that."
            )
            raise violation(short, failure, cure, ", with a short last block")
