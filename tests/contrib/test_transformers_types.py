"""Fused models of many types against unmodified ones. `make test-transformers` takes all types."""

import copy
import os
from collections import Counter

import pytest
import torch
from torch.testing import assert_close
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from dtensor_rules.contrib.transformers import fuse, report
from tests.contrib.tiny_models import (
    assert_same_training,
    batch,
    gradients,
    run,
    tiny,
    tiny_pair,
)

pytestmark = pytest.mark.filterwarnings("ignore")  # transformers' own, about each model

LOSS = "linear_cross_entropy"
DENSE = {"rms_norm": 5, "rope": 4, "swiglu": 2, LOSS: 1}
PACKED = {"rms_norm": 5, "rope": 4, "swiglu_packed": 2, LOSS: 1}
# How often each op runs in a model of two layers.
SAMPLE = {
    "mistral": DENSE,
    "qwen2": DENSE,
    "qwen3": DENSE | {"rms_norm": 9},
    "qwen3_moe": PACKED | {"rms_norm": 9},  # a router loss
    "phi3": PACKED,  # RoPE on part of each head
    "gemma2": {"rms_norm": 9, "rope": 4, LOSS: 1},  # a norm's offset, and a soft cap
    "gemma3_text": {"rms_norm": 13, "rope": 4, LOSS: 1},
    "gemma4_text": {"rms_norm": 18, "rope": 4, LOSS: 1},  # RoPE of one tensor, norms with no weight
    "granite": DENSE,  # divides its logits
    "cohere": {"rope": 4, "swiglu": 2, LOSS: 1},  # multiplies them, and turns neighbours
    "glm4": PACKED | {"rms_norm": 9},  # turns neighbours in part of each head
    "deepseek_v3": {"rms_norm": 9, "rope": 4, "swiglu": 2, "swiglu_packed": 1, LOSS: 1},
    "gpt_oss": {"rms_norm": 5, "rope": 4, LOSS: 1},  # its experts clamp
    "olmo2": DENSE | {"rms_norm": 9},  # casts last
    "nanochat": {"rms_norm": 10, LOSS: 1},  # turns the other way
    "phi": {"rope": 4, LOSS: 1},  # a head with a bias
    "bamba": {"rms_norm": 5, "rope": 2, "swiglu": 2, LOSS: 1},  # adds a z-loss from its logits
    "bert": {"cross_entropy": 1},
}


def compare(stock):
    """The calls of the fused ops, after comparing a training step and an evaluation."""
    fused, inputs = fuse(copy.deepcopy(stock)), batch() | {"use_cache": False}
    got, expected, calls = assert_same_training(stock, fused, **inputs)
    assert set(calls) == {part.op for part in report(fused)} - {None}
    assert got.keys() | {"logits"} == expected.keys()
    if got.logits is not None:
        assert_close(got.logits, expected.logits)
    with torch.no_grad():
        assert_close(fused.eval()(**inputs).loss, stock.eval()(**inputs).loss)
    return calls, got.logits is None


@pytest.mark.parametrize("model_type", SAMPLE)
def test_loss_and_gradients_match(model_type):
    calls, without_logits = compare(tiny(model_type))
    assert calls == SAMPLE[model_type]
    assert without_logits == (model_type not in ("bamba", "bert"))


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("model_type", ["gemma2", "phi3", "granite", "olmo2", "phi"])
def test_bfloat16_is_as_close_to_float32_as_unmodified_bfloat16(model_type, autocast):
    exact, fused = tiny_pair(model_type)
    stock, errors, dtypes = copy.deepcopy(exact), [], []
    run(exact, **batch())
    for model in (stock, fused):
        model.to(torch.float32 if autocast else torch.bfloat16)
        with torch.autocast("cpu", enabled=autocast):
            output = model(**batch(), output_hidden_states=True)
        output.loss.backward()
        dtypes.append([tensor.dtype for tensor in (output.loss, *output.hidden_states)])
        pairs = zip(gradients(model).values(), gradients(exact).values(), strict=True)
        errors.append(torch.cat([(a - b).flatten() for a, b in pairs]).norm())
    assert dtypes[0] == dtypes[1]
    assert errors[1] < 1.25 * errors[0]


def runs_unmodified(model_type):
    try:
        model = tiny(model_type)
        run(copy.deepcopy(model), **batch(), use_cache=False)
    except Exception:  # a config that these sizes do not fit, or a model that needs other inputs
        return None
    return model


if os.environ.get("ALL_MODEL_TYPES"):

    def test_all_types():
        counts, failures = Counter(), {}
        for model_type in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
            counts["types"] += 1
            if (model := runs_unmodified(model_type)) is None:
                continue
            counts["run at a tiny size"] += 1
            try:
                calls, without_logits = compare(model)
            except Exception as error:
                if "holds no module with a fused form" not in str(error):
                    failures[model_type] = error
                continue
            swiglu = bool(calls.keys() & {"swiglu", "swiglu_packed"})
            parts = {"rms_norm": "rms_norm" in calls, "rope": "rope" in calls, "swiglu": swiglu}
            layers = any(parts.values())
            parts["loss without logits"] = without_logits
            parts |= {"all four": all(parts.values()), "any op": True, "a layer's op": layers}
            counts.update(name for name, has in parts.items() if has)
        print("", *(f"{count:4} {name}" for name, count in counts.items()), sep="\n")
        assert not failures
        assert counts["a layer's op"] >= 120
        assert counts["all four"] >= 60
