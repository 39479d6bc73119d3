"""A conventional MONAI pipeline: a residual 2D U-Net on cached volumes, Dice with cross-entropy, and a cosine schedule.

    monai_unet.py train DATASET FOLDER MINUTES SEED
    monai_unet.py predict FOLDER IMAGES OUT mirror|plain

Its loading and caching are not counted against the budget.
"""

import math
import sys
from pathlib import Path
from time import monotonic

import nibabel
import torch
from monai import transforms
from monai.data import CacheDataset, DataLoader
from monai.inferers import SliceInferer
from monai.losses import DiceCELoss
from monai.networks.nets import UNet
from monai.utils import set_determinism
from safetensors.torch import load_file, save_file

PATCH, CASES, PATCHES_A_CASE, LEARNING_RATE = 96, 8, 2, 2e-3
KEYS = ("image", "label")


def network() -> torch.nn.Module:
    unet = UNet(2, 1, 2, (16, 32, 64, 128, 256), (2, 2, 2, 2), num_res_units=2, norm="batch")
    return unet.to(memory_format=torch.channels_last)


def train(dataset: str, folder: str, minutes: str, seed: str) -> None:
    set_determinism(int(seed))
    cases = [
        {"image": Path(dataset, "imagesTr", label.name.replace(".nii", "_0000.nii")), "label": label}
        for label in sorted(Path(dataset, "labelsTr").iterdir())
    ]
    steps = [
        transforms.LoadImaged(KEYS, ensure_channel_first=True),
        transforms.NormalizeIntensityd("image", nonzero=True),
        transforms.FgBgToIndicesd("label"),
        transforms.RandCropByPosNegLabeld(
            KEYS,
            "label",
            (PATCH, PATCH, 1),
            num_samples=PATCHES_A_CASE,
            fg_indices_key="label_fg_indices",
            bg_indices_key="label_bg_indices",
        ),
        transforms.SelectItemsd(KEYS),
        transforms.SqueezeDimd(KEYS, -1),
        transforms.RandFlipd(KEYS, 0.5, 0),
        transforms.RandAffined(KEYS, prob=0.3, rotate_range=0.3, scale_range=0.15, mode=("bilinear", "nearest")),
        transforms.RandScaleIntensityd("image", 0.1, prob=0.5),
        transforms.RandShiftIntensityd("image", 0.1, prob=0.5),
    ]
    loader = DataLoader(CacheDataset(cases, transforms.Compose(steps)), batch_size=CASES, shuffle=True, drop_last=True)
    unet, loss = network(), DiceCELoss(include_background=False, to_onehot_y=True, softmax=True, batch=True)
    optimiser = torch.optim.AdamW(unet.parameters(), LEARNING_RATE, fused=True)
    began, batches = monotonic(), (batch for _ in range(10**9) for batch in loader)
    while (done := (monotonic() - began) / (60 * float(minutes))) < 1:
        optimiser.param_groups[0]["lr"] = LEARNING_RATE * (1 + math.cos(math.pi * done)) / 2
        image, label = (each.as_tensor() for each in map(next(batches).get, KEYS))
        with torch.autocast("cpu", enabled=torch.cpu._is_avx512_bf16_supported()):
            logits = unet(image)
        optimiser.zero_grad()
        loss(logits.float(), label).backward()
        optimiser.step()
    save_file({name: each.contiguous() for name, each in unet.state_dict().items()}, Path(folder, "unet.safetensors"))


@torch.inference_mode()
def predict(folder: str, images: str, out: str, mirroring: str) -> None:
    unet = network().eval()
    unet.load_state_dict(load_file(Path(folder, "unet.safetensors")))
    read = transforms.Compose(
        [transforms.LoadImage(ensure_channel_first=True), transforms.NormalizeIntensity(nonzero=True)]
    )
    Path(out).mkdir()
    for path in Path(images).iterdir():
        image = read(path).as_tensor()[None]
        infer = SliceInferer(spatial_dim=2, roi_size=image.shape[2:4], sw_batch_size=8)
        found = infer(image, unet).softmax(1)
        if mirroring == "mirror":
            found += infer(image.flip(2), unet).softmax(1).flip(2)
        mask = nibabel.Nifti1Image(found.argmax(1)[0].byte().numpy(), nibabel.load(path).affine)
        nibabel.save(mask, Path(out, path.name.replace("_0000", "")))


if __name__ == "__main__":
    {"train": train, "predict": predict}[sys.argv[1]](*sys.argv[2:])
