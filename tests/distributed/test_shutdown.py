"""A script that ends with destroy_process_group leaves no gloo thread to abort it."""

import os
import subprocess
import sys
from pathlib import Path

import dtensor_rules

# The ranks are forks, so that torch is imported once. Each ends as any script does.
SCRIPT = """
import atexit, os, sys, threading, time
from pathlib import Path

@atexit.register
def after_the_hooks_of_the_imports():
    names = [path.read_text() for path in Path("/proc/self/task").glob("*/comm")]
    print("threads of gloo:", sum("pt_gloo" in name for name in names), flush=True)

import torch, torch.distributed as dist, dtensor_rules as dr
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard

for rank in range(2):
    if not os.fork():
        break
else:
    print("ranks:", *(os.waitstatus_to_exitcode(os.wait()[1]) for _ in range(2)), flush=True)
    os._exit(0)

store = dist.FileStore("store")
dist.init_process_group("gloo", store=store, rank=rank, world_size=2)
mesh = init_device_mesh("cpu", (1, 2), mesh_dim_names=("dp", "tp"))
dr.ops.softmax(DTensor.from_local(torch.ones(2, 2), mesh["tp"], [Shard(1)]))
dist.destroy_process_group(mesh.get_group("dp"))
freeing = threading.Event()

class SlowToFree:
    def __del__(self):
        freeing.set()
        for _ in range(300):
            time.sleep(0.001)  # takes the GIL again each time

tensor = torch.ones(1)
if rank == 0:
    tensor.attachment = SlowToFree()
    dist.all_reduce(tensor, async_op=True)
    del tensor
    store.set("only gloo holds it", "")
    freeing.wait()
else:
    store.wait(["only gloo holds it"])
    dist.all_reduce(tensor)
dist.destroy_process_group()
"""


def test_a_rank_ends_cleanly_while_gloo_still_frees_a_tensor(tmp_path):
    root = str(Path(dtensor_rules.__file__).parents[1])
    done = subprocess.run(
        [sys.executable, "-c", SCRIPT],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": root, "GLOO_SOCKET_IFNAME": "lo"},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.stdout.splitlines() == [*["threads of gloo: 0"] * 2, "ranks: 0 0"], done.stderr
