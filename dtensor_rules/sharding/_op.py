"""Runs a dispatcher op on DTensors. Autograd has been there already; the schema says the rest."""

from typing import Any

import torch

from dtensor_rules._compat import dtensor, operators
from dtensor_rules._compat.operators import OpOverload
from dtensor_rules._compat.tracing import hidden_from_dynamo
from dtensor_rules._errors import RuleError, ShardingError
from dtensor_rules.sharding import _absent, _operands, _signature
from dtensor_rules.sharding._callee import Callee, Collective
from dtensor_rules.sharding._moves import carry_out
from dtensor_rules.sharding._operands import NOT_IN_LIST, Args, Kwargs
from dtensor_rules.sharding._route import Route, shard_of
from dtensor_rules.sharding._rule import RuleLike
from dtensor_rules.sharding._signature import Signature


def refuse_random(op: OpOverload, signature: Signature) -> None:
    generators = any(p.type_text == "Generator" for p in signature.parameters.values())
    if generators or torch.Tag.nondeterministic_seeded in op.tags:
        raise RuleError(
            f"{signature.name} is a random op, so no rule can make it match one process: equal "
            "seeds would repeat values in every shard, and unequal seeds would make replicas "
            "differ. Draw the random numbers as a DTensor, and pass them to an op that is not "
            "tagged as random."
        )


class OpCallee(Callee):
    def __init__(self, op: OpOverload, rule: RuleLike, collective: Collective | None) -> None:
        signature = _signature.of_op(op)
        refuse_random(op, signature)
        super().__init__(operators.bare_call(op), signature, rule, collective)
        self.op = op
        self._returns = signature.returns or ()

    def execute(self, route: Route, args: Args, kwargs: Kwargs) -> Any:
        if not route.ranks.inside:
            return self._finish(route, self._shapes_only(route, args, kwargs), args, kwargs)
        tensors = route.tensors(args, kwargs)
        shards = route.move_all(tensors, lambda i, tensor: route.move(i, shard_of(tensor)))
        results, _ = self.invoke(route, shards, args, kwargs)
        for i, moves in route.moves_back.items():
            shard_of(tensors[i]).copy_(carry_out(shards[i], moves, route.ranks))
        return self._finish(route, results, args, kwargs)

    @hidden_from_dynamo
    def finish_direct(
        self, route: Route, args: Args, kwargs: Kwargs, results: Any, written: list[int]
    ) -> Any:
        return self._finish(route, results, args, kwargs)

    def _shapes_only(self, route: Route, args: Args, kwargs: Kwargs) -> Any:
        if operators.has_kernel(self.op, "Meta"):
            wholes = [
                torch.empty_strided(t.shape, t.stride(), dtype=t.dtype, device="meta")
                for t in route.tensors(args, kwargs)
            ]
            meta_args, meta_kwargs = _operands.replace(route.seats, wholes, args, kwargs)
            try:
                return self.kernel(*meta_args, **meta_kwargs)
            except RuntimeError:  # no fake kernel after all, or sizes that depend on data
                pass
        results: list[Any] = []
        for declared, index in zip(self._returns, route.rule.result_indices, strict=True):
            if index is None or declared.kind not in ("tensor", "tensors"):
                results.append(None)
            elif declared.kind == "tensor":
                results.append(_absent.guess(route, index, NOT_IN_LIST))
            else:
                elements = range(route.plan.problem_count)
                results.append([_absent.guess(route, index, element) for element in elements])
        return results[0] if len(results) == 1 else tuple(results)

    def _finish(self, route: Route, results: Any, args: Args, kwargs: Kwargs) -> Any:
        count = len(self._returns)
        if count == 1:
            return self._finish_one(route, 0, results, args, kwargs)
        if count == 0:
            return None
        if not isinstance(results, list | tuple) or len(results) != count:
            raise ShardingError(
                f"{self.name}: the op has {count} results, but the collective function returned "
                f"a {type(results).__name__}. Return a tuple of all {count}."
            )
        return tuple(
            [self._finish_one(route, i, result, args, kwargs) for i, result in enumerate(results)]
        )

    def _finish_one(self, route: Route, i: int, result: Any, args: Args, kwargs: Kwargs) -> Any:
        declared, index = self._returns[i], route.rule.result_indices[i]
        if declared.mutated_argument is not None:
            parameter = self.signature.parameters[declared.mutated_argument]
            return Signature.value(parameter, args, kwargs)
        if index is None or declared.kind not in ("tensor", "tensors"):
            return result
        if declared.kind == "tensor" or result is None:
            return self._wrap(route, result, index, NOT_IN_LIST, args, kwargs)
        return [self._wrap(route, item, index, e, args, kwargs) for e, item in enumerate(result)]

    def _wrap(
        self, route: Route, local: Any, index: int, element: int, args: Args, kwargs: Kwargs
    ) -> Any:
        if local is None:
            return None
        if not isinstance(local, torch.Tensor):
            raise ShardingError(
                f"{self.name}: result {index} is a tensor, but the collective function returned a "
                f"{type(local).__name__}. Return what the op returns."
            )
        if not route.ranks.inside:
            device = route.tensors(args, kwargs)[0].device
            return _absent.absent(_absent.spec_like(route, local, index, element), device)
        place, spec = route.place_result(local, index, element)
        return dtensor.make_dtensor(route.weigh(local, place, index), spec)
