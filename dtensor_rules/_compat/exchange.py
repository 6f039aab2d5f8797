"""An all-to-all of uneven parts that autograd and torch.compile can both follow."""

from torch import Tensor
from torch.distributed import _functional_collectives as functional
from torch.distributed.device_mesh import DeviceMesh


def exchange_rows(rows: Tensor, sent: list[int], received: list[int], mesh: DeviceMesh) -> Tensor:
    """Sends `sent[i]` consecutive rows to rank i of a 1-D mesh, and gets `received[i]` from it."""
    pending = functional.all_to_all_single(rows.contiguous(), received, sent, mesh)
    arrived: Tensor = functional.wait_tensor(pending)
    return arrived
