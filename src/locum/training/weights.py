"""Fetches initial weights, and stores trained ones. Weights that can't be had, or don't fit, stop the run."""

from collections.abc import Callable, Mapping
from functools import cache, partial
from hashlib import sha256
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save
from torch import Tensor, nn

from locum.errors import InputError, error_location
from locum.preprocessing.planner import Choice, Planner
from locum.training.config import NetworkPlan

Weights = Mapping[str, Tensor]
IMAGENET = "resnet18.a1_in1k"
KINETICS = "kinetics400"
FIRST_NETWORK = "network-0.safetensors"
KINETICS_SHA256_PREFIX = "91a641e6"  # As in the published file's name.


def is_local(source: str) -> bool:
    """Say whether a source of weights is a file or a model folder, and not a published name."""
    endings = (".safetensors", ".pt", ".pth", ".bin", ".ckpt")
    return Path(source).is_file() or any(Path(source).glob(FIRST_NETWORK)) or source.lower().endswith(endings)


def is_model(source: str) -> bool:
    return is_local(source) and Path(source).is_dir()


def weights_file(source: str) -> Path:
    return Path(source, FIRST_NETWORK) if is_model(source) else Path(source)


def plan_weights(
    planner: Planner, weights: Choice | None, encoder: Choice | None, default: str, *, on_timm: bool
) -> dict[str, Choice]:
    """Choose a network's initial weights and, if it is built `on_timm`, its encoder. Either can imply the other."""

    def spelled(name: str) -> str:
        return name if is_local(name) else name.lower().removeprefix("timm/")

    encoder = planner.resolve(NetworkPlan, "encoder", encoder)
    if encoder.value and not on_timm:
        raise InputError(
            f"Only the default network takes an encoder. Leave out '{encoder.value}', or --preset and --network."
        )
    why = "Small cohorts learn far sooner from pretrained weights." if default != "none" else "The paper has none."
    implied = Choice(encoder.value, "These are timm's for the encoder.") if encoder.value else Choice(default, why)
    weights = planner.resolve(NetworkPlan, "weights", weights or implied)
    source = spelled(weights.value)
    published = None if source in ("none", KINETICS) or is_local(source) else source.partition(".")[0]
    if on_timm:
        name = spelled(encoder.value or published or IMAGENET).partition(".")[0]
        if published not in (None, name):
            raise InputError(f"The weights '{source}' are not those of the encoder '{name}'. Change both together.")
        why = "The weights are its own." if published and source != IMAGENET else "It is quick, even on a CPU."
        encoder = Choice(name, encoder.reason if encoder.value else why, is_fixed=True)
    return {"weights": Choice(source, weights.reason, is_fixed=True), "encoder": encoder}


def describe_source(source: str) -> str:
    """Describe a source of weights for the report, without its path."""
    if is_model(source):
        return "a saved model that had seen no test scan"
    return "a local file" if is_local(source) else "random" if source == "none" else source


def initialiser(build: Callable[[Weights | None], nn.Module], source: str, option: str) -> Callable[[], nn.Module]:
    """Make a function that builds a network with its initial weights. They are fetched once, when first needed."""
    fetch = cache(partial(get_weights, source))
    return error_location(option)(lambda: build(fetch()))


def get_weights(source: str) -> Weights | None:
    """Give the weights of a published name or a file, the encoder of a model folder, or None for 'none'."""
    if source == "none":
        return None
    if is_model(source):
        names = ((name.partition("encoder.")[2], tensor) for name, tensor in read_weights(weights_file(source)).items())
        return {name.removeprefix("backbone."): tensor for name, tensor in names if name}
    return read_weights(Path(source)) if is_local(source) else fetch_weights(source)


def fetch_weights(name: str) -> Weights:
    """Download the weights of `kinetics400` or of any timm name, unless their publisher's cache has them."""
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
    """Read a safetensors file. The only pickle that is opened is torchvision's Kinetics file, known by its checksum."""
    try:
        return load_file(path)
    except (SafetensorError, OSError) as error:
        if path.is_file() and sha256(path.read_bytes()).hexdigest().startswith(KINETICS_SHA256_PREFIX):
            return torch.load(path, map_location="cpu", weights_only=True)
        raise InputError(
            f"{path} is missing, or is not a whole safetensors file. Pickles (.pt, .pth) can run code, so they are"
            " not opened. Convert one that you trust: safetensors.torch.save_file(torch.load(OLD), 'NEW.safetensors')."
        ) from error


def load_pretrained(network: nn.Module, weights: Weights, colours: Tensor | None = None) -> nn.Module:
    """Fill every tensor of the network. Filters made for RGB or grey are spread over the channels that it reads.

    `colours` (3 × channels) is each colour's share in each channel. By default the shares are even.
    """
    fitted = {}
    for name, own in network.state_dict().items():
        given = weights.get(name, own if name.endswith("num_batches_tracked") else None)
        if given is not None and given.ndim == own.ndim > 3 and given.shape[1] == 1 != own.shape[1]:
            given = given.repeat_interleave(3, dim=1) / 3
        if given is not None and given.ndim == own.ndim > 3 and given.shape[1] == 3 != own.shape[1]:
            spread = _evenly(own.shape[1]) if colours is None else colours
            given = torch.einsum("oc...,ci->oi...", given.float(), spread)
        if given is not None and given.ndim == own.ndim > 3 and own.shape[1] % given.shape[1] == 0:
            views = own.shape[1] // given.shape[1]  # The network may read several views of each scan.
            given = torch.cat([given / views] * views, dim=1)
        if given is None or given.shape != own.shape:
            raise InputError(
                f"the weights do not fit this network: they have no '{name}' of shape {tuple(own.shape)}. Pretrained"
                " weights need their own --encoder, at its standard width; 'none' starts from random weights."
            )
        fitted[name] = given
    network.load_state_dict(fitted)
    return network


def _evenly(channels: int) -> Tensor:
    shares = torch.ones(3, channels) if channels % 3 else torch.eye(3).repeat(1, channels // 3)
    return shares / shares.sum(dim=1, keepdim=True)


def safetensors_bytes(tensors: Weights) -> bytes:
    """Serialise tensors. safetensors' own file writer is not atomic, and makes a file that colleagues cannot read."""
    return save({name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()})
