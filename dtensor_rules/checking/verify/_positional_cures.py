"""Words the cure for a factor that needs a halo, a carry, bounds or indices, or has wrong ones."""

import itertools
from collections.abc import Callable, Iterator

from dtensor_rules.checking.child._experiments import is_child
from dtensor_rules.checking.infer._draft import Draft, dims_text
from dtensor_rules.checking.infer._positional import Proposals, carry_along, halos_along
from dtensor_rules.checking.simulator._experiment import Failure
from dtensor_rules.checking.simulator._harness import Harness
from dtensor_rules.checking.simulator._positions import varied_positions
from dtensor_rules.checking.simulator._trials import LINEAR


def _edit(new: str, old: list[str]) -> str:
    return f"write `{new}` in place of `{'; '.join(old)}`" if old else f"add `{new}`"


def _about_halo(draft: Draft, edited: Draft, factor: str) -> Iterator[str]:
    old = halos_along(draft, factor)
    for halo in halos_along(edited, factor):
        if halo.string not in draft.clauses:
            fault = "Positions read their neighbours"
            if old:
                sides = [[width != "0" for width in it.group(2, 3)] for it in (old[0], halo)]
                swapped = sides[0] == sides[1][::-1] != sides[1]
                fault = "The halo is on the wrong side" if swapped else "The halo is too narrow"
            reads = f"each position of {factor} reads {halo[2]} before it and {halo[3]} after it"
            yield f"{fault}: {reads}, so {_edit(halo.string, [it.string for it in old])}."


def _about_carry(draft: Draft, edited: Draft, factor: str) -> Iterator[str]:
    old, new = carry_along(draft, factor), carry_along(edited, factor)
    if new and not old:
        lasts = ", ".join(
            f"`last{dims_text(dims)}`" for word, dims in edited.results if word == "last"
        )
        yield f"A state goes along {factor}: write {lasts} for its result, and add `{new}`."
    elif old and new and old != new:
        yield f"The state's rows are not those of the segments: {_edit(new, [old])}."
    for clause in draft.clauses if old else ():
        if clause.startswith(LINEAR) and clause not in edited.clauses:
            names = clause.removeprefix(LINEAR)
            yield (
                f"The recurrence is not linear in {names}, with one map for all columns: remove "
                f"{names} from the `linear` clause, and the ranks run in turn."
            )


def _about_positions(draft: Draft, edited: Draft, factor: str) -> Iterator[str]:
    for clause in edited.clauses:
        name, _, rest = clause.partition(" = ")
        old = [it for it in draft.clauses if it.startswith(f"{name} = ")]
        if clause in draft.clauses or not rest:
            continue
        if rest.startswith("bounds"):
            fault = "go with another part of" if old else "are global positions along"
        else:
            fault = (
                "get a value that the kernel does not skip, along" if old else "are global along"
            )
        kind = "bounds" if rest.startswith("bounds") else "indices"
        yield f"The {kind} in {name} {fault} {factor}: {_edit(clause, old)}."


def _advice(harness: Harness, proposals: Proposals, draft: Draft, failure: Failure) -> str:
    factor, rule = failure.trial.choices[-1], harness.options().rule
    clauses = {mention.clause for mention in rule.positions if mention.factor == factor}
    if any(reach.wraps for reach in proposals.reaches.values()):
        return (
            f"The window wraps around: one end of {factor} reads the other, and a halo has nothing "
            f"beyond the ends. Add `whole {factor}`, pad before the call, or fetch the other end "
            "with shard.shift in a collective function."
        )
    size, sample = harness.options().sizes[factor], harness.sample
    bounds = varied_positions(harness.options(), factor, ()).get("bounds", ())
    for name, tensor in zip(sample.names, sample.tensors, strict=True):
        if name in bounds and bool((tensor > size).any()):
            return (
                f"Bounds count in steps of {factor}, which has {size}, but {name} reaches "
                f"{int(tensor.max())}. If {factor} stands for blocks, write it alone in its dim."
            )
    if "index" in clauses:
        return (
            f"Each rank gets the id after `else` for all of {factor} that is not its own, and may "
            "get no other. The kernel must add nothing for that id."
        )
    if "bounds" in clauses and carry_along(draft, factor):
        return (
            "Clamped bounds do not tell a segment that goes on from one that begins. Give the "
            "state a row for each segment, and return the row of an empty segment unchanged."
        )
    if "bounds" in clauses and (failure.error is not None or failure.crashes):
        return "Each rank gets all the bounds, so the kernel must accept segments that are empty."
    return ""


def positional_cure(
    harness: Harness, draft: Draft, failure: Failure, mends: Callable[[Draft, str], bool]
) -> str:
    """Nothing if no such clause is at fault."""
    factor = failure.trial.choices[-1]
    if not factor.isidentifier() or not is_child():
        return ""
    proposals = Proposals(harness, draft, factor, harness.options().sizes[factor])
    indices = (edited for *_, edited in proposals.indices())
    tried = {frozenset(draft.clauses)}
    for edited in itertools.chain(
        proposals.segments(), proposals.carries(), indices, proposals.halos()
    ):
        if frozenset(edited.clauses) not in tried and mends(edited, factor):
            parts = (_about_halo, _about_carry, _about_positions)
            return "\n".join(text for part in parts for text in part(draft, edited, factor))
        tried.add(frozenset(edited.clauses))
    return _advice(harness, proposals, draft, failure)
