"""The operators that the general matrix-product families serve, on either device."""

from tuner.ops.conv1d import Conv1d
from tuner.ops.conv2d import Conv2d
from tuner.ops.conv3d import Conv3d
from tuner.ops.conv_transpose1d import ConvTranspose1d
from tuner.ops.conv_transpose2d import ConvTranspose2d
from tuner.ops.gated_matmul import GatedMatmul
from tuner.ops.matmul import Matmul

PRODUCTS = (Matmul, GatedMatmul, Conv1d, Conv2d, Conv3d, ConvTranspose1d, ConvTranspose2d)
