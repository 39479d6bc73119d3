"""MONAI's Swin UNETR as a keypoint network, and the heads that pre-train it."""

from monai.networks.nets import SwinUNETR
from torch import Tensor, nn
from torch.nn import functional

from locum.networks.keypoints import RARE

QUARTER_TURNS = 4


class SwinRetina(nn.Module):
    """Gives a heat map's logits, and descriptors at an eighth of the size. If `light`, 2 × 2 pixels are one."""

    def __init__(self, width: int, dropout: float, descriptor: int, *, light: bool) -> None:
        super().__init__()
        self.folding, self.deepest = 2 if light else 1, 16 * width
        self.unetr = SwinUNETR(
            in_channels=self.folding**2,
            out_channels=self.folding**2,
            feature_size=width,
            norm_name="batch" if light else "instance",
            drop_rate=dropout,
            spatial_dims=2,
        )
        self.descriptor = nn.Conv2d(4 * width // self.folding, descriptor, 3, padding=1)

    def forward(self, pixels: Tensor) -> list[Tensor]:
        picture, eighth, _ = self.levels(pixels)
        return [picture + RARE, self.descriptor(eighth)]

    def levels(self, pixels: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The output, the decoder's features at an eighth, and the encoder's last. MONAI gives only the first."""
        unetr, folded = self.unetr, functional.pixel_unshuffle(pixels, self.folding)
        hidden = unetr.swinViT(folded)
        coarse = unetr.decoder4(unetr.decoder5(unetr.encoder10(hidden[4]), hidden[3]), unetr.encoder4(hidden[2]))
        middle = unetr.decoder3(coarse, unetr.encoder3(hidden[1]))
        fine = unetr.decoder1(unetr.decoder2(middle, unetr.encoder2(hidden[0])), unetr.encoder1(folded))
        return (
            functional.pixel_shuffle(unetr.out(fine), self.folding),
            middle if self.folding > 1 else coarse,
            hidden[4],
        )


class Pretrainer(nn.Module):
    """Gives the picture with its holes filled in, and logits for how it was turned."""

    def __init__(self, network: SwinRetina) -> None:
        super().__init__()
        self.network, self.turns = network, nn.Linear(network.deepest, QUARTER_TURNS)

    def forward(self, pixels: Tensor) -> list[Tensor]:
        picture, _, deepest = self.network.levels(pixels)
        return [picture, self.turns(deepest.mean((2, 3)))]
