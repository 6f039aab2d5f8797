"""What one of 2 to 64 ranks sends and holds for a halo and a linear carry. The others are faked."""

from collections.abc import Iterator

import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.testing._internal.distributed.fake_pg import FakeStore

from benchmarks.harness import Figure, Row, Settings, peak_memory
from benchmarks.sequence_kernels import CASES, bytes_sent, step_of


def run(settings: Settings) -> Iterator[Row]:
    length = 512 if settings.quick else 32768
    for case in (case for case in (CASES[1], CASES[3]) if settings.wants(case.name)):
        short, long = (case.tensors(size, settings.device) for size in (length, 4 * length))
        for ranks in (2, 4) if settings.quick else (2, 4, 8, 16, 32, 64):
            dist.init_process_group("fake", store=FakeStore(), rank=ranks // 2, world_size=ranks)
            mesh = init_device_mesh(settings.device, (ranks,))
            sides, name = case.sides(), f"{case.name}, {ranks} ranks"
            if ranks > 4:  # there are no more heads to trade for
                del sides["traded"]
            steps = {side: step_of(it, case.shard(short, mesh)) for side, it in sides.items()}
            sent = {side: Figure(bytes_sent(step, mesh), "B") for side, step in steps.items()}
            longer = bytes_sent(step_of(sides["ours"], case.shard(long, mesh)), mesh)
            note = f"4x the length: {longer / sent['ours'].value:.2f}x"
            yield Row(f"{name}: sent", sent, note=note)
            yield Row(
                f"{name}: memory", {side: peak_memory(settings, it) for side, it in steps.items()}
            )
            dist.destroy_process_group()
