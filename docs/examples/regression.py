"""A task of your own: a number, such as an age, from one scan."""

import math

from torch import nn

from locum import extend


class Settings(extend.LabelSettings):
    label: str = extend.option("label", "COLUMN", "The column of numbers.", "Data")


class Regressor(nn.Module):
    def __init__(self, preprocessing):
        super().__init__()
        channels = len(preprocessing.channels)
        voxels = math.prod(math.ceil(side / 4) for side in preprocessing.fixed_shape)
        convolutions = [nn.Conv3d(channels, 8, 3, 2, 1), nn.ReLU(), nn.Conv3d(8, 16, 3, 2, 1), nn.ReLU()]
        self.layers = nn.Sequential(*convolutions, nn.Flatten(), nn.Linear(16 * voxels, 1))
        # This learns the targets' mean and spread, from training cases alone.
        self.scale = nn.BatchNorm1d(1, affine=False)

    def forward(self, scans):
        return [self.layers(scans) * self.scale.running_var.sqrt() + self.scale.running_mean]


def squared_error(network, batch, done):
    """Give the mean squared error, relative to the targets' variance."""
    network.scale(batch["targets"])
    return ((network(batch["scans"])[0] - batch["targets"]).square() / network.scale.running_var).mean()


def r_squared(truth, predicted, weights):
    """Give the share of the variance that is explained, for each row of case weights."""
    variance = extend.weighted_mean(truth**2, weights) - extend.weighted_mean(truth, weights) ** 2
    return 1 - extend.safe_divide(extend.weighted_mean((predicted - truth) ** 2, weights), variance)


TASK = extend.supervised_task(
    "Predict a number from a scan.",
    settings=Settings,
    shape=(8, 32, 32),
    network=Regressor,
    loss=squared_error,
    schedule=extend.Schedule(epochs=50, batch_size=8, learning_rate=3e-3),
    metrics={"r2": ("R²", r_squared)},
)
