"""A fused Llama against the unmodified one in a single process."""

import copy
import importlib
import inspect
import pickle
from functools import partial

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from transformers import DynamicCache, LlamaConfig, LlamaForCausalLM, LlamaForSequenceClassification

from dtensor_rules.contrib.transformers import fuse
from hf_llama.parallelize import parallelize
from tests.contrib.tiny_models import VOCABULARY, assert_same_training, batch, gradients, run

LAYER_OPS = {"rms_norm": 5, "swiglu": 2, "rope": 4}


def pair(kind=LlamaForCausalLM, device="cpu", **settings):
    """An unmodified model and a fused copy, with norm weights that are not all ones."""
    torch.manual_seed(0)
    sizes = {
        "hidden_size": 32,
        "intermediate_size": 50,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
    }
    config = LlamaConfig(
        vocab_size=VOCABULARY, num_hidden_layers=2, initializer_range=0.2, **sizes | settings
    )
    model = kind(config).to(device)
    for parameter in model.parameters():
        if parameter.ndim == 1:
            nn.init.uniform_(parameter, 0.5, 1.5)
    return model, fuse(copy.deepcopy(model))


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"tie_word_embeddings": True, "attn_implementation": "eager"},
        {"attention_bias": True, "mlp_bias": True, "head_dim": 6, "rms_norm_eps": 0.1},
        {"rope_parameters": {"rope_type": "yarn", "factor": 4.0, "rope_theta": 100.0}},
    ],
)
def test_loss_and_gradients_match_without_logits(settings):
    got, _, calls = assert_same_training(*pair(**settings), **batch())
    assert calls == {**LAYER_OPS, "linear_cross_entropy": 1}
    assert got.logits is None


@pytest.mark.parametrize(
    "extra",
    [
        {"num_items_in_batch": torch.tensor(50)},
        {"shift_labels": torch.arange(28).view(4, 7), "ignore_index": 3},
        {"position_ids": torch.arange(28).view(4, 7) * 3},
        {"output_hidden_states": True},
    ],
    ids=lambda extra: next(iter(extra)),
)
def test_arguments_of_the_model_keep_their_meaning(extra):
    inputs = batch()
    got, expected, _ = assert_same_training(*pair(), inputs.pop("input_ids"), **inputs, **extra)
    assert got.keys() == expected.keys() - {"logits"}
    assert_close(got.hidden_states, expected.hidden_states)


def halve_logits(model):
    model.lm_head.register_forward_hook(lambda module, args, logits: logits / 2)


@pytest.mark.parametrize("change", [nn.Module.eval, halve_logits])
def test_logits_are_computed_where_they_matter(change):
    models = pair()
    for model in models:
        change(model)
    got, expected, calls = assert_same_training(*models, **batch())
    assert calls == {**LAYER_OPS, "cross_entropy": 1}
    assert_close(got.logits, expected.logits)


@pytest.mark.parametrize(("keep_logits", "return_dict"), [(True, True), (False, False)])
def test_logits_on_request(keep_logits, return_dict):
    stock, fused = pair()
    assert fuse(fused, keep_logits=keep_logits) is fused
    got, expected, _ = assert_same_training(stock, fused, **batch(), return_dict=return_dict)
    assert_close(got[1], expected[1])


def test_other_activations_and_losses_are_left_alone():
    stock, _ = pair(hidden_act="gelu")
    stock.loss_function = lambda logits, **_: logits.square().mean()
    _, _, calls = assert_same_training(stock, fuse(copy.deepcopy(stock)), **batch())
    assert calls == {"rms_norm": 5, "rope": 4}


def test_a_hook_on_the_activation_still_runs():
    models = pair()
    for model in models:
        model.model.layers[0].mlp.act_fn.register_forward_hook(lambda module, args, x: x / 2)
    assert assert_same_training(*models, **batch())[2]["swiglu"] == 1


def test_other_heads_and_activation_checkpointing():
    models = pair(LlamaForSequenceClassification, pad_token_id=0)
    for model in models:
        for layer in model.model.layers:
            layer.forward = partial(checkpoint, layer.forward, use_reentrant=False)
    inputs = batch() | {"labels": torch.tensor([0, 1, 1, 0]), "use_cache": False}
    assert assert_same_training(*models, **inputs)[2] == LAYER_OPS


@pytest.mark.parametrize("autocast", [False, True])
def test_bfloat16_is_as_close_to_float32_as_unmodified_bfloat16(autocast):
    exact, fused = pair()
    stock = copy.deepcopy(exact)
    exact(**batch()).loss.backward()
    errors = []
    for model in (stock, fused):
        with torch.autocast("cpu", enabled=autocast):
            loss = model.to(torch.float32 if autocast else torch.bfloat16)(**batch()).loss
        assert loss.dtype == torch.float32
        loss.backward()
        pairs = zip(gradients(model).values(), gradients(exact).values(), strict=True)
        errors.append(torch.cat([(a - b).flatten() for a, b in pairs]).norm())
    assert errors[1] < 1.25 * errors[0]


def test_generation_with_a_cache():
    inputs = {"input_ids": batch()["input_ids"], "max_new_tokens": 5, "do_sample": False}
    stock, fused = (model.eval().generate(**inputs) for model in pair(pad_token_id=0))
    assert torch.equal(fused, stock)


@pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")
def test_attention_fills_a_cache_that_is_passed_by_its_older_name():
    hidden, results = torch.randn(2, 4, 32), []
    for model in pair():
        cache, attention = DynamicCache(config=model.config), model.model.layers[0].self_attn
        for start, stop in [(0, 3), (3, 4)]:
            x = hidden[:, start:stop]
            tables = model.model.rotary_emb(x, torch.arange(start, stop)[None])
            out, _ = attention(x, tables, None, past_key_values=cache)
        assert cache.get_seq_length() == 4
        results.append(out)
    assert_close(*results)


@pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")
def test_training_goes_on_from_a_cache():
    tokens, losses = batch()["input_ids"], []
    for model in pair():
        cache = DynamicCache(config=model.config)
        for part in tokens.split(4, 1):
            loss = model(part, labels=part.contiguous(), past_key_values=cache).loss
        assert cache.get_seq_length() == 7
        losses.append(loss)
    assert_close(*losses)


class HubNorm(nn.Module):
    """Stands for the kernel that transformers fetches for a GPU."""

    def forward(self, hidden_states):
        return self.weight * nn.functional.rms_norm(
            hidden_states, self.weight.shape, eps=self.variance_epsilon
        )


class HubRepository:
    layer_name = "HubNorm"

    def load(self):
        return HubNorm


@pytest.mark.parametrize("hub", [False, True], ids=["no hub kernel", "hub kernel"])
@pytest.mark.parametrize("part", ["", "model"], ids=["whole", "body"])
def test_a_pretrained_model_stays_fused(hub, part, tmp_path):
    kernels = pytest.importorskip("kernels")
    stock, _ = pair()
    stock.save_pretrained(tmp_path)
    due = LAYER_OPS if part else {**LAYER_OPS, "linear_cross_entropy": 1}
    with kernels.use_kernel_mapping({"RMSNorm": {"cpu": HubRepository()}} if hub else {}):
        model, unfused = (LlamaForCausalLM.from_pretrained(tmp_path) for _ in range(2))
        fuse(model.get_submodule(part))
        for each in (model, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
            stock.zero_grad()
            assert assert_same_training(stock, each.train(), **batch())[2] == due
            assert run(each.eval(), **batch())[1].items() >= LAYER_OPS.items()
        assert (unfused.train().model.norm.forward.__func__ is HubNorm.forward) == hub
        model.use_kernels = False  # as Trainer does before DataParallel
        assert run(model.train(), **batch())[1] == due


def test_data_parallel_replicas_use_their_own_weights(monkeypatch):
    # The broadcast to GPUs is all that is left out. Each replica gets other values.
    replication = importlib.import_module("torch.nn.parallel.replicate")
    monkeypatch.setattr(
        replication,
        "_broadcast_coalesced_reshape",
        lambda tensors, devices, detach: [[t * (2 + i) / 4 for t in tensors] for i in devices],
    )
    stock, fused = pair()
    models = stock, copy.deepcopy(fused)
    for replicas in zip(*(replication.replicate(model, [0, 1]) for model in models), strict=True):
        (expected, _), (got, calls) = (run(replica, **batch()) for replica in replicas)
        assert calls == {**LAYER_OPS, "linear_cross_entropy": 1}
        assert_close(got.loss, expected.loss)
    assert_close(gradients(models[1]), gradients(stock))


def test_compiles_to_one_graph_of_fused_ops():
    stock, fused = pair()
    targets = []

    def backend(graph, inputs):
        targets.extend(str(node.target) for node in graph.graph.nodes)
        return graph

    inputs = batch() | {"use_cache": False}
    loss = torch.compile(fused, fullgraph=True, backend=backend)(**inputs).loss
    assert_close(loss, stock(**inputs).loss)
    for name, count in LAYER_OPS.items():
        assert targets.count(f"dtensor_rules.{name}.default") == count


def test_state_and_interface_stay_and_copies_use_their_own_weights(tmp_path):
    stock, fused = pair()
    assert repr(fused) == repr(stock)
    assert_close(fused.state_dict(), stock.state_dict(), rtol=0, atol=0)
    assert inspect.signature(fused.forward) == inspect.signature(stock.forward)
    fused.save_pretrained(tmp_path)
    assert LlamaConfig.from_pretrained(tmp_path).architectures == ["LlamaForCausalLM"]

    copies = [copy.deepcopy(fused), pickle.loads(pickle.dumps(fused))]
    for parameter in fused.parameters():
        nn.init.zeros_(parameter)
    for model in copies:
        stock.zero_grad()
        assert "linear_cross_entropy" in assert_same_training(stock, model, **batch())[2]


def test_refusals_leave_the_model_unfused():
    with pytest.raises(TypeError, match="model is a Linear, which holds no module"):
        fuse(nn.Linear(2, 2))
    stock, _ = pair()
    stock.model.norm.forward = lambda x: x
    with pytest.raises(ValueError, match=r"forward of model\.norm has been replaced"):
        fuse(stock)
    assert not run(stock, **batch())[1]


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize(
    "shape",
    [
        pytest.param(shape, marks=pytest.mark.distributed(mesh_shape=shape), id=str(shape))
        for shape in [(1, 2), (2, 1), (2, 2)]
    ],
)
def test_sharded_as_in_the_example(make_mesh, device, shape, tied):
    stock, fused = pair(device=device, tie_word_embeddings=tied)
    mesh = make_mesh(shape, ("dp", "tp"))
    parallelize(fused, mesh)
    inputs = batch(device)
    expected, _ = run(stock, **inputs)

    count = (inputs["labels"][:, 1:] != -100).sum() / shape[0]  # FSDP averages gradients
    rows = {name: t.chunk(shape[0])[mesh["dp"].get_local_rank()] for name, t in inputs.items()}
    got, calls = run(fused, **rows, num_items_in_batch=count)
    loss = got.loss.detach() / shape[0]
    torch.distributed.all_reduce(loss, group=mesh["dp"].get_group())
    assert calls == {**LAYER_OPS, "linear_cross_entropy": 1}
    assert_close(loss, expected.loss)
    assert_close(gradients(fused), gradients(stock))


@pytest.mark.distributed(world_size=2)
@pytest.mark.parametrize("training", [True, False])
def test_fused_after_sharding_with_plain_activations(mesh, device, training):
    stock, _ = pair(device=device)
    model = copy.deepcopy(stock.train(training))
    plan = {f"model.layers.*.*.{n}_proj": ColwiseParallel() for n in ("[qkv]", "gate", "up")}
    plan |= {f"model.layers.*.*.{n}_proj": RowwiseParallel() for n in ("o", "down")}
    parallelize_module(model, mesh, plan | {"lm_head": ColwiseParallel(use_local_output=False)})
    _, _, calls = assert_same_training(stock, fuse(model), **batch(device))
    assert calls == {**LAYER_OPS, "linear_cross_entropy" if training else "cross_entropy": 1}


@pytest.mark.distributed(world_size=2)
def test_head_that_gathers_the_sequence_itself(mesh, device):
    stock, fused = pair(device=device)
    inputs = {name: tensor[:, :6] for name, tensor in batch(device).items()}
    fused.model.norm.register_forward_hook(
        lambda module, args, x: (
            DTensor.from_local(x, mesh).redistribute(mesh, [Shard(1)]).to_local()
        )
    )
    head = ColwiseParallel(input_layouts=Shard(1), output_layouts=Replicate())
    parallelize_module(fused, mesh, {"lm_head": head})
    assert_same_training(stock, fused, **inputs)


@pytest.mark.distributed(world_size=2)
def test_head_that_is_an_fsdp_unit_of_its_own(mesh, device):
    stock, fused = pair(device=device)
    for module in [*fused.model.layers, fused.lm_head, fused]:
        fully_shard(module, mesh=mesh)
    assert_same_training(stock, fused, **batch(device))


@pytest.mark.distributed(world_size=2)
def test_head_that_gathers_each_ranks_own_batch(mesh, device):
    stock, _ = pair(device=device)
    head = ColwiseParallel(input_layouts=Shard(0), output_layouts=Shard(0))
    models = [parallelize_module(copy.deepcopy(stock), mesh, {"lm_head": head}) for _ in range(2)]
    rows = {name: t.chunk(2)[mesh.get_local_rank()] for name, t in batch(device).items()}
    got, _, _ = assert_same_training(models[0], fuse(models[1]), **rows)
    assert_close(got.loss, stock(**rows).loss)


@pytest.mark.distributed(world_size=2)
def test_head_under_the_tensor_parallelism_of_transformers(mesh, device):
    styles = importlib.import_module("transformers.distributed.tensor_parallel").ALL_PARALLEL_STYLES
    stock, fused = pair(device=device)
    style = styles[fused._tp_plan["lm_head"]]
    style.shard_param(fused.lm_head, "weight", mesh)
    style.install_forward(fused.lm_head, mesh)
    assert "linear_cross_entropy" in assert_same_training(stock, fused, **batch(device))[2]


@pytest.mark.parametrize(
    "shape",
    [
        pytest.param(shape, marks=pytest.mark.distributed(mesh_shape=shape), id=str(shape))
        for shape in [(2, 1), (2, 2)]
    ],
)
def test_a_tied_head_that_fsdp_left_sharded_fails_as_it_does_unfused(make_mesh, device, shape):
    mesh, errors = make_mesh(shape, ("dp", "tp")), []
    for model in pair(device=device, tie_word_embeddings=True):
        if shape[1] > 1:
            embedding = RowwiseParallel(input_layouts=Replicate())
            head = ColwiseParallel(output_layouts=Replicate())
            plan = {"model.embed_tokens": embedding, "lm_head": head}
            parallelize_module(model, mesh["tp"], plan)
        fully_shard(model.model, mesh=mesh["dp"])
        model.lm_head.weight = model.model.embed_tokens.weight
        with pytest.raises((RuntimeError, ValueError), match=r"DTensor|mesh") as error:
            model(**batch(device))
        errors.append(str(error.value))
    assert errors[0] == errors[1]


@pytest.mark.distributed(world_size=2)
def test_local_logits_are_refused(mesh, device):
    _, fused = pair(device=device)
    parallelize_module(fused.eval(), mesh, {"lm_head": ColwiseParallel()})
    with pytest.raises(ValueError, match="use_local_output=False"):
        fused(**batch(device))
