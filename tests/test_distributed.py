"""Two processes on loopback, with the environment that torchrun gives them."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from helpers import read_rows
from in_two_processes import mae_step
from safetensors.torch import load_file
from survival import STUDIES, tiny_study

from locum.training.processes import count_processes, is_rank_zero, make_fabric


def launch(folder, mode):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2"}
    shared |= {"TORCHELASTIC_RUN_ID": "test", "GROUP_RANK": "0", "GLOO_SOCKET_IFNAME": socket.if_indextoname(1)}
    command = [sys.executable, Path(__file__).with_name("in_two_processes.py"), folder, mode]
    processes = [
        subprocess.Popen(command, env=os.environ | shared | {"RANK": rank, "LOCAL_RANK": rank}, stderr=subprocess.PIPE)
        for rank in "01"
    ]
    try:
        return [(each.communicate(timeout=240)[1].decode(), each.returncode) for each in processes]
    finally:
        for each in processes:
            each.kill()


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("job")
    studies = {task: tiny_study(task, folder / "data" / task) | {"steps": 4} for task in STUDIES}
    studies["match"]["plan"] = {"expansion_memory": {"enabled": True}}  # The processes must share what they find.
    (folder / "studies.json").write_text(json.dumps(studies, default=str))
    return folder, launch(folder, "dies"), launch(folder, "lives")


def test_a_dead_process_is_named_and_the_job_resumes(job):
    _, (survivor, killed), (first, second) = job
    assert (survivor[1], killed[1], first[1], second[1]) == (1, -9, 0, 0), first[0] + second[0]
    assert "Another process of this job stopped" in survivor[0]
    assert "Resuming stage training on labels, fold 0 from step 3 of 4." in first[0]
    assert "Resuming" not in second[0]


def test_two_processes_take_the_step_of_one_with_the_joined_batch(job):
    expected = mae_step(make_fabric("cpu", "fp32"), slice(None))
    half = mae_step(make_fabric("cpu", "fp32"), slice(0, None, 2))
    for rank in range(2):
        found = load_file(job[0] / f"step-{rank}.safetensors")
        gradients = {name: each for name, each in found.items() if name.endswith("gradient")}
        torch.testing.assert_close(gradients, {name: expected[name] for name in gradients})
        # Adam turns the rounding of a gradient that is really zero into a whole step.
        assert torch.cat([(found[name] - expected[name]).abs().ravel() > 1e-6 for name in found]).float().mean() < 0.01
    assert not all(torch.allclose(half[name], expected[name], atol=1e-4) for name in gradients)


def test_every_task_trains_and_each_case_is_scored_once(job):
    files, ranks = zip(*(line.rsplit(" ", 1) for line in (job[0] / "scored.txt").read_text().splitlines()), strict=True)
    rows = [row for task in STUDIES for row in read_rows(job[0] / task / "out_of_fold.csv")]
    assert (len(set(files)), len(files), set(ranks)) == (len(rows), len(rows), {"0", "1"})
    assert all("2 × CPU" in (job[0] / task / "report.html").read_text() for task in STUDIES)


@pytest.mark.parametrize(
    ("environment", "expected"),
    [
        ({"SLURM_NTASKS": "8", "SLURM_PROCID": "0"}, ((1, 1), True)),
        ({"SLURM_STEP_NUM_TASKS": "8", "SLURM_STEP_NUM_NODES": "2", "SLURM_PROCID": "5"}, ((8, 2), False)),
        ({"SLURM_STEP_NUM_TASKS": "2", "WORLD_SIZE": "8", "LOCAL_WORLD_SIZE": "4", "RANK": "0"}, ((8, 2), True)),
    ],
)
def test_only_processes_that_were_really_started_are_waited_for(monkeypatch, environment, expected):
    monkeypatch.setattr(os, "environ", environment)
    assert (count_processes(), is_rank_zero()) == expected
