"""Parts that resemble the fused ones, or that change after fuse, keep their own meaning."""

import copy
import functools
import pickle
import random

import pytest
import torch
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.distributed.tensor import DTensor
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode
from transformers.loss import loss_utils
from transformers.models.llama import modeling_llama
from transformers.models.llama.modeling_llama import LlamaForCausalLM, LlamaMLP, LlamaRMSNorm

from dtensor_rules.contrib.transformers import Part, fuse, report
from dtensor_rules.contrib.transformers._logits import Logits
from dtensor_rules.contrib.transformers._loss import next_token_loss
from tests.contrib.tiny_models import VOCABULARY, assert_same_training, batch, tiny, tiny_pair

SEEN = []
LIMIT = None


class ReverseGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x

    @staticmethod
    def backward(ctx, grad):
        return -grad


def normed(x, eps=1e-6, dim=-1):
    return x * torch.rsqrt(x.pow(2).mean(dim, keepdim=True) + eps)


def without_gradient(self, x):
    with torch.no_grad():
        scale = torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6)
    return x * scale


def remembering(self, x):
    self.last = x
    return normed(x)


def forgiving(self, x):
    try:
        return normed(x.clamp(-1e4, 1e4))
    except Exception:
        return normed(x)


def subclass(base, forward):
    return type(f"Own{base.__name__}", (base,), {"forward": forward})


NO_FORM = "no known form"
NORMS = {
    "clamp": (lambda self, x: normed(x).clamp(-1e4, 1e4), "uses clamp"),
    "write": (lambda self, x: normed(x).mul_(2), "uses mul_"),
    "value": (lambda self, x: normed(x) if x.pow(2).mean(-1) else x, "branches on a tensor"),
    "size": (lambda self, x: normed(x) if x.shape[1] < 4096 else x, "uses"),
    "dtype": (lambda self, x: x if x.dtype is torch.float16 else normed(x), NO_FORM),
    "grad mode": (lambda self, x: normed(x) if torch.is_grad_enabled() else x, NO_FORM),
    "DTensor": (lambda self, x: x if isinstance(x, DTensor) else normed(x), NO_FORM),
    "other dim": (lambda self, x: normed(x, dim=-2), NO_FORM),
    "other offset": (lambda self, x: normed(x) * (self.weight + 2), NO_FORM),
    "weight first": (lambda self, x: normed(x * self.weight), NO_FORM),
    "rounding": (lambda self, x: normed(x).to(torch.bfloat16).to(x.dtype), "casts to"),
    "Function": (lambda self, x: ReverseGradient.apply(normed(x)), ""),
    "no_grad": (without_gradient, "gradients on or off"),
    "attribute": (remembering, "sets its last"),
    "list": (lambda self, x: SEEN.append(x) or normed(x), "a list from outside"),
    "random": (lambda self, x: normed(x) if random.random() > 1e-9 else x, "from outside"),
    "caught": (forgiving, "uses clamp"),
    "argument": (lambda self, x, gate=None: normed(x), "more than one argument"),
}


@pytest.mark.parametrize("name", NORMS)
def test_a_marked_norm_that_does_more_is_left_alone(name):
    forward, reason = NORMS[name]
    model = fuse(nn.Sequential(LlamaRMSNorm(8), subclass(LlamaRMSNorm, forward)(8)))
    stock, own = report(model)
    assert (stock.op, own.op) == ("rms_norm", None)
    assert reason in own.reason
    assert "forward" not in vars(model[1])


@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.RMSNorm(8, eps=0.1),
        lambda: subclass(LlamaRMSNorm, lambda self, x: (self.weight + 1) * normed(x, 0.1))(8),
    ],
    ids=["torch's", "own"],
)
def test_a_norm_of_a_known_form_is_fused_whatever_its_class(make):
    norm, x = make(), torch.randn(3, 8)
    nn.init.normal_(norm.weight)
    expected = norm(x)
    assert report(fuse(norm)) == (Part("", "norm", "rms_norm", None),)
    assert_close(norm(x), expected)


def up_first(self, x):
    return self.down_proj(self.up_proj(x) * self.act_fn(self.gate_proj(x)))


@pytest.mark.parametrize(
    "forward",
    [
        lambda self, x: LlamaMLP.forward(self, x) * 2,
        lambda self, x: LlamaMLP.forward(self, x * 2),
        lambda self, x: self.down_proj(self.act_fn(self.gate_proj(x) * self.up_proj(x))),
        lambda self, x: self.down_proj(self.gate_proj(x) * self.act_fn(self.up_proj(x))),
        up_first,  # adapters would draw their dropout in another order
    ],
)
def test_an_mlp_that_differs_is_left_alone(forward):
    stock = tiny("llama")
    stock.model.layers[0].mlp.__class__ = subclass(LlamaMLP, forward)
    assert assert_same_training(stock, fuse(copy.deepcopy(stock)), **batch())[2]["swiglu"] == 1


class WithZLoss(LlamaForCausalLM):
    def forward(self, **inputs):
        output = super().forward(**inputs)
        output.loss = output.loss + ReverseGradient.apply(output.logits).logsumexp(-1).mean()
        return output


def test_a_subclass_that_adds_to_the_loss_gets_its_logits():
    stock = tiny("llama")
    stock.__class__ = WithZLoss
    fused = fuse(copy.deepcopy(stock))
    assert "cross_entropy" in assert_same_training(stock, fused, **batch())[2]
    assert report(fused)[0].op == "cross_entropy"
    assert "not transformers' own" in report(fused)[0].reason


@pytest.mark.parametrize(
    ("steps", "fused"),
    [
        (lambda z: 3 * torch.tanh(z.float() * 0.7 / 2).contiguous() / 1.5, True),
        (lambda z: z.tanh(), True),
        (lambda z: z.tanh().tanh(), False),
        (lambda z: z.tanh() * -2, False),
        (lambda z: z * torch.linspace(1, 2, VOCABULARY), False),
        (lambda z: torch.linspace(1, 2, VOCABULARY) * z, False),
        (lambda z: (z.clamp_(max=0.1), z * 2)[1], False),
        (lambda z: torch.cat([1 - z[..., :1], z[..., 1:]], dim=-1), False),
    ],
)
def test_steps_between_the_head_and_the_loss_are_all_taken(steps, fused):
    head, hidden, labels = nn.Linear(8, VOCABULARY), torch.randn(4, 7, 8), batch()["labels"]
    lazy = steps(Logits(head, hidden))
    losses = [next_token_loss(z, labels, VOCABULARY) for z in (lazy, steps(head(hidden)))]
    assert (isinstance(lazy, Logits) and lazy.tensor is None) == fused
    assert_close(*losses)
    assert_close(*(torch.autograd.grad(loss, list(head.parameters())) for loss in losses))


def set_eps(model):
    model.model.norm.variance_epsilon = 0.5


def swap_activation(model):
    model.model.layers[0].mlp.act_fn = nn.Tanh()


def swap_head(model):
    torch.manual_seed(0)
    model.lm_head = nn.Linear(32, VOCABULARY)


def grow_vocabulary(model):
    torch.manual_seed(0)
    model.resize_token_embeddings(VOCABULARY + 7, mean_resizing=False)


def scale_logits(model):
    model.config.logits_scaling = 3.0


@pytest.mark.parametrize(
    ("change", "lost"),
    [
        (set_eps, "model.norm"),
        (swap_activation, "model.layers.0.mlp"),
        (swap_head, None),
        (grow_vocabulary, None),
        (scale_logits, None),
    ],
)
def test_changes_after_fuse_take_effect(change, lost):
    stock, fused = tiny_pair("granite")
    change(stock)
    change(fused)
    assert assert_same_training(stock, fused, **batch())[0].logits is None
    assert [part.name for part in report(fused) if part.op is None] == [lost] * bool(lost)


def test_fusing_again_takes_up_a_change():
    stock, fused = tiny_pair("llama")
    set_eps(stock)
    set_eps(fused)
    assert report(fused)[-1].reason == "variance_epsilon has changed; call fuse again"
    assert assert_same_training(stock, fuse(fused), **batch())[2]["rms_norm"] == 5


def test_a_cap_that_is_set_after_fuse():
    models = tiny_pair("gemma2", final_logit_softcapping=None)
    for model in models:
        model.config.final_logit_softcapping = 0.5
    assert assert_same_training(*models, **batch())[0].logits is None


class Limited(LlamaRMSNorm):
    def forward(self, x):
        x = super().forward(x)
        return x * LIMIT if LIMIT else x if self.training else -x


def test_branches_on_the_mode_and_on_globals_are_followed(monkeypatch):
    norm, x = fuse(Limited(8)), torch.randn(3, 8)
    assert report(norm)[0].op == "rms_norm"
    assert_close(norm.eval()(x), -normed(x))
    monkeypatch.setitem(globals(), "LIMIT", 2)
    assert_close(norm.train()(x), 2 * normed(x))


def doubled(function):
    return functools.wraps(function)(lambda *args, **kwargs: function(*args, **kwargs) * 2)


def with_mean_logit(function):
    @functools.wraps(function)
    def forward(*args, **kwargs):
        output = function(*args, **kwargs)
        output.loss = output.loss + output.logits.mean()
        return output

    return forward


@pytest.mark.parametrize("before", [True, False], ids=["before", "after"])
@pytest.mark.parametrize(
    ("owner", "name", "patch", "op"),
    [
        (LlamaRMSNorm, "forward", doubled, "rms_norm"),
        (LlamaMLP, "forward", doubled, "swiglu"),
        (modeling_llama, "rotate_half", doubled, "rope"),
        (modeling_llama, "apply_rotary_pos_emb", lambda _: lambda q, k, *_: (q, k), "rope"),
        (LlamaForCausalLM, "forward", with_mean_logit, "linear_cross_entropy"),
        (nn.Linear, "forward", doubled, "linear_cross_entropy"),
        (loss_utils, "fixed_cross_entropy", doubled, "linear_cross_entropy"),
    ],
    ids=["norm", "mlp", "rotate_half", "rope", "model", "head", "loss"],
)
def test_monkeypatches_take_effect(monkeypatch, owner, name, patch, op, before):
    stock = tiny("llama")
    fused = copy.deepcopy(stock) if before else fuse(copy.deepcopy(stock))
    monkeypatch.setattr(owner, name, patch(getattr(owner, name)))
    assert op not in assert_same_training(stock, fuse(fused) if before else fused, **batch())[2]
    assert op not in {part.op for part in report(fused)}


@pytest.mark.parametrize("by_type", [True, False])
def test_a_loss_that_is_chosen_after_fuse(monkeypatch, by_type):
    stock, fused = tiny_pair("llama")
    if by_type:
        stock.loss_type = fused.loss_type = "ForMaskedLM"
    else:
        own = doubled(loss_utils.ForCausalLMLoss)
        monkeypatch.setitem(loss_utils.LOSS_MAPPING, "ForCausalLM", own)
    for model in (fused, fuse(copy.deepcopy(fused))):
        stock.zero_grad()
        assert assert_same_training(stock, model, **batch())[0].logits is not None
        assert report(model)[0].op is None


def test_global_hooks_run_and_those_of_torch_change_nothing():
    stock, fused = tiny_pair("llama")
    hooked = [part for m in (stock, fused) for part in (m.lm_head, m.model.layers[0].mlp.act_fn)]
    with nn.modules.module.register_module_forward_hook(
        lambda module, _, output: output * 2 if module in hooked else None
    ):
        assert_same_training(stock, fused, **batch())
    with FlopCounterMode(display=False):
        assert fused(**batch()).logits is None


def test_a_shallow_copy_uses_its_own_parts():
    copies = [copy.copy(model) for model in tiny_pair("llama")]
    for model in copies:
        model._modules = dict(model._modules)
        swap_head(model)
    assert assert_same_training(*copies, **batch())[0].logits is None


def test_a_variable_of_an_enclosing_function_is_followed():
    eps, x = 1e-6, torch.randn(3, 8)
    own = subclass(LlamaRMSNorm, lambda self, x: normed(x, eps))(8)
    fuse(nn.Sequential(own, LlamaRMSNorm(8)))
    eps = 50.0
    assert_close(own(x), normed(x, 50.0))


def test_a_pickled_proof_is_made_again(monkeypatch):
    norm, x = fuse(LlamaRMSNorm(8)), torch.randn(3, 8)
    data = pickle.dumps(norm)
    monkeypatch.setattr(LlamaRMSNorm, "forward", doubled(LlamaRMSNorm.forward))
    assert_close(pickle.loads(data)(x), 2 * normed(x))


def test_the_report_prints_a_line_for_like_parts():
    stock, fused = tiny_pair("gemma2")
    lines = [" ".join(line.split()) for line in str(report(fused)).splitlines()]
    assert lines[:2] == [
        "1 (model) loss linear_cross_entropy",
        "2 model.layers.*.self_attn rope rope",
    ]
    assert lines[2].startswith("2 model.layers.*.mlp mlp left alone: it computes no known form")
    assert report(stock)[-1] == Part("model.norm", "norm", None, "fuse has not been called on it")
    assert report(fuse(fused, keep_logits=True))[0].reason == "keep_logits is set"


def test_a_model_is_fused_among_fake_tensors():
    model = tiny("llama")
    with FakeTensorMode():
        fuse(model)
    assert all(part.op for part in report(model))


def test_experts_that_run_their_own_activation_are_reported():
    stock, fused = tiny_pair("mixtral")
    fused.set_experts_implementation("eager")
    assert "swiglu_packed" not in assert_same_training(stock, fused, **batch())[2]
    assert {part.op for part in report(fused) if part.kind == "experts"} == {None}


def test_a_model_with_nothing_to_fuse_is_refused_with_the_reasons():
    with pytest.raises(TypeError, match=r"(?s)BartForCausalLM.*does not use loss_function"):
        fuse(tiny("bart"))
