"""MONAI's Swin UNETR as a keypoint network."""

from monai.networks.nets import SwinUNETR
from torch import Tensor, nn
from torch.nn import functional


class SwinRetina(nn.Module):
    """Maps batch × 1 × rows × columns to a heat map's logits of that shape, and to descriptors at an eighth of it.

    Args:
        width: The feature size, which is a multiple of 12.
        dropout: The rate after the patch embedding, after the attention's projection, and in the MLPs.
        descriptor_size: The channels of the descriptors.
        logit_offset: This is added to the logits.
        light: Whether each 2 × 2 pixels become four channels first, and batch replaces instance normalisation.
    """

    def __init__(self, width: int, dropout: float, descriptor_size: int, logit_offset: float, *, light: bool) -> None:
        super().__init__()
        self.stride, self.deepest, self.logit_offset = 2 if light else 1, 16 * width, logit_offset
        self.unetr = SwinUNETR(
            in_channels=self.stride**2,
            out_channels=self.stride**2,
            feature_size=width,
            norm_name="batch" if light else "instance",
            drop_rate=dropout,
            spatial_dims=2,
        )
        self.descriptor = nn.Conv2d(4 * width // self.stride, descriptor_size, 3, padding=1)

    def forward(self, pixels: Tensor) -> list[Tensor]:
        picture, eighth, _ = self.levels(pixels)
        return [picture + self.logit_offset, self.descriptor(eighth)]

    def levels(self, pixels: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Give the output, the decoder's features at an eighth, and the encoder's last. MONAI gives only the first."""
        unetr, packed = self.unetr, functional.pixel_unshuffle(pixels, self.stride)
        hidden = unetr.swinViT(packed)
        coarse = unetr.decoder4(unetr.decoder5(unetr.encoder10(hidden[4]), hidden[3]), unetr.encoder4(hidden[2]))
        middle = unetr.decoder3(coarse, unetr.encoder3(hidden[1]))
        fine = unetr.decoder1(unetr.decoder2(middle, unetr.encoder2(hidden[0])), unetr.encoder1(packed))
        return functional.pixel_shuffle(unetr.out(fine), self.stride), middle if self.stride > 1 else coarse, hidden[4]
