"""Every task trains and predicts with each tensor in its place. CUDA's own kernels are not tried."""

import pytest
import torch
from pretend_gpu import pretend_gpu
from survival import STUDIES, tiny_study

import locum


def test_the_pretend_gpu_refuses_what_cuda_does():
    with pretend_gpu():
        here, there = torch.ones(2), torch.nn.Linear(2, 2).to("cuda")(torch.ones(2, device="cuda")).detach()
        assert (here.device.type, there.device.type, (there * here[0]).device.type) == ("cpu", "cuda", "cuda")
        assert (there.cpu() + here).tolist() == (there + here.to(there.device)).tolist()
        for mistake in (lambda: here + there, there.numpy, lambda: here[there > 0], lambda: torch.cat([here, there])):
            with pytest.raises((RuntimeError, TypeError), match="GPU"):
                mistake()


@pytest.mark.parametrize("task", STUDIES)
def test_a_study_keeps_its_tensors_on_the_gpu(task, tmp_path):
    settings = tiny_study(task, tmp_path) | {"arms": "all", "steps": 2, "out": tmp_path / "run"}
    with pretend_gpu() as gpu:
        run = locum.train(task, **settings)
        predicted = locum.load_model(run.model).predict(settings.get("pairs", settings["table"]))
    assert "on a pretend GPU" in run.metrics["methods"]
    assert gpu.convolutions["cpu"] == 0 < gpu.convolutions["cuda"]
    assert predicted
