"""The two recipes: the paper's, and the one that did best in a few minutes on a CPU."""

from dataclasses import dataclass

from locum.tasks.anomaly.description import Gate, Scaling

L1_WEIGHT = 100  # Against the adversary's loss.
VALIDATION_SHARE = 0.2  # Of the training patients.


@dataclass(frozen=True)
class Preset:
    pretrained: bool  # A light U-Net on a timm encoder, with neighbouring slices, or the paper's seven layers.
    scaling: Scaling
    patch_share: float  # Of a slice's side.
    batch: int
    epochs: float | None  # None follows the data and the device.
    learning_rate: float
    adversary: bool
    dropout: float
    samples: int
    injects: bool
    gate: Gate
    saturation: float
    smooths: bool
    central: bool


PRESETS = {
    "default": Preset(
        pretrained=True,
        scaling="tissue",
        patch_share=0.5,
        batch=16,
        epochs=None,
        learning_rate=2e-3,
        adversary=False,
        dropout=0.25,
        samples=4,
        injects=False,
        gate="soft",
        saturation=1.0,  # Half as bright again as tissue. Fat is far brighter, and no more of a lesion for it.
        smooths=True,
        central=False,
    ),
    "paper": Preset(
        pretrained=False,
        scaling="z-score",
        patch_share=1,
        batch=4,
        epochs=400,
        learning_rate=2e-4,
        adversary=True,
        dropout=0.5,
        samples=8,
        injects=True,
        gate="hard",
        saturation=2.0,  # With no smoothing, this only renames the thresholds.
        smooths=False,
        central=True,
    ),
}
