"""One contract for every encoder, the paper's sizes, and initial weights."""

import pickle
from hashlib import sha256

import pytest
import timm
import torch
from helpers import fixed_shape
from safetensors.torch import save_file
from torchvision.models.video import R2Plus1D_18_Weights, r2plus1d_18

from locum import InputError
from locum.networks.autoencoders import MaskedAutoencoder
from locum.networks.vit import to_patches
from locum.tasks.classify.config import ClassifierNetwork, ClassifyConfig, Saliency
from locum.tasks.classify.method import build_classifier
from locum.training import weights
from locum.training.augmentation import random_affine, random_slices
from locum.training.config import ScanAugmentation
from locum.training.processes import make_fabric


def fetched(architecture, source="none", width=None, kind="volume", channels=1, shape=(4, 32, 32), depth=12):
    sizes = {"width": width or {"vit": 768, "video": 64}.get(architecture), "depth": depth, "dropped_stages": 2}
    switches = {"motion": kind == "clip", "rotation_tta": False, "pooling": "mean"}
    network = ClassifierNetwork(architecture=architecture, encoder="resnet18", **sizes, **switches)
    scans = fixed_shape("abc"[:channels], shape, kind=kind)
    config = ClassifyConfig(
        label="", classes=[*"xyz"], roi=None, centre=None, preprocessing=scans, network=network, saliency=Saliency()
    )
    return build_classifier(config, weights.get_weights(str(source))).eval()


@pytest.fixture(scope="module")
def kinetics():
    network = r2plus1d_18().eval()
    network.fc = torch.nn.Identity()
    return network


@pytest.mark.parametrize("network", ["slices", "vit", "video"])
@pytest.mark.parametrize(
    ("kind", "shape"), [("volume", (10, 32, 40)), ("clip", (2, 32, 32)), ("photograph", (1, 48, 32))]
)
def test_every_network_classifies_and_reconstructs_without_seeing_hidden_patches(network, kind, shape):
    classifier = fetched(network, width=8, kind=kind, channels=2, shape=shape, depth=1)
    scans = torch.randn(2, 2, *shape)
    logits, features = classifier(scans)
    assert logits.shape == (2, 3)
    assert torch.allclose(classifier.head(features), logits)

    autoencoder = MaskedAutoencoder(classifier.encoder, 2, shape, 2).whole.eval()
    visible = torch.tensor([[0, 5, 6], [3, 2, 9]])
    filled = autoencoder(scans.requires_grad_(), visible)
    assert filled.shape == to_patches(scans).shape
    filled.square().sum().backward()
    looked_at = to_patches(scans.grad).abs().sum(dim=2) > 0
    assert looked_at.any(dim=1).all()
    assert not looked_at.scatter(1, visible, False).any()


def test_kinetics_weights_from_a_file_give_torchvisions_features(kinetics, tmp_path):
    save_file(kinetics.state_dict(), tmp_path / "kinetics.safetensors")
    grey = torch.randn(1, 1, 4, 32, 32)
    features = fetched("video", tmp_path / "kinetics.safetensors", kind="clip")(grey)[1]
    assert torch.allclose(features, kinetics(grey.expand(-1, 3, -1, -1, -1)), atol=1e-4)


def test_kinetics_weights_come_from_torchvisions_cache_or_its_own_file(kinetics, tmp_path, monkeypatch):
    name = R2Plus1D_18_Weights.KINETICS400_V1.url.rpartition("/")[2]
    assert weights.KINETICS_SHA256_PREFIX in name
    file = tmp_path / "hub" / "checkpoints" / name
    file.parent.mkdir(parents=True)
    torch.save(kinetics.state_dict(), file)
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    monkeypatch.setattr(weights, "KINETICS_SHA256_PREFIX", sha256(file.read_bytes()).hexdigest()[:8])
    for source in ("kinetics400", file):
        assert torch.equal(
            fetched("video", source, channels=3).encoder.backbone.stem[0].weight, kinetics.stem[0].weight
        )


def test_weights_that_cannot_be_fetched_stop_the_run(tmp_path, monkeypatch):
    def offline(*arguments, **settings):
        raise OSError("no network")

    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    monkeypatch.setattr(torch.hub, "download_url_to_file", offline)
    with pytest.raises(InputError, match=r"cannot be fetched \(no network\).*'none'"):
        fetched("video", "kinetics400")


def test_imagenet_weights_from_a_file_load_whole_or_not_at_all(tmp_path):
    resnet = timm.create_model("resnet18")
    save_file(resnet.state_dict(), tmp_path / "resnet.safetensors")
    loaded = fetched("slices", tmp_path / "resnet.safetensors").encoder.backbone
    assert torch.equal(loaded.layer2[1].conv2.weight, resnet.layer2[1].conv2.weight)
    for network, width in (("slices", 8), ("video", None), ("vit", 8)):
        with pytest.raises(InputError, match="do not fit"):
            fetched(network, tmp_path / "resnet.safetensors", width)


def test_a_users_pickle_is_never_opened(tmp_path):
    class Trap:
        def __reduce__(self):
            return (tmp_path / "sprung").touch, ()

    (tmp_path / "weights.pth").write_bytes(pickle.dumps(Trap()))
    with pytest.raises(InputError, match="safetensors"):
        fetched("video", tmp_path / "weights.pth")
    assert not (tmp_path / "sprung").exists()


def test_augmentation_moves_all_slices_of_a_scan_together():
    torch.manual_seed(0)
    moved = random_affine(torch.randn(1, 1, 1, 16, 24).repeat(2, 2, 3, 1, 1), ScanAugmentation())
    assert torch.allclose(moved[:, 0, 0], moved[:, 1, 2])
    assert not torch.allclose(moved[0], moved[1], atol=0.1)


def test_thinning_keeps_a_slice_of_each_slab_and_reaches_them_all():
    torch.manual_seed(0)
    kept = random_slices(torch.arange(12).view(1, 1, 12, 1, 1).expand(50, 1, 12, 2, 2), 4)[:, 0, :, 0, 0]
    assert (kept // 3 == torch.arange(4)).all()
    assert kept.unique().tolist() == list(range(12))


@pytest.mark.parametrize(("has_instructions", "precision"), [(True, "bf16-mixed"), (False, "32-true")])
def test_bf16_only_where_the_processor_has_it(monkeypatch, has_instructions, precision):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: has_instructions)
    assert make_fabric("cpu").strategy.precision.precision == precision
