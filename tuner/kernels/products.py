"""The operators that the general matrix-product families serve, on either device."""

from tuner.ops.conv1d import Conv1d
from tuner.ops.conv2d import Conv2d
from tuner.ops.conv3d import Conv3d
from tuner.ops.conv_transpose1d import ConvTranspose1d
from tuner.ops.conv_transpose2d import ConvTranspose2d
from tuner.ops.dequant_matmul import DequantMatmul
from tuner.ops.gated_matmul import GatedMatmul
from tuner.ops.grouped_matmul import GroupedMatmul
from tuner.ops.matmul import Matmul
from tuner.ops.scaled_matmul import ScaledMatmul

PRODUCTS = (Matmul, GatedMatmul, Conv1d, Conv2d, Conv3d, ConvTranspose1d, ConvTranspose2d)
LINEARS = (ScaledMatmul, DequantMatmul, GroupedMatmul)
