"""Starts train_llama.py from the command line."""

import os
import re
import socket
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import dtensor_rules

SCRIPT = Path(__file__).resolve().parents[2] / "examples/train_llama.py"
ENVIRONMENT = {
    **{name: text for name, text in os.environ.items() if "RANK" not in name},
    "PYTHONPATH": str(Path(dtensor_rules.__file__).parents[1]),
    "GLOO_SOCKET_IFNAME": "lo",
    "OMP_NUM_THREADS": "1",
}


def test_two_nodes_on_loopback(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    logs = [tmp_path / f"node{node}.log" for node in range(2)]
    with ExitStack() as stack:
        nodes = []
        for node, log in enumerate(logs):
            command = [
                *(sys.executable, "-m", "torch.distributed.run", "--nnodes=2"),
                *(f"--node-rank={node}", "--master-addr=127.0.0.1", f"--master-port={port}"),
                *("--nproc-per-node=2", SCRIPT, "--device=cpu", "--check", "--steps=12"),
                *("--batch-size=4", "--checkpoint=saved"),
            ]
            file = stack.enter_context(log.open("w"))
            process = subprocess.Popen(
                command, cwd=tmp_path, env=ENVIRONMENT, stdout=file, stderr=file
            )
            nodes.append(stack.enter_context(process))
            stack.callback(process.terminate)
        assert [node.wait(400) for node in nodes] == [0, 0], [log.read_text() for log in logs]

    output = logs[0].read_text()
    losses = [float(loss) for loss in re.findall(r"step +\d+  loss (\S+)", output)]
    assert losses[-1] < losses[0] - 1
    for words in ("FSDP 2 x TP 2", "12/12", "tokens/s", "check passed", "sample:\n"):
        assert words in output
    assert (tmp_path / "saved/step-12/.metadata").exists()


def test_without_torchrun_a_usage_error_is_one_line(tmp_path):
    command = [sys.executable, SCRIPT, "--data", "missing.txt"]
    process = subprocess.run(command, cwd=tmp_path, env=ENVIRONMENT, capture_output=True, text=True)
    assert process.returncode == 1
    assert "train_llama.py: error: --data missing.txt cannot be read" in process.stderr
    assert "Traceback" not in process.stderr
