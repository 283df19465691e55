import json
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import batchwell
from batchwell._ranks import accelerate_rank
from batchwell.accelerate import prepare
from batchwell.torch import DataLoader
from tests.trainers.launching import EXAMPLES, TORCHRUN, loss_fell

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]


def test_the_example_flushes_each_epoch_and_resumes_on_two_processes(poses, launch, tmp_path):
    def train(*flags):
        script = EXAMPLES / "train_accelerate.py"
        return launch(*TORCHRUN, script, *poses, "--epochs=9", *flags, ACCELERATE_USE_CPU="true")

    whole = train("--checkpoints=whole").finish()
    assert list(whole.losses) == [(epoch, step) for epoch in range(9) for step in (4, 6)]
    assert loss_fell(whole.losses)
    resumed = train("--checkpoints=resumed", "--resume=whole/1-4").finish()
    assert resumed.losses == {key: loss for key, loss in whole.losses.items() if key > (1, 4)}
    weights = [tmp_path / run / "8-6/model.safetensors" for run in ("whole", "resumed")]
    assert weights[0].read_bytes() == weights[1].read_bytes()


@pytest.fixture
def make_accelerator():
    import accelerate

    yield lambda **arguments: accelerate.Accelerator(cpu=True, **arguments)
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    accelerate.state.GradientState._reset_state()


def updates(accelerator, batches):
    for _ in batches:
        with accelerator.accumulate():
            yield accelerator.sync_gradients


def test_only_an_epochs_last_batch_ends_an_accumulation_early(toys, make_accelerator):
    accelerator = make_accelerator(gradient_accumulation_steps=4)
    epoch = [False, False, False, True, False, True]
    with (
        prepare(accelerator, DataLoader(toys.grpc, "toy", 4)) as loader,
        prepare(accelerator, DataLoader(toys.grpc, "toy", 11)) as validation,
    ):
        assert accelerator.prepare(loader) is prepare(accelerator, loader) is loader
        assert list(updates(accelerator, loader)) == epoch and len(loader) == 6
        seen = []
        for update in updates(accelerator, loader):
            seen.append(update)
            loader.set_epoch(7)
            assert len(list(validation)) == 2
        assert seen == epoch
        for _ in loader:
            if loader.step == 6:
                break
        assert not accelerator.gradient_state.in_dataloader
        endless = updates(accelerator, loader.forever())
        assert [next(endless) for _ in range(12)] == epoch[:4] * 3


@pytest.mark.parametrize("steps", [4, 6])
def test_save_state_holds_the_position(toys, make_accelerator, tmp_path, steps):
    def start():
        accelerator = make_accelerator()
        loader = prepare(accelerator, DataLoader(toys.grpc, "toy", 4))
        validation = prepare(accelerator, DataLoader(toys.grpc, "toy", 4), checkpoint=False)
        return accelerator, loader, validation

    accelerator, loader, validation = start()
    rows = []
    for _ in range(2):
        for batch in loader:
            rows.append(batch["index"].tolist())
            if len(rows) == steps:
                next(iter(validation))
                accelerator.save_state(tmp_path)
    accelerator, loader, validation = start()
    accelerator.load_state(tmp_path)
    rest = []
    for epoch in range(loader.epoch, 2):
        loader.set_epoch(epoch)
        rest += [batch["index"].tolist() for batch in loader]
    assert rest == rows[steps:] and len(list(validation)) == 6


@pytest.mark.parametrize(
    ("placement", "device", "expected"),
    [(True, None, "meta"), (False, None, "cpu"), (True, "cpu", "cpu")],
)
def test_batches_go_to_the_accelerators_device(
    toys, make_accelerator, monkeypatch, placement, device, expected
):
    accelerator = make_accelerator(device_placement=placement)
    monkeypatch.setattr(type(accelerator), "device", torch.device("meta"))
    with prepare(accelerator, DataLoader(toys.grpc, "toy", 4, device=device)) as loader:
        image = next(iter(loader))["image"]
    assert (image.device.type, image.dtype) == (expected, torch.float32)


def test_gather_for_metrics_leaves_out_a_stand_in(toys, make_accelerator):
    accelerator, rows, names = make_accelerator(), [], []
    loader = DataLoader(toys.grpc, "toy", 4, shuffle=False, options={"faults": {"5": "bad"}})
    with prepare(accelerator, loader) as loader, pytest.warns(batchwell.BadSampleWarning):
        for batch in loader:
            more = accelerator.gather_for_metrics((batch["index"], batch["name"]))
            rows, names = rows + more[0].tolist(), names + more[1]
    assert rows == [*range(5), *range(6, 22)] and names == [f"toy-{row}" for row in rows]
    assert len(accelerator.gather_for_metrics(torch.ones(4))) == 4


def test_two_processes_score_each_row_once(toys, launch, tmp_path):
    script = Path(__file__).with_name("accelerate_runs.py")
    launch(*TORCHRUN, script, toys.grpc, ACCELERATE_USE_CPU="true").finish()
    first, second = (json.loads((tmp_path / f"rank_{rank}.json").read_text()) for rank in (0, 1))
    for name, rows in {"20 rows": 20, "groups": 22, "one model": 20}.items():
        assert first[name]["scored"] == second[name]["scored"]
        assert sorted(first[name]["scored"]) == list(range(rows)), name
        assert (first[name]["own"] == second[name]["own"]) == (name == "one model")
    assert first["unprepared"] == second["unprepared"] == first["one model"]["own"]


@pytest.mark.parametrize("way", ["autotp", "tp", "cp"])
def test_processes_of_one_model_copy_are_one_rank(way):
    from accelerate import DeepSpeedPlugin, ParallelismConfig

    if way == "autotp":
        config = {"tensor_parallel": {"autotp_size": 2}, "zero_optimization": {"stage": 1}}
        layout = {"deepspeed_plugin": DeepSpeedPlugin(config)}
    else:
        layout = {"parallelism_config": ParallelismConfig(dp_shard_size=3)}
        setattr(layout["parallelism_config"], f"{way}_size", 2)
    states = [SimpleNamespace(process_index=n, num_processes=6, **layout) for n in range(6)]
    assert list(map(accelerate_rank, states)) == [(0, 3), (0, 3), (1, 3), (1, 3), (2, 3), (2, 3)]


def test_what_would_train_on_the_wrong_batches_is_refused(make_accelerator, monkeypatch):
    from accelerate import DataLoaderConfiguration, ParallelismConfig

    with pytest.raises(batchwell.Error, match=r"takes a batchwell\.torch\.DataLoader"):
        prepare(make_accelerator(), batchwell.Loader("p.yaml", "toy", 4))
    splitting = make_accelerator(dataloader_config=DataLoaderConfiguration(split_batches=True))
    with pytest.raises(batchwell.Error, match="split_batches"):
        prepare(splitting, DataLoader("p.yaml", "toy", 4))
    accelerator = make_accelerator()
    monkeypatch.setattr(type(accelerator), "parallelism_config", ParallelismConfig(cp_size=2))
    with pytest.raises(batchwell.Error, match="data-parallel rank="):
        prepare(accelerator, DataLoader("p.yaml", "toy", 4))
    assert prepare(accelerator, DataLoader("p.yaml", "toy", 4, rank=0, world_size=1))
