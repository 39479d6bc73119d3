"""Builds the network that a study or a saved model describes."""

from torch import nn

from locum.networks.keypoints import LightRetina, NoKeypoints, SuperRetina
from locum.tasks.match.description import Architecture


def build_network(plan: Architecture) -> nn.Module:
    if plan.network == "rootsift":
        return NoKeypoints()
    if plan.network == "cnn":
        return (LightRetina if plan.light else SuperRetina)(plan.width, plan.kernels, plan.descriptor)
    from locum.networks.swin import SwinRetina  # MONAI takes seconds to import.

    return SwinRetina(plan.width, plan.dropout, plan.descriptor, light=plan.light)
