"""Whole models of transformers, sharded as the examples do, against one process."""

import ast
import copy
import inspect
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
import transformers
from liger_kernel.transformers import apply_liger_kernel_to_qwen3
from torch.distributed.tensor import DTensor
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from transformers.models.qwen3 import modeling_qwen3

from dtensor_rules.sharding.internals import observe
from hf_qwen import dense, experts, sequence
from tests.distributed.parts import summed
from tests.distributed.support import Traffic
from tests.libraries.triton_on_cpu import BACKEND
from train_qwen3_next import tiny_model

TWO_RANKS = pytest.mark.distributed(world_size=2, backend=BACKEND)
SIZES = {
    "vocab_size": 31,
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "initializer_range": 0.3,
}


def assert_same_gradients(model, reference):
    for (name, found), due in zip(model.named_parameters(), reference.parameters(), strict=True):
        whole = found.grad.full_tensor() if isinstance(found.grad, DTensor) else found.grad
        assert due.grad.any(), name
        error = (whole - due.grad).abs().max() / due.grad.abs().max()
        assert error < 1e-4, name
    model.zero_grad()
    reference.zero_grad()


def tokens(*shape, seed, device):
    return torch.randint(31, shape, generator=torch.Generator().manual_seed(seed)).to(device)


def total_loss(model, batch, positions):
    logits = model(batch[:, positions], position_ids=positions.expand(len(batch), -1)).logits
    return F.cross_entropy(logits.transpose(1, 2), batch[:, positions + 1], reduction="sum")


@pytest.mark.distributed(mesh_shape=(2, 2), mesh_dim_names=("dp", "tp"), backend=BACKEND)
@pytest.mark.parametrize("tied", [False, True])
def test_qwen3_on_liger_with_tensor_and_sequence_parallelism_and_fsdp(
    mesh, device, monkeypatch, tied
):
    config = transformers.Qwen3Config(**SIZES, tie_word_embeddings=tied)
    reference = transformers.Qwen3ForCausalLM(config).to(device)
    model, batches = copy.deepcopy(reference), []
    for seed in range(2):
        batch = tokens(2, 2, 6, seed=seed, device=device)
        labels = batch.masked_fill(batch % 4 == 0, -100)
        reference.zero_grad()
        losses = [reference(batch[i], labels=labels[i]).loss for i in range(2)]
        (sum(losses) / 2).backward()
        batches.append(
            (batch, labels, losses, copy.deepcopy([p.grad for p in reference.parameters()]))
        )
    for name in ("apply_rotary_pos_emb", "Qwen3RMSNorm", "Qwen3MLP"):
        monkeypatch.setattr(modeling_qwen3, name, getattr(modeling_qwen3, name))
    apply_liger_kernel_to_qwen3(model=model)
    dense.parallelize(model, mesh)
    row, plans = mesh.get_local_rank("dp"), []
    for batch, labels, losses, gradients in batches:
        with observe(plans.append):
            loss = model(batch[row], labels=labels[row]).loss
        loss.backward()
        torch.testing.assert_close(loss.item(), losses[row].item(), rtol=1e-5, atol=0)
        for parameter, gradient in zip(reference.parameters(), gradients, strict=True):
            parameter.grad = gradient
        assert_same_gradients(model, reference)
    norms = [plan for plan in plans if "RMSNorm" in plan.name]
    assert len(norms) == 2 * 9 and not any(plan.collectives for plan in norms)
    assert sum("CrossEntropy" in plan.name and plan.runs_collective for plan in plans) == 2
    total = model(batch[row], labels=labels[row], num_items_in_batch=1).loss.item()
    due = losses[row].item()
    torch.testing.assert_close(
        total, due * (labels[row, :, 1:] >= 0).sum().item(), rtol=1e-5, atol=0
    )
    with torch.no_grad():
        found = model.eval()(batch[row], labels=labels[row]).loss.item()
    torch.testing.assert_close(found, due, rtol=1e-5, atol=0)


@TWO_RANKS
@pytest.mark.parametrize("implementation", ["eager", "grouped_mm"])
def test_qwen3_moe_with_its_experts_split(mesh, device, implementation):
    config = transformers.Qwen3MoeConfig(
        **SIZES,
        moe_intermediate_size=8,
        num_experts=5,
        num_experts_per_tok=2,
        experts_implementation=implementation,
    )
    reference = transformers.Qwen3MoeForCausalLM(config).to(device)
    model = copy.deepcopy(reference)
    experts.parallelize(model, mesh)
    assert len(model.model.layers[0].mlp.experts.down_proj.to_local()) == 3 - dist.get_rank()
    for seed in range(2):
        batches = [tokens(1 + rank, 9 - seed, seed=seed + rank, device=device) for rank in range(2)]
        positions, plans = torch.arange(8 - seed, device=device), []
        due = [total_loss(reference, batch, positions) for batch in batches]
        with observe(plans.append):
            loss = total_loss(model, batches[dist.get_rank()], positions)
        torch.testing.assert_close(loss, due[dist.get_rank()])
        loss.backward()
        sum(due).backward()
        assert_same_gradients(model, reference)
        sent = [[step.kind for step in plan.collectives] for plan in plans]
        assert sent == [[*["all_gather"] * 4, "reduce_scatter"]] * 2


@TWO_RANKS
def test_qwen3_next_with_its_sequence_split(mesh, device, monkeypatch):
    reference, cases = tiny_model().to(device), []
    with torch.no_grad():  # so that states last, and positions matter
        for name, parameter in reference.named_parameters():
            parameter.normal_(-2 * name.endswith("A_log"), 0.3)
    model = copy.deepcopy(reference)
    for lengths in ((70, 70), (3, 97)):
        batch = tokens(1, sum(lengths) + 1, seed=lengths[0], device=device)
        positions, own = torch.arange(sum(lengths), device=device), copy.deepcopy(reference)
        (due := total_loss(own, batch, positions)).backward()
        cases.append((batch, positions.split(lengths)[dist.get_rank()], due, own))
    for name in ("causal_conv1d_fn", "torch_chunk_gated_delta_rule"):
        monkeypatch.setattr(sequence.qwen, name, getattr(sequence.qwen, name))
    monkeypatch.setitem(ALL_ATTENTION_FUNCTIONS, "sdpa", ALL_ATTENTION_FUNCTIONS["sdpa"])
    model.set_attn_implementation("eager")
    sequence.parallelize(model, mesh)
    for batch, positions, due, own in cases:
        plans = []
        with observe(plans.append), Traffic() as traffic:
            loss = total_loss(model, batch, positions)
        torch.testing.assert_close(summed(loss, mesh), due)
        loss.backward()
        assert_same_gradients(model, own)
        assert [plan.choices["0"] for plan in plans] == ["splits s", "splits s", "splits h"]
        # FSDP's gather, the lengths of three calls, the carry and the positions; the halo, and
        # four trades.
        assert sorted(traffic.kinds) == ["all_gather"] * 6 + ["all_to_all"] * 5


@pytest.mark.parametrize("module", [dense, experts, sequence])
def test_each_takes_at_most_ten_statements_with_its_rules(module):
    statements = ast.Assign | ast.For | ast.Expr | ast.Return
    found = [
        it for it in ast.walk(ast.parse(inspect.getsource(module))) if isinstance(it, statements)
    ]
    assert len(found) - 2 <= 10  # two are docstrings


def test_the_example_trains_under_torchrun():
    script = Path(__file__).parents[2] / "examples" / "train_qwen3_next.py"
    launch = [
        "torch.distributed.run",
        "--standalone",
        "--local-addr",
        "127.0.0.1",
        "--nproc-per-node",
        "2",
    ]
    run = subprocess.run(
        [sys.executable, "-m", *launch, script, "--steps", "4", "--seq-len", "33"],
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert run.returncode == 0, run.stderr
    losses = [float(line.split()[3]) for line in run.stdout.splitlines() if line.startswith("step")]
    assert len(losses) == 4 and losses[-1] < losses[0]
