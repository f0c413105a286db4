"""The networks that the benchmarks of whole models share. They have random weights, and need PyTorch only when built.

Each takes one tensor and gives one. None is given a padding mask, which would keep PyTorch from its fastest attention.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple


class Network(NamedTuple):
    build: Callable[[], Any]
    """Return the PyTorch module."""
    input_shape: tuple[int, ...]
    vocabulary: int = 0
    """The number of different tokens in the input, or 0 if the input is floating-point."""

    def example(self, batch: int | None = None) -> tuple[Any, Any]:
        """Return the module, ready for inference, and an input for it. Both are the same on every call."""
        import torch

        torch.manual_seed(0)
        shape = (batch or self.input_shape[0], *self.input_shape[1:])
        module = self.build().eval()
        for bias in (each for each in module.parameters() if not each.any()):
            torch.nn.init.normal_(bias, std=0.02)  # An exporter would drop a bias of zeros, which flatters ONNX.
        return module, torch.randint(self.vocabulary, shape) if self.vocabulary else torch.randn(shape)


def _timm(name: str, **options: Any) -> Any:
    import timm

    return timm.create_model(name, **options)


def _torchvision(name: str, **options: Any) -> Any:
    import torchvision

    return torchvision.models.get_model(name, **options)


def _transformer(name: str, part: str = "", **settings: Any) -> Any:
    """Return the model of that name in transformers, or one part of it, cut to its last hidden state."""
    import transformers

    from benchmarks.models.modules import LastHiddenState

    config = getattr(transformers, f"{name}Config")(**settings, use_cache=False, attn_implementation="sdpa")
    return LastHiddenState(getattr(transformers, f"{name}Model")(config).get_submodule(part))


def _unet() -> Any:
    from benchmarks.models.modules import UNet

    return UNet()


_LLAMA: dict[str, Any] = {
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
}
_IMAGE = (3, 224, 224)

NETWORKS = {
    "convnext": Network(partial(_timm, "convnext_tiny"), (32, *_IMAGE)),
    "mobilenet": Network(partial(_timm, "mobilenetv3_large_100"), (1, *_IMAGE)),
    "resnet": Network(partial(_torchvision, "resnet50"), (32, *_IMAGE)),
    "bert": Network(partial(_transformer, "Bert", num_hidden_layers=4), (16, 512), 30522),
    "efficientnet": Network(partial(_timm, "efficientnet_b0"), (32, *_IMAGE)),
    "swin": Network(partial(_timm, "swin_tiny_patch4_window7_224", depths=(2, 2, 2, 2)), (16, *_IMAGE)),
    "vit": Network(partial(_timm, "vit_base_patch16_224", depth=4), (32, *_IMAGE)),
    "llama": Network(
        partial(_transformer, "Llama", num_hidden_layers=2, max_position_embeddings=4096, **_LLAMA), (1, 4096), 32000
    ),
    "gpt2": Network(partial(_transformer, "GPT2", n_layer=4), (4, 1024), 50257),
    "whisper": Network(partial(_transformer, "Whisper", "encoder", encoder_layers=4, d_model=384), (4, 80, 3000)),
    "unet": Network(_unet, (4, 3, 256, 256)),
}
"""The eleven networks that the headline figures are the mean of."""
