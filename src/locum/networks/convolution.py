"""A 3D convolution that is right in bf16 on a CPU."""

from torch import Tensor, nn
from torch.nn import functional


class Conv3d(nn.Conv3d):
    """oneDNN's bf16 kernel gives garbage for the weights' gradient when it has to pad two slices itself."""

    def forward(self, features: Tensor) -> Tensor:
        slices, rows, columns = map(int, self.padding)
        if not slices or features.shape[2] >= self.kernel_size[0]:
            return super().forward(features)
        padded = functional.pad(features, (0, 0, 0, 0, slices, slices))
        return functional.conv3d(
            padded, self.weight, self.bias, self.stride, (0, rows, columns), self.dilation, self.groups
        )
