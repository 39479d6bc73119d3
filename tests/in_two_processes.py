"""What each process of test_distributed.py runs."""

import json
import os
import signal
import sys
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import save_file

import locum
from locum.networks.autoencoders import MaskedAutoencoder
from locum.networks.vit import VisionTransformer
from locum.study import outputs, stages
from locum.training.config import Optimizer
from locum.training.loop import OptimizerSpec, Trainer, TrainSpec
from locum.training.processes import make_fabric


def mae_step(fabric, share):
    """The weights and gradients after one step on this `share` of four scans."""
    random, shape = np.random.default_rng(0), (8, 16, 16)
    batch = {
        "scans": random.standard_normal((4, 1, *shape), np.float32),
        "visible": random.random((4, 4)).argsort()[:, 2:],
    }
    torch.manual_seed(0)
    network = MaskedAutoencoder(VisionTransformer(1, shape, 16, 1), 1, shape, 2)
    optimizer = OptimizerSpec(network, lambda network, batch, done: network(**batch)[0], Optimizer(learning_rate=1e-3))
    spec = TrainSpec(lambda random: {name: each[share] for name, each in batch.items()}, dict, [optimizer], network)
    list(Trainer(spec, 1, 0, fabric))
    return {f"{name} gradient": each.grad for name, each in network.named_parameters()} | network.state_dict()


def doom_the_second_process():
    take = Trainer._step

    def counted(self, step, batch):
        if step == 3 and os.environ["RANK"] == "1":
            os.kill(os.getpid(), signal.SIGKILL)
        return take(self, step, batch)

    Trainer._step = counted


def list_each_score(log):
    write_checksummed = outputs.write_checksummed

    def listed(path, content):
        with log.open("a") as file:
            print(path, os.environ["RANK"], file=file)
        write_checksummed(path, content)

    outputs.write_checksummed, outputs.CASES_PER_FILE = listed, 1


if __name__ == "__main__":
    folder, dies = Path(sys.argv[1]), sys.argv[2] == "dies"
    stages.CHECKPOINT_SECONDS = 0
    list_each_score(folder / "scored.txt")
    if dies:
        doom_the_second_process()
    else:
        fabric = make_fabric("cpu", "fp32")
        save_file(
            mae_step(fabric, slice(fabric.global_rank, None, 2)), folder / f"step-{fabric.global_rank}.safetensors"
        )
    try:
        for task, settings in json.loads((folder / "studies.json").read_text()).items():
            locum.train(task, **settings, out=folder / task, progress=locum.Lines())
    except locum.InputError as error:
        sys.exit(str(error))
