"""The examples and the frameworks, on a real GPU."""

import pytest
import torch

from tests.trainers.launching import EXAMPLES, ON_LOOPBACK, loss_fell

pytestmark = [
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device"),
    pytest.mark.slow,
]


def assert_goes_on(resumed, whole, after):
    """A GPU may add in another order in each run."""
    rest = {key: loss for key, loss in whole.losses.items() if key > after}
    assert loss_fell(whole.losses) and resumed.losses == pytest.approx(rest, rel=0.02, abs=2e-4)


def test_torchrun_learns_over_nccl_and_resumes(poses, launch):
    def train(checkpoint, epochs):
        torchrun = ON_LOOPBACK, "-m", "torch.distributed.run", "--nproc-per-node=1"
        flags = f"--checkpoint={checkpoint}", f"--epochs={epochs}"
        return launch(*torchrun, EXAMPLES / "train_torchrun.py", *poses, *flags, on_gpu=True)

    whole = train("whole.pt", 6)
    train("resumed.pt", 2).finish()
    assert_goes_on(train("resumed.pt", 6).finish(), whole.finish(), (2, 0))


def test_accelerate_learns_and_resumes(poses, launch):
    def train(*flags):
        script = EXAMPLES / "train_accelerate.py"
        return launch(script, *poses, "--epochs=6", *flags, on_gpu=True).finish()

    whole = train("--checkpoints=whole")
    assert_goes_on(train("--checkpoints=resumed", "--resume=whole/4-4"), whole, (4, 4))


def test_lightning_resumes_to_the_same_weights(poses, launch, tmp_path):
    def train(folder, *flags):
        script, flags = EXAMPLES / "train_lightning.py", (f"--checkpoints={folder}", *flags)
        run = launch(script, *poses, "--epochs=2", "--save-every=4", *flags, on_gpu=True).finish()
        assert "used: True" in run.log
        return torch.load(tmp_path / folder / "epoch=1-step=24.ckpt")["state_dict"]

    whole = train("whole")
    resumed = train("resumed", "--resume=whole/epoch=1-step=16.ckpt")
    torch.testing.assert_close(resumed, whole, rtol=0, atol=1e-4)


@pytest.mark.parametrize("data", ["dataset", "pipeline"])
def test_the_transformers_trainer_resumes_and_scores_each_row_once(launch, tmp_path, data):
    script = """if True:
        import json, pathlib, sys
        import torch
        from batchwell.torch import DataLoader
        from tests.trainers import transformers_runs as runs
        from tests.trainers.sentences import Sentences

        source = {"type": "python", "factory": "tests.trainers.sentences:Sentences"}
        pathlib.Path("it.yaml").write_text(json.dumps({"pipelines": {"it": {"source": source}}}))
        more = {"use_cpu": False, "save_steps": 3, "num_train_epochs": 2}

        def data():
            return Sentences() if sys.argv[1] == "dataset" else DataLoader("it.yaml", "it", 2)

        whole = runs.train("whole", data(), **more)
        resumed = runs.train("resumed", data(), "whole/checkpoint-3", **more)
        assert whole.model.device.type == "cuda" and resumed.seen == whole.seen[3:]
        torch.testing.assert_close(runs.weights(resumed), runs.weights(whole), rtol=0, atol=1e-4)
        rows = runs.scorer("scored", data(), use_cpu=False).evaluate()["eval_rows"]
        assert sorted(rows) == sorted(Sentences()[n]["input_ids"][0] for n in range(len(rows)))
        assert len(rows) == len(Sentences())
    """
    launch("-c", script, data, on_gpu=True, HF_HUB_OFFLINE="1").finish()
