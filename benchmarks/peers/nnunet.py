"""nnU-Net v2 in 2D, with its schedule fitted to a budget. It runs in an environment that has `nnunetv2`.

    nnunet.py train DATASET FOLDER MINUTES SEED
    nnunet.py predict FOLDER IMAGES OUT mirror|plain

Its planning and preprocessing are not counted against the budget.
"""

import json
import os
import sys
from pathlib import Path
from time import monotonic

import numpy as np
import torch

BATCH = 8  # Its plan asks for over a hundred slices, which leaves a CPU too few steps.
CPU = torch.device("cpu")


def train(dataset: str, folder: str, minutes: str, seed: str) -> None:
    os.environ |= {"nnUNet_raw": str(Path(dataset).parent), "nnUNet_preprocessed": folder, "nnUNet_results": folder}
    from nnunetv2.experiment_planning.plan_and_preprocess_api import extract_fingerprints, plan_experiments, preprocess
    from nnunetv2.run.run_training import get_trainer_from_args

    extract_fingerprints([1], num_processes=1)
    plan_experiments([1])
    preprocess([1], configurations=["2d"], num_processes=[1])
    plans = Path(folder, Path(dataset).name, "nnUNetPlans.json")
    planned = json.loads(plans.read_text())
    planned["configurations"]["2d"]["batch_size"] = BATCH
    plans.write_text(json.dumps(planned))

    os.environ |= {"nnUNet_n_proc_DA": "0"}  # Workers would only compete with the network for cores.
    torch.manual_seed(int(seed))
    np.random.seed(int(seed))
    trainer = get_trainer_from_args("1", "2d", "all", device=CPU)
    trainer.on_train_start()
    trainer.on_train_epoch_start()
    torch.set_num_threads(len(os.sched_getaffinity(0)))
    began, steps = monotonic(), 0
    while (done := (monotonic() - began) / (60 * float(minutes))) < 1:
        trainer.optimizer.param_groups[0]["lr"] = trainer.initial_lr * (1 - done) ** 0.9  # Its own decay, over time.
        trainer.train_step(next(trainer.dataloader_train))
        steps += 1
    trainer.save_checkpoint(str(Path(trainer.output_folder, "checkpoint_final.pth")))
    print(f"{steps} steps of {BATCH} slices")


def predict(folder: str, images: str, out: str, mirroring: str) -> None:
    """In one process, which on few cores is quicker than its command's pool of workers."""
    from nnunetv2.inference.predict_from_raw_data import nnUNetPredictor

    predictor = nnUNetPredictor(use_mirroring=mirroring == "mirror", perform_everything_on_device=False, device=CPU)
    [model] = Path(folder).glob("*/nnUNetTrainer__*")
    predictor.initialize_from_trained_model_folder(str(model), ["all"])
    Path(out).mkdir()
    predictor.predict_from_files_sequential(images, out)


if __name__ == "__main__":
    {"train": train, "predict": predict}[sys.argv[1]](*sys.argv[2:])
