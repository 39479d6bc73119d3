"""Workarounds for two faults of oneDNN, which runs PyTorch's convolutions on a CPU."""

from torch import Tensor, nn
from torch.nn import functional

VECTOR_CHANNELS = 16


def unstride_narrow_shortcuts(network: nn.Module) -> None:
    """Make narrow, strided 1 × 1 convolutions subsample their input first, which gives the same result.

    oneDNN's own kernel writes past its buffer if it reads fewer channels than fill a vector register.
    """
    for layer in (each for each in network.modules() if isinstance(each, nn.Conv2d | nn.Conv3d)):
        is_narrow = layer.in_channels // layer.groups < VECTOR_CHANNELS
        if is_narrow and max(layer.kernel_size) == 1 < max(layer.stride) and not any(layer.padding):
            kept = (..., *(slice(None, None, step) for step in layer.stride))
            layer.stride = (1,) * len(layer.stride)
            layer.register_forward_pre_hook(lambda _, inputs, kept=kept: inputs[0][kept])


class Conv3d(nn.Conv3d):
    """A 3D convolution that pads thin inputs itself. If oneDNN pads two slices in bf16, the gradient is wrong."""

    def forward(self, features: Tensor) -> Tensor:
        slices, rows, columns = map(int, self.padding)
        if not slices or features.shape[2] >= self.kernel_size[0]:
            return super().forward(features)
        padded = functional.pad(features, (0, 0, 0, 0, slices, slices))
        return functional.conv3d(
            padded, self.weight, self.bias, self.stride, (0, rows, columns), self.dilation, self.groups
        )
