"""What changes between photographs of one eye. Crops are batch × 1 × side × side, about 0 ± 1; vessels are dark."""

import torch
from torch import Tensor
from torch.nn import functional

MOST_BLUR = 2.5  # Pixels.
MOST_NOISE = 0.8
LESIONS = (  # The grain in pixels, the chance that a crop has any, and their darkest and brightest.
    (3, 0.35, 0.5, 5.0),  # Hard exudates and drusen.
    (5, 0.2, -4.0, -1.0),  # Dot haemorrhages.
    (14, 0.35, -4.0, 3.0),  # Blots, cotton wool and laser scars.
    (48, 0.2, -0.5, 0.5),  # Haze, which hides the vessels.
)
EDGE_CHANCE = 0.3


def vary_quality(crops: Tensor) -> Tensor:
    """Blur, uneven light, a texture such as the choroid's, and noise."""
    widths = 0.3 + MOST_BLUR * _uniform(crops, 0, 1) ** 2
    taps = (-0.5 * (torch.arange(-6, 7, device=crops.device) / widths) ** 2).softmax(dim=3)
    across = functional.conv2d(crops.transpose(0, 1), taps, padding="same", groups=len(crops))
    blurred = functional.conv2d(across, taps.transpose(2, 3), padding="same", groups=len(crops)).transpose(0, 1)
    contrast = (0.3 * _noise(crops, 64) + _uniform(crops, -0.5, 0.3)).exp()
    texture = _noise(crops, 8) * _uniform(crops, 0, 0.6) + _noise(crops, 2) * _uniform(crops, 0, MOST_NOISE)
    return (blurred * contrast + texture * (crops != 0)).clamp(-5, 5)


def add_disease(crops: Tensor) -> Tensor:
    """Clusters of lesions, and the edge of the field, which is near every match when the overlap is small."""
    inside = crops != 0
    for grain, chance, darkest, brightest in LESIONS:
        cover = (2 * (_noise(crops, grain) + 0.7 * _noise(crops, 48) - _uniform(crops, 0.8, 1.8))).clamp(0, 1)
        crops = crops.lerp(_uniform(crops, darkest, brightest), cover * (_uniform(crops, 0, 1) < chance))
    heading, place = _uniform(crops, 0, 2 * torch.pi), torch.linspace(-1, 1, crops.shape[3], device=crops.device)
    beyond = heading.cos() * place + heading.sin() * place[:, None] > _uniform(crops, 0.1, 0.9)
    return crops * (inside & ~(beyond & (_uniform(crops, 0, 1) < EDGE_CHANCE)))


def _noise(crops: Tensor, grain: int) -> Tensor:
    """Smooth over about `grain` pixels."""
    knots = crops.shape[3] // grain + 2
    coarse = torch.randn(len(crops), 1, knots, knots, device=crops.device)
    return functional.interpolate(coarse, crops.shape[2:], mode="bilinear")


def _uniform(crops: Tensor, low: float, high: float) -> Tensor:
    return low + (high - low) * torch.rand(len(crops), 1, 1, 1, device=crops.device)
