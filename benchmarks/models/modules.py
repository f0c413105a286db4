"""The PyTorch modules that the benchmarks' networks need and no library has."""

from typing import Any

import torch
from torch import nn


class LastHiddenState(nn.Module):  # type: ignore[misc]
    """A model from transformers that gives one tensor in place of a record."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: Any) -> Any:
        return self.model(x).last_hidden_state


class UNet(nn.Module):  # type: ignore[misc]
    """A U-Net of three levels. It goes up once by a transposed convolution, and once by a nearest resize."""

    def __init__(self, width: int = 64) -> None:
        super().__init__()
        self.down = nn.ModuleList([_block(3, width), _block(width, 2 * width), _block(2 * width, 4 * width)])
        self.enlarge = nn.ConvTranspose2d(4 * width, 2 * width, 2, stride=2)
        self.up = nn.ModuleList([_block(4 * width, 2 * width), _block(3 * width, width)])
        self.head = nn.Conv2d(width, 3, 1)

    def forward(self, x: Any) -> Any:
        fine = self.down[0](x)
        middle = self.down[1](nn.functional.max_pool2d(fine, 2))
        coarse = self.down[2](nn.functional.max_pool2d(middle, 2))
        middle = self.up[0](torch.cat([self.enlarge(coarse), middle], 1))
        fine = self.up[1](torch.cat([nn.functional.interpolate(middle, scale_factor=2.0), fine], 1))
        return self.head(fine)


def _block(in_channels: int, channels: int) -> Any:
    layers = []
    for inputs in (in_channels, channels):
        layers += [nn.Conv2d(inputs, channels, 3, padding=1), nn.GroupNorm(8, channels), nn.SiLU()]
    return nn.Sequential(*layers)
