"""What `import dtensor_rules` adds to `import torch.distributed.tensor`."""

import subprocess
import sys
from collections.abc import Iterator

from benchmarks.harness import Row, Settings, summarise

_SCRIPT = """
from time import perf_counter
start = perf_counter()
import torch.distributed.tensor
middle = perf_counter()
import dtensor_rules
print(middle - start, perf_counter() - middle)
"""


def run(settings: Settings) -> Iterator[Row]:
    runs = [
        subprocess.check_output([sys.executable, "-c", _SCRIPT], text=True).split()
        for _ in range(2 if settings.quick else 7)
    ]
    stock, ours = (summarise([float(run[i]) for run in runs]) for i in (0, 1))
    yield Row("import dtensor_rules", {"ours": ours}, note=f"after {stock} for torch's own")
