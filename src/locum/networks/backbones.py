"""Builds timm's networks as encoders, and inflates a ResNet to 3D."""

from typing import Any

import torch
from torch import nn

from locum.errors import InputError, suggestion
from locum.networks.convolution import Conv3d

ANY_SIZE = {  # These options let a family of transformers take any input size.
    ("vision_transformer", "deit", "eva"): {"dynamic_img_size": True, "dynamic_img_pad": True},
    ("swin_transformer", "swin_transformer_v2"): {"strict_img_size": False},
}


def timm_features(
    name: str, channels: int, width: int | None, stages: tuple[int, ...] = (), sides: tuple[int, ...] = ()
) -> Any:
    """Build a timm network that ends after the last of `stages`, with its weights named as published.

    `width` narrows a ResNet. `sides` are the rows and columns of its input, if those never change.
    """
    import timm  # The import takes seconds, and the other networks do not need it.

    # Given a hub's address or a folder, timm would download or read from there, so only its own list is allowed.
    if name not in timm.list_models():
        raise InputError(f"timm has no network named '{name}'. {suggestion(name, timm.list_models())}")
    options: dict[str, Any] = {"channels": tuple(width * 2**stage for stage in range(4))} if width else {}
    options |= {"out_indices": stages} if stages else {}
    published = timm.models.get_pretrained_cfg(name)
    if published and published.fixed_input_size and sides != (size := tuple(published.input_size[1:])):
        if not (any_size := [own for kinds, own in ANY_SIZE.items() if timm.models.is_model_in_modules(name, kinds)]):
            resized = f", or give --size SLICES,{size[0]},{size[1]}" if sides else ""
            raise InputError(f"timm's '{name}' takes one picture size only. Choose a CNN, a ViT or a Swin{resized}.")
        options |= any_size[0]
    try:
        return timm.create_model(name, in_chans=channels, features_only=True, feature_cls="getter", **options)
    except (TypeError, AttributeError, RuntimeError) as error:
        remedy = "Leave out --width, which is for ResNets." if width else "Choose another."
        raise InputError(f"timm's '{name}' cannot serve as an encoder here ({error}). {remedy}") from error


def inflate(resnet: nn.Module) -> None:
    """Convert a ResNet to 3D in place. Each 2D filter becomes the middle slice of a 3D one whose others are zero.

    The stem keeps every slice, and the later stages halve their number.
    """
    for parent in list(resnet.modules()):
        for name, child in parent.named_children():
            if isinstance(child, nn.Conv2d):
                setattr(parent, name, _inflated(child, keeps_slices=parent is resnet))
            elif isinstance(child, nn.BatchNorm2d):
                norm = nn.BatchNorm3d(child.num_features, child.eps)
                norm.load_state_dict(child.state_dict())
                setattr(parent, name, norm)
            elif isinstance(child, nn.MaxPool2d):
                setattr(parent, name, nn.MaxPool3d((1, 3, 3), (1, 2, 2), (0, 1, 1)))


def _inflated(flat: nn.Conv2d, *, keeps_slices: bool) -> nn.Conv3d:
    side, stride, depth = flat.kernel_size[0], flat.stride[0], min(flat.kernel_size[0], 3)
    strides, padding = (1 if keeps_slices else stride, stride, stride), (depth // 2, side // 2, side // 2)
    channels = flat.in_channels, flat.out_channels
    deep = Conv3d(*channels, (depth, side, side), strides, padding, groups=flat.groups, bias=False)
    with torch.no_grad():
        deep.weight.zero_()[:, :, depth // 2] = flat.weight
    return deep
