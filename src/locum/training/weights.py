"""Fetches initial weights, and stores trained ones. Weights that can't be had, or don't fit, stop the run."""

import json
from collections.abc import Mapping
from hashlib import sha256
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save
from torch import Tensor, nn

from locum.errors import InputError

Weights = Mapping[str, Tensor]
IMAGENET = "resnet18.a1_in1k"
KINETICS = "kinetics400"
KINETICS_SHA256_PREFIX = "91a641e6"  # As in the published file's name.


def is_model(source: Path | str) -> bool:
    return (Path(source) / "model.json").is_file()


def is_local(source: str) -> bool:
    """A file, or the folder of a pre-trained model, and not a published name."""
    endings = (".safetensors", ".pt", ".pth", ".bin", ".ckpt")
    return Path(source).is_file() or is_model(source) or source.lower().endswith(endings)


def weights_file(source: Path | str) -> Path:
    return Path(source, "network-0.safetensors") if is_model(source) else Path(source)


def saved_description(model: Path | str) -> dict[str, Any]:
    return json.loads(Path(model, "model.json").read_bytes())["description"]


def choose_start(weights: str | None, encoder: str | None, standard: str, *, on_timm: bool) -> tuple[str, str | None]:
    """Where a network's initial weights come from and, if it is built `on_timm`, which network of timm's that is."""
    given = weights or encoder or standard
    source = given if is_local(given) else _spelled(given)
    if not on_timm:
        if encoder:
            raise InputError(
                f"Only the default network takes an encoder. Leave out '{encoder}', or --preset and --network."
            )
        return source, None
    if encoder:
        name = _spelled(encoder)
    elif is_model(source):
        name = saved_description(source)["architecture"]["encoder"] or IMAGENET
    else:
        name = IMAGENET if source in ("none", KINETICS) or is_local(source) else source
    return source, name.partition(".")[0]


def _spelled(name: str) -> str:
    return name.lower().removeprefix("timm/")


def describe_source(source: str) -> str:
    """It goes in the report, so it names no path."""
    if is_model(source):
        return "the weights of a saved model that had seen no test scan"
    return "weights in a local file" if is_local(source) else f"{'random' if source == 'none' else source} weights"


def get_weights(source: str) -> Weights | None:
    if source == "none":
        return None
    if is_model(source):
        names = ((name.partition("encoder.")[2], tensor) for name, tensor in read_weights(weights_file(source)).items())
        return {name.removeprefix("backbone."): tensor for name, tensor in names if name}
    return read_weights(Path(source)) if is_local(source) else fetch_weights(source)


def fetch_weights(name: str) -> Weights:
    """Downloads, or finds in its publisher's cache, torchvision's Kinetics network or any of timm's."""
    try:
        if name == KINETICS:
            from torchvision.models.video import R2Plus1D_18_Weights

            return R2Plus1D_18_Weights.KINETICS400_V1.get_state_dict(progress=False, check_hash=True, weights_only=True)
        import timm

        return timm.create_model(name, pretrained=True).state_dict()
    except Exception as error:  # Each hub client has its own exceptions for a missing network.
        cause = str(error).strip().partition("\n")[0]
        raise InputError(
            f"the weights '{name}' cannot be fetched ({cause}). Name a local file that holds them, or 'none' to start"
            " from random weights."
        ) from error


def read_weights(path: Path) -> Weights:
    """Reads safetensors. The one pickle that is opened is torchvision's own Kinetics file, known by its checksum."""
    try:
        return load_file(path)
    except (SafetensorError, OSError) as error:
        if path.is_file() and sha256(path.read_bytes()).hexdigest().startswith(KINETICS_SHA256_PREFIX):
            return torch.load(path, map_location="cpu", weights_only=True)
        raise InputError(
            f"{path} is missing, or is not a whole safetensors file. Pickles (.pt, .pth) can run code, so they"
            " stay shut. Convert one that you trust: safetensors.torch.save_file(torch.load(OLD), 'NEW.safetensors')."
        ) from error


def load_pretrained(network: nn.Module, weights: Weights, colours: Tensor | None = None) -> None:
    """Fills every tensor of the network. Filters made for RGB or grey are spread over however many channels it reads.

    `colours` says how, as 3 × channels. By default they are spread evenly.
    """
    fitted = {}
    for name, own in network.state_dict().items():
        given = weights.get(name, own if name.endswith("num_batches_tracked") else None)
        if given is not None and given.ndim == own.ndim > 3 and given.shape[1] == 1 != own.shape[1]:
            given = given.repeat_interleave(3, dim=1) / 3
        if given is not None and given.ndim == own.ndim > 3 and given.shape[1] == 3 != own.shape[1]:
            spread = _evenly(own.shape[1]) if colours is None else colours
            given = torch.einsum("oc...,ci->oi...", given.float(), spread)
        if given is None or given.shape != own.shape:
            raise InputError(
                f"the weights do not fit this network: they have no '{name}' of shape {tuple(own.shape)}. Pretrained"
                " weights need their own --encoder, at its standard width; 'none' starts from random weights."
            )
        fitted[name] = given
    network.load_state_dict(fitted)


def _evenly(channels: int) -> Tensor:
    shares = torch.ones(3, channels) if channels % 3 else torch.eye(3).repeat(1, channels // 3)
    return shares / shares.sum(dim=1, keepdim=True)


def safetensors_bytes(tensors: Weights) -> bytes:
    """In safetensors' format, whose own writer is not atomic and makes a file that colleagues cannot read."""
    return save({name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()})
