"""The part of sharding that does not depend on the model."""

import warnings
from collections.abc import Iterable
from functools import partial

from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor


def _place_like(parameter: DTensor, grad: DTensor) -> Tensor:
    return grad.redistribute(placements=parameter.placements)


def shard_data_parallel(model: nn.Module, blocks: Iterable[nn.Module], dp: DeviceMesh) -> None:
    if dp.size() > 1:
        # A Linear's result is a view, which is harmless as no model here writes in place.
        warnings.filterwarnings("ignore", "FSDP2-wrapped module .* returned a view")
        for module in [*blocks, model]:
            fully_shard(module, mesh=dp)
        return
    # A norm's gradient is a partial sum over sequence shards. FSDP would reduce it; left partial,
    # it is reduced anew by each op of the optimizer.
    for parameter in model.parameters():
        if isinstance(parameter, DTensor):
            parameter.register_hook(partial(_place_like, parameter))  # type: ignore[no-untyped-call]
