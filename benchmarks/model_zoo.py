"""Models of transformers and torchvision at a tiny size, each with a batch and its loss.

Dropout is off, so that two runs can be compared.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn
from torch.nn import functional as F

ROWS = 4
_WORDS = 50


@dataclass
class Workload:
    """Each tensor of the batch has a row for each sample."""

    model: nn.Module
    batch: dict[str, torch.Tensor]
    loss: Callable[..., torch.Tensor]
    widest: torch.dtype = torch.float64  # that its kernels take


MODELS: dict[str, tuple[str, Callable[[], Workload]]] = {}


def _model(name: str, kind: str) -> Callable[[Callable[[], Workload]], None]:
    return lambda build: MODELS.update({name: (kind, build)})


def _own_loss(class_name: str, batch: dict[str, torch.Tensor], **settings: Any) -> Workload:
    import transformers

    cls = getattr(transformers, class_name)
    config = cls.config_class(**settings)
    for name, value in vars(config).items():
        if isinstance(value, float) and ("drop" in name or "jitter" in name):
            setattr(config, name, 0.0)
    return Workload(cls(config), batch, lambda model, **batch: model(**batch).loss)


def _text() -> dict[str, torch.Tensor]:
    tokens = torch.randint(3, _WORDS, (ROWS, 8))
    return {"input_ids": tokens, "labels": tokens.clone()}


_SIZES = {"vocab_size": _WORDS, "hidden_size": 24, "num_hidden_layers": 2}
_ENCODER = {**_SIZES, "intermediate_size": 40, "num_attention_heads": 2}
_DECODER = {**_ENCODER, "num_key_value_heads": 1, "use_cache": False}


@_model("Llama", "language model")
def _llama() -> Workload:
    return _own_loss("LlamaForCausalLM", _text(), **_DECODER)


@_model("BERT", "masked language model")
def _bert() -> Workload:
    return _own_loss("BertForMaskedLM", _text(), **_ENCODER)


@_model("T5", "encoder and decoder")
def _t5() -> Workload:
    sizes = {"d_model": 24, "d_kv": 12, "d_ff": 40, "num_layers": 2, "num_heads": 2}
    tokens = {"vocab_size": _WORDS, "decoder_start_token_id": 0, "use_cache": False}
    return _own_loss("T5ForConditionalGeneration", _text(), **sizes, **tokens)


@_model("Mamba", "state-space model")
def _mamba() -> Workload:
    return _own_loss("MambaForCausalLM", _text(), **_SIZES, state_size=6, use_cache=False)


@_model("Mamba-2", "state-space model")
def _mamba2() -> Workload:
    sizes = {"state_size": 6, "num_heads": 6, "head_dim": 8, "n_groups": 1, "chunk_size": 4}
    return _own_loss("Mamba2ForCausalLM", _text(), **_SIZES, **sizes, use_cache=False)


@_model("Mixtral", "mixture of experts")
def _mixtral() -> Workload:
    made = _own_loss("MixtralForCausalLM", _text(), **_DECODER, num_local_experts=4)
    return replace(made, widest=torch.float32)


@_model("BLOOM", "language model")
def _bloom() -> Workload:
    sizes = {"vocab_size": _WORDS, "hidden_size": 24, "n_layer": 2, "n_head": 2}
    return _own_loss("BloomForCausalLM", _text(), **sizes, use_cache=False)


@_model("Whisper", "speech recognition")
def _whisper() -> Workload:
    sizes = {"d_model": 24, "num_mel_bins": 10, "max_source_positions": 12, "vocab_size": _WORDS}
    for side in ("encoder", "decoder"):
        sizes |= {f"{side}_layers": 1, f"{side}_attention_heads": 2, f"{side}_ffn_dim": 40}
    tokens = dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id"), 0)
    batch = {"input_features": torch.randn(ROWS, 10, 24), "labels": _text()["labels"]}
    settings = {"decoder_start_token_id": 1, "use_cache": False, **sizes, **tokens}
    return _own_loss("WhisperForConditionalGeneration", batch, **settings)


@_model("Wav2Vec2", "speech recognition")
def _wav2vec2() -> Workload:
    layers = {"conv_dim": (8, 8), "conv_kernel": (10, 3), "conv_stride": (5, 2)}
    positions = {"num_conv_pos_embeddings": 4, "num_conv_pos_embedding_groups": 2}
    batch = {"input_values": torch.randn(ROWS, 200), "labels": _text()["labels"][:, :5].clone()}
    settings = {"mask_time_prob": 0.0, **_ENCODER, **layers, **positions}
    return _own_loss("Wav2Vec2ForCTC", batch, **settings)


@_model("AST", "audio classifier")
def _ast() -> Workload:
    sizes = {"num_mel_bins": 12, "max_length": 20, "patch_size": 4, "num_labels": 5}
    strides = {"frequency_stride": 3, "time_stride": 3}
    batch = {"input_values": torch.randn(ROWS, 20, 12), "labels": torch.randint(5, (ROWS,))}
    return _own_loss("ASTForAudioClassification", batch, **_ENCODER, **sizes, **strides)


@_model("SegFormer", "segmenter")
def _segformer() -> Workload:
    stages = {"num_encoder_blocks": 2, "depths": [1, 1], "hidden_sizes": [8, 12]}
    stages |= {"sr_ratios": [2, 1], "patch_sizes": [7, 3], "strides": [4, 2]}
    stages |= {"num_attention_heads": [1, 2], "mlp_ratios": [2, 2], "decoder_hidden_size": 10}
    batch = {
        "pixel_values": torch.randn(ROWS, 3, 24, 24),
        "labels": torch.randint(5, (ROWS, 24, 24)),
    }
    return _own_loss("SegformerForSemanticSegmentation", batch, **stages, num_labels=5)


def _classifier(model: nn.Module, *shape: int) -> Workload:
    batch = {"images": torch.randn(ROWS, 3, *shape), "labels": torch.randint(5, (ROWS,))}
    return Workload(
        model, batch, lambda model, images, labels: F.cross_entropy(model(images), labels)
    )


@_model("ResNet", "image classifier")
def _resnet() -> Workload:
    from torchvision.models import resnet

    return _classifier(resnet.ResNet(resnet.BasicBlock, [1] * 4, num_classes=5), 64, 64)


@_model("MobileNetV3", "image classifier")
def _mobilenet() -> Workload:
    from torchvision.models import mobilenet_v3_small

    return _classifier(mobilenet_v3_small(width_mult=0.25, dropout=0.0, num_classes=5), 64, 64)


@_model("Swin", "image classifier")
def _swin() -> Workload:
    from torchvision.models import SwinTransformer

    model = SwinTransformer(
        [2, 2], 12, [2, 2], [2, 2], [3, 3], stochastic_depth_prob=0.0, num_classes=5
    )
    return _classifier(model, 20, 20)


def _detection(model: nn.Module) -> Workload:
    corners = 20 * torch.rand(ROWS, 3, 2)
    batch = {
        "images": torch.rand(ROWS, 3, 48, 48),
        "boxes": torch.cat([corners, corners + 12 + 12 * torch.rand(ROWS, 3, 2)], -1),
        "labels": torch.randint(1, 4, (ROWS, 3)),
    }

    def loss(model: nn.Module, images: Any, boxes: Any, labels: Any) -> Any:
        targets = [{"boxes": boxes[i], "labels": labels[i]} for i in range(ROWS)]
        return sum(model([images[i] for i in range(ROWS)], targets).values())

    return Workload(model, batch, loss)


def _detector_parts(sizes: tuple[int, ...], ratios: tuple[float, ...]) -> tuple[Any, Any]:
    from torchvision.models.detection.anchor_utils import AnchorGenerator

    backbone: Any = nn.Sequential(
        *(nn.Conv2d(3, 16, 3, 2, 1), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(16, 32, 3, 2, 1))
    )
    backbone.out_channels = 32
    return backbone, AnchorGenerator((sizes,), (ratios,))


@_model("RetinaNet", "detector")
def _retinanet() -> Workload:
    from torchvision.models.detection import RetinaNet

    backbone, anchors = _detector_parts((12, 24), (0.5, 1.0, 2.0))
    return _detection(RetinaNet(backbone, 4, 48, 48, anchor_generator=anchors))


@_model("Faster R-CNN", "detector")
def _faster_rcnn() -> Workload:
    from torchvision.models.detection import FasterRCNN
    from torchvision.ops import MultiScaleRoIAlign

    backbone, anchors = _detector_parts((12, 24), (0.5, 1.0, 2.0))
    pool = MultiScaleRoIAlign(["0"], 2, 2)
    parts = {"rpn_anchor_generator": anchors, "box_roi_pool": pool, "rpn_post_nms_top_n_train": 12}
    return _detection(FasterRCNN(backbone, 4, 48, 48, **parts))


def build(name: str) -> Workload:
    """The same in every process."""
    torch.manual_seed(0)
    made = MODELS[name][1]()
    made.model.train()
    return made
