"""Fused models under Trainer, LoRA, torch.compile and transformers' own parallel plans."""

import copy
import pickle

import pytest
import torch
from accelerate import cpu_offload
from peft import LoraConfig, get_peft_model
from torch.testing import assert_close
from transformers import AutoModelForCausalLM, DistributedConfig, Trainer, TrainingArguments

from dtensor_rules.contrib.transformers import fuse, report
from tests.contrib.tiny_models import FusedCalls, assert_same_training, batch, tiny, tiny_pair

LOSS = "linear_cross_entropy"


def mean_square(outputs, labels, num_items_in_batch):
    return outputs.logits.square().sum() / num_items_in_batch / 100


@pytest.mark.parametrize(
    ("arguments", "own_loss"),
    [
        ({"activation_checkpointing": True}, None),
        ({"label_smoothing_factor": 0.1}, None),
        ({}, mean_square),
    ],
    ids=["its loss", "label smoothing", "compute_loss_func"],
)
def test_trainer_accumulates_and_evaluates(tmp_path, arguments, own_loss):
    rows = [{name: tensor[i] for name, tensor in batch().items()} for i in range(4)]
    results = []
    for model in tiny_pair("gemma2"):
        settings = TrainingArguments(
            tmp_path,
            per_device_train_batch_size=2,
            gradient_accumulation_steps=2,
            max_steps=2,
            optim="sgd",
            learning_rate=0.1,
            use_cpu=True,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
            **arguments,
        )
        trainer = Trainer(model, settings, train_dataset=rows, compute_loss_func=own_loss)
        with FusedCalls() as calls:
            loss = trainer.train().training_loss
        predicted = trainer.predict(rows)
        losses = torch.tensor([loss, predicted.metrics["test_loss"]])
        results.append((losses, predicted.predictions, model.state_dict()))
    assert_close(results[1], results[0])
    assert calls.counts["rms_norm"] >= 4 * 9
    assert calls.counts[LOSS] == 4 * ("activation_checkpointing" in arguments)


@pytest.mark.parametrize("fuse_first", [True, False], ids=["fuse first", "adapter first"])
@pytest.mark.parametrize(
    ("more", "loss"),
    [
        ({}, LOSS),
        ({"target_modules": ["q_proj", "gate_proj", "lm_head"]}, "cross_entropy"),
        ({"modules_to_save": ["lm_head", "input_layernorm"]}, "cross_entropy"),
    ],
    ids=["layers", "head", "saved modules"],
)
def test_lora(fuse_first, more, loss):
    def adapted(model):
        torch.manual_seed(0)
        settings = {"target_modules": "all-linear", "lora_dropout": 0.2, "init_lora_weights": False}
        return get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", r=8, **settings | more))

    stock, model = adapted(tiny("granite")), tiny("granite")
    fused = adapted(fuse(model)) if fuse_first else fuse(adapted(model))
    calls = assert_same_training(stock, fused, **batch())[2]
    assert calls == {"rms_norm": 5, "rope": 4, "swiglu": 2, loss: 1}
    assert report(fused)[0].op == loss
    stock, fused = (model.merge_and_unload() for model in (stock, fused))
    assert_close(fused(**batch()).loss, stock(**batch()).loss)


@pytest.mark.parametrize("model_type", ["gemma2", "phi3"])
def test_compiles_to_one_graph_that_follows_changes(model_type):
    stock, fused = tiny_pair(model_type, num_hidden_layers=1)
    graphs = []

    def backend(graph, inputs):
        graphs.append([str(node.target) for node in graph.graph.nodes])
        return graph

    torch.compiler.reset()
    compiled = torch.compile(fused, fullgraph=True, backend=backend)
    inputs = batch() | {"use_cache": False}
    for _ in range(2):
        output = compiled(**inputs)
        assert_close(output.loss, stock(**inputs).loss)
    assert output.logits is None
    (targets,) = graphs
    assert all(f"dtensor_rules.{p.op}.default" in targets for p in report(fused) if p.op)
    if model_type == "gemma2":
        for model in (stock, fused):
            model.model.norm.eps, model.config.final_logit_softcapping = 0.5, 0.7
        assert_close(compiled(**inputs).loss, stock(**inputs).loss)


def test_accelerate_offloads_before_or_after_fuse():
    stock, fused = tiny_pair("gemma2")
    expected = stock.eval()(**batch()).logits
    for model in (cpu_offload(fused, "cpu"), fuse(cpu_offload(stock, "cpu"))):
        with FusedCalls() as calls:
            assert_close(model.eval()(**batch()).logits, expected)
        assert calls.counts == {"rms_norm": 9, "rope": 4, "cross_entropy": 1}


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_pickled_moe_keeps_its_router_loss_under_checkpointing(reentrant):
    stock, fused = tiny_pair("qwen3_moe")
    fused = pickle.loads(pickle.dumps(fused))
    for model in (stock, fused):
        model.activation_checkpointing_enable({"use_reentrant": reentrant})
    got, expected, calls = assert_same_training(stock, fused, **batch(), num_items_in_batch=9)
    assert_close(got.aux_loss, expected.aux_loss)
    assert calls.keys() == {"rms_norm", "rope", "swiglu_packed", LOSS}


@pytest.mark.parametrize("model_type", ["gemma3_text", "phi3", "deepseek_v3"])
def test_generation(model_type):
    inputs = {"input_ids": batch()["input_ids"], "max_new_tokens": 3, "do_sample": False}
    inputs |= {"output_logits": True, "return_dict_in_generate": True}
    stock, fused = (model.eval().generate(**inputs) for model in tiny_pair(model_type))
    assert_close(fused.logits, stock.logits)


@pytest.mark.distributed(world_size=2)
@pytest.mark.parametrize(
    ("model_type", "plan", "loss"),
    [
        ("qwen3", "tp_size", LOSS),
        ("gemma2", "tp_size", LOSS),
        ("phi3", "tp_size", LOSS),
        ("phi", "tp_size", LOSS),  # a bias that is split too
        ("qwen3_moe", "tp_size", LOSS),
        ("qwen3", "fsdp_size", "cross_entropy"),  # the plan makes the head an FSDP unit
        ("gemma2", "fsdp_size", LOSS),
    ],
)
def test_the_parallel_plans_of_transformers(mesh, device, tmp_path, model_type, plan, loss):
    stock = tiny(model_type, vocab_size=102)
    folders = [tmp_path]
    torch.distributed.broadcast_object_list(folders)
    copy.deepcopy(stock).save_pretrained(folders[0])
    torch.distributed.barrier()
    config = DistributedConfig(**{plan: 2})
    fused = fuse(AutoModelForCausalLM.from_pretrained(folders[0], distributed_config=config))
    stock, inputs = stock.to(device), batch(device)
    calls = assert_same_training(stock, fused.train(), **inputs)[2]
    assert calls.keys() >= {"rope", loss}
    assert calls.keys() == {part.op for part in report(fused)} - {None}
    with torch.no_grad():
        got, expected = (model.eval()(**inputs) for model in (fused, stock))
    assert_close((got.loss, got.logits), (expected.loss, expected.logits))
