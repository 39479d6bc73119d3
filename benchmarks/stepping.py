"""Where a training step's time goes, and the paper's auto-encoder beside MONAI's: python benchmarks/stepping.py DATA

DATA holds the public sets that docs/measurements.md lists. The device is found as it is for a study.
"""

import sys
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory
from time import monotonic, perf_counter
from timeit import timeit

import numpy as np
import torch
from monai.networks.nets import MaskedAutoEncoderViT
from torch.utils.flop_counter import FlopCounterMode

from locum.cohort.output import write_csv
from locum.cohort.table import read_table
from locum.errors import Problems
from locum.networks.autoencoders import MaskedAutoencoder
from locum.networks.vit import VisionTransformer
from locum.progress import Progress
from locum.study.run import open_study, prepare_study
from locum.tasks import find_task
from locum.training.config import Schedule
from locum.training.hardware import find_device, has_fast_bf16
from locum.training.loop import OptimizerSpec, Trainer, TrainSpec
from locum.training.processes import describe_hardware, make_fabric

DEVICE, CASES, SECONDS = find_device("auto"), 16, 6
STUDIES = {
    "classify": ("heart/mri", {"inputs": "mri", "positive": "reduced", "arms": "baseline"}),
    "segment": ("lgg_mri", {"inputs": "t1c", "teacher_inputs": "t1,flair,t1c"}),
    "anomaly": ("lgg_mri", {"inputs": "t1,t1c", "target": "flair", "register": False, "arms": "student"}),
    "match": ("fundus", {"inputs": "image", "arms": "student"}),
}


def repeated(step: Callable[[], object]) -> Iterator[object]:
    while True:
        yield step()


def seconds_each(steps: Iterator[object], least: int = 3) -> tuple[float, int]:
    """The mean time of a step, and how many were timed."""
    began, count = perf_counter(), 0
    while count < least or perf_counter() - began < SECONDS:
        next(steps)
        count += 1
    return (perf_counter() - began) / count, count


def matrix_rate(dtype: torch.dtype) -> float:
    side = 8192 if DEVICE.type == "cuda" else 2048
    matrix = torch.randn(side, side, dtype=dtype, device=DEVICE)
    steps = repeated(lambda: (matrix @ matrix)[0, 0].item())
    next(steps)
    return 2 * side**3 / seconds_each(steps)[0]


def profile(name: str, training: Trainer, peak: float) -> float:
    steps = iter(training)
    with FlopCounterMode(display=False) as counter:
        next(steps)
    next(steps)
    training.waited = 0.0
    seconds, count = seconds_each(steps)
    share, waiting = counter.get_total_flops() / seconds / peak, training.waited / count / seconds
    drawing = timeit(lambda: training.spec.draw(np.random.default_rng()), number=20) / 20 / seconds
    print(
        f"{name}: {seconds:.3f} s a step, {share:.0%} of the matrix rate, {waiting:.1%} waiting for data, which takes"
        f" another thread {drawing:.1%} of a step to draw",
        flush=True,
    )
    return seconds


def profile_task(task: str, table: Path, given: dict[str, object], folder: Path, peak: float) -> None:
    read = read_table(table, Problems())
    rows = [
        {name: row.path(name).absolute() if row.path(name).is_file() else row[name] for name in read.columns}
        for row in read.rows[:: len(read.rows) // CASES]
    ]
    write_csv(folder / f"{task}.csv", rows, read.columns)
    settings = given | {"table": folder / f"{task}.csv", "steps": 1, "folds": 1, "out": folder / task}
    study, trained = open_study(task, find_task(task).settings.gather(settings), Progress()), {}
    prepare_study(study, monotonic(), Progress())
    for stage in study.stages:
        training = study.begin(stage, study.splits.all[0], 10**6, trained)
        profile(f"{task}, {stage.label}", training, peak)
        trained[stage] = training.spec.result


def monai_steps(scans: torch.Tensor, *, tuned: bool) -> Iterator[object]:
    sizes = {"hidden_size": 768, "mlp_dim": 3072, "num_layers": 12, "num_heads": 12}
    sizes |= {"decoder_hidden_size": 384, "decoder_mlp_dim": 1536, "decoder_num_layers": 2, "decoder_num_heads": 6}
    network = MaskedAutoEncoderViT(1, 64, 8, masking_ratio=0.5, qkv_bias=True, **sizes).to(DEVICE)
    for module in network.modules():
        if hasattr(module, "use_flash_attention"):
            module.use_flash_attention = tuned
    optimiser = torch.optim.AdamW(network.parameters(), fused=tuned or None)
    patches = scans.unflatten(2, (8, 8)).unflatten(4, (8, 8)).unflatten(6, (8, 8)).permute(0, 2, 4, 6, 1, 3, 5, 7)

    def step() -> float:
        optimiser.zero_grad()
        filled, hidden = network(scans)
        loss = (filled - patches.reshape(filled.shape)).square().mean(2)[hidden.bool()].mean()
        loss.backward()
        optimiser.step()
        return loss.item()

    return repeated(step)


def compare_autoencoders() -> None:
    """In fp32, since MONAI's does not run in bf16 on a CPU."""
    shape, schedule = (64, 64, 64), Schedule(epochs=1, batch_size=3, learning_rate=1e-3, cosine_decay=False)
    random, network = np.random.default_rng(0), MaskedAutoencoder(VisionTransformer(1, shape, 768, 12), 1, shape, 2)
    scans = random.standard_normal((schedule.batch_size, 1, *shape), np.float32)
    batch = {"scans": scans, "visible": random.random((len(scans), 8**3)).argsort()[:, 8**3 // 2 :]}
    optimizer = OptimizerSpec(network, lambda network, batch, done: network(**batch)[0], schedule)
    training = Trainer(
        TrainSpec(lambda random: batch, dict, [optimizer], network), 10**6, 0, make_fabric("auto", "fp32")
    )
    ours = profile("The paper's auto-encoder in fp32", training, matrix_rate(torch.float32))
    print(f"That is {len(scans) / ours:.2f} volumes a second.")
    for tuned, name in ((False, "as it comes"), (True, "with fused attention and AdamW")):
        steps = monai_steps(torch.tensor(scans, device=DEVICE), tuned=tuned)
        list(islice(steps, 2))
        print(f"Locum is {seconds_each(steps)[0] / ours:.2f} times as fast as MONAI {name}.", flush=True)


def main(data: Path) -> None:
    peak = matrix_rate(torch.bfloat16 if has_fast_bf16(DEVICE) else torch.float32)
    print(f"{describe_hardware(make_fabric('auto'))} multiplies matrices at {peak / 1e9:,.0f} GFLOP/s.")
    with TemporaryDirectory() as folder:
        for task, (place, given) in STUDIES.items():
            profile_task(task, data / place / "cases.csv", given, Path(folder), peak)
    compare_autoencoders()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
