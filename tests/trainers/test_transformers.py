import json
import math
import os
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import batchwell
from batchwell.torch import DataLoader
from tests.harness.pictures import mixed_sizes, write_photos
from tests.harness.processes import Fleet, run_batchwell
from tests.harness.toy import write_pipelines
from tests.trainers.launching import TORCHRUN
from tests.trainers.sentences import Sentences

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]
os.environ.setdefault("HF_HUB_OFFLINE", "1")


@pytest.fixture(scope="module")
def address(tmp_path_factory):
    def sentences(**args):
        factory = "tests.trainers.sentences:Sentences"
        return {"source": {"type": "python", "factory": factory, "args": args}}

    folder = tmp_path_factory.mktemp("sentences")
    for number in range(2):
        write_photos(folder / f"photos/{number}", mixed_sizes(15, number))
    for file in folder.glob("photos/1/*"):  # so that the classes can be told apart
        Image.fromarray(np.asarray(Image.open(file)) * np.uint8([1, 0, 0])).save(file)
    photos = {"type": "folder", "path": "photos"}
    buckets = {"type": "buckets", "resolution": 32, "factor": 8, "p_random_ratio": 0.5}
    entries = {
        "noisy": sentences(),
        "clean": sentences(noisy=False),
        "bad": sentences(noisy=False, bad=5),
        "photos": {"source": photos, "recipe": {"type": "image", "size": 16}},
        "buckets": {"source": photos, "recipe": buckets},
    }
    entries["mixed"] = entries["photos"] | {"transforms": [{"type": "mixup_cutmix"}]}
    with Fleet(folder) as processes:
        yield processes.gateway(write_pipelines(folder, **entries)).grpc


@pytest.fixture
def runs(tmp_path, monkeypatch):
    import accelerate

    from tests.trainers import transformers_runs

    monkeypatch.chdir(tmp_path)
    yield transformers_runs
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    accelerate.state.GradientState._reset_state()


@pytest.fixture
def make(address):
    """Training data of 22 rows that have random tokens, in batches of 2."""
    import datasets

    def table():
        rows = datasets.Dataset.from_dict({"row": range(22)})
        return rows.with_transform(lambda part: _columns([Sentences()[n] for n in part["row"]]))

    return lambda way: {
        "pipeline": lambda: DataLoader(address, "noisy", 2),
        "loader": lambda: DataLoader(Sentences(), 2, True, num_workers=2, persistent_workers=True),
        "dataset": Sentences,
        "table": table,
    }[way]()


def _columns(samples):
    return {key: [each[key] for each in samples] for key in ("input_ids", "label")}


def flat(batches):
    return [row for batch in batches for row in batch]


def picture_model():
    import transformers

    torch.manual_seed(0)
    config = transformers.ConvNextConfig(num_stages=1, hidden_sizes=[4], depths=[1], num_labels=2)
    return transformers.ConvNextForImageClassification(config)


@pytest.mark.parametrize(
    ("way", "more"),
    [
        ("pipeline", {}),
        ("loader", {}),
        ("dataset", {}),
        ("dataset", {"dataloader_num_workers": 2, "train_sampling_strategy": "group_by_length"}),
        ("table", {"dataloader_num_workers": 1, "remove_unused_columns": False}),
    ],
)
def test_it_resumes_from_every_update_to_the_same_weights(runs, make, way, more):
    """An epoch has 11 batches, and so updates after 4, 8 and 11."""
    more = more | {"gradient_accumulation_steps": 4, "max_steps": 8, "save_steps": 1}
    more |= {"eval_strategy": "epoch", "evaluated": Sentences(5)}
    whole = runs.train("whole", make(way), **more)
    epochs = [flat(whole.seen[:11]), flat(whole.seen[11:22])]
    assert sorted(epochs[0]) == sorted(epochs[1]) == list(range(22))
    assert epochs[0] != epochs[1] and len(whole.seen) == 30
    for update, batches in enumerate([4, 8, 11, 15, 19, 22, 26], 1):
        resumed = runs.train(f"from_{update}", make(way), f"whole/checkpoint-{update}", **more)
        assert resumed.seen == whole.seen[batches:]
        assert runs.weights(resumed) == runs.weights(whole), update
    again = runs.train("again", make(way), "from_1/checkpoint-2", **more)
    assert runs.weights(again) == runs.weights(whole)


def test_the_import_is_the_only_change(runs):
    import datasets
    import transformers

    table = datasets.Dataset.from_list([Sentences(noisy=False)[row] for row in range(22)])
    for data in (table, Sentences(noisy=False), table.to_iterable_dataset()):
        more = {"max_steps": 14, "save_steps": 4, "dataloader_num_workers": 1}
        theirs = runs.train("theirs", data, kind=transformers.Trainer, **more)
        ours = runs.train("ours", data, **more)
        assert (ours.seen, runs.weights(ours)) == (theirs.seen, runs.weights(theirs))
        assert np.array_equal(ours.predict(data).predictions, theirs.predict(data).predictions)
        resumed = runs.train("resumed", data, "theirs/checkpoint-4", **more)
        again = runs.train("again", data, "resumed/checkpoint-8", **more)
        assert resumed.seen == theirs.seen[4:] and again.seen == theirs.seen[8:]
        assert runs.weights(again) == runs.weights(theirs)


def test_a_datasets_noise_does_not_depend_on_the_workers(runs):
    none, two = (runs.train("it", Sentences(), dataloader_num_workers=count) for count in (0, 2))
    assert runs.weights(none) == runs.weights(two)


def test_a_pipeline_trains_a_picture_model_with_the_batch_as_it_is(runs, address):
    loader = DataLoader(address, "photos", 30)
    more = {"num_train_epochs": 30, "eval_strategy": "steps", "eval_steps": 15}
    trainer = runs.train("it", loader, model=picture_model(), evaluated=loader, **more)
    losses = [each["eval_loss"] for each in trainer.state.log_history if "eval_loss" in each]
    assert losses[1] < losses[0] and losses[1] < math.log(2) / 2
    assert trainer.state.train_batch_size == 30


def test_evaluating_the_training_loader_moves_nothing(runs, make):
    more = {"num_train_epochs": 2, "save_steps": 4}
    plain, loader = runs.train("plain", make("pipeline"), **more), make("pipeline")
    shared = runs.train("shared", loader, None, loader, eval_strategy="steps", eval_steps=2, **more)
    resumed = runs.train("resumed", make("pipeline"), "shared/checkpoint-16", **more)
    assert runs.weights(plain) == runs.weights(shared) == runs.weights(resumed)


def test_epochs_of_changing_length_are_trained_whole(runs, address):
    def train(folder, resume=None, **more):
        loader = DataLoader(address, "buckets", 4)
        return runs.train(folder, loader, resume, model=picture_model(), save_steps=5, **more)

    loader = DataLoader(address, "buckets", 4)
    lengths = [len(list(loader)) for _ in range(6)]
    assert len(set(lengths)) > 1
    whole = train("whole", num_train_epochs=6)
    assert len(whole.seen) == whole.state.max_steps == sum(lengths)
    step = sum(lengths[:5]) // 5 * 5
    resumed = train("resumed", f"whole/checkpoint-{step}", num_train_epochs=6)
    assert resumed.seen == whole.seen[step:] and runs.weights(resumed) == runs.weights(whole)
    assert train("steps", max_steps=sum(lengths)).seen == whole.seen


@pytest.mark.parametrize("way", ["pipeline", "dataset"])
def test_an_epoch_that_a_callback_ended_stays_ended(runs, make, way):
    import transformers

    class EndEarly(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            control.should_epoch_stop = state.global_step == 3

    def kind(*arguments, **keywords):
        return runs.Trainer(*arguments, callbacks=[EndEarly()], **keywords)

    more = {"kind": kind, "num_train_epochs": 2, "save_steps": 1}
    whole = runs.train("whole", make(way), **more)
    for step in (3, 5):
        resumed = runs.train("resumed", make(way), f"whole/checkpoint-{step}", **more)
        assert resumed.seen == whole.seen[step:] and runs.weights(resumed) == runs.weights(whole)


def test_a_checkpoint_that_does_not_fit_a_pipeline(runs, make, address):
    more = {"max_steps": 6, "save_steps": 3}
    whole, checkpoint = runs.train("whole", make("pipeline"), **more), "whole/checkpoint-3"
    with pytest.raises(batchwell.Error, match=r"'global batch size': 2}.*ignore_data_skip"):
        runs.train("other", DataLoader(address, "noisy", 4), checkpoint, **more)
    with pytest.raises(batchwell.Error, match="seed=0"):
        runs.train("other", DataLoader(address, "noisy", 2, seed=1), checkpoint, **more)
    afresh = runs.train("other", make("pipeline"), checkpoint, ignore_data_skip=True, **more)
    assert afresh.seen == whole.seen[:3]
    (bookmark := Path(checkpoint, "batchwell_loader_0.json")).write_text('{"epoch": ')
    with pytest.raises(batchwell.Error, match="is damaged"):
        runs.train("other", make("pipeline"), checkpoint, **more)
    bookmark.unlink()
    skipped = runs.train("other", make("pipeline"), checkpoint, **more)
    assert runs.weights(skipped) == runs.weights(whole)


def test_predictions_come_in_the_order_of_the_rows(runs, address):
    trainer = runs.scorer("it")
    with pytest.warns(batchwell.BadSampleWarning):
        output = trainer.predict(DataLoader(address, "bad", 4, max_bad=1))
    rows = [row for row in range(22) if row != 5]
    logits, loss = runs.by_itself(rows)
    assert output.metrics["test_rows"] == trainer.scored_rows.tolist() == rows
    assert output.metrics["test_loss"] == pytest.approx(loss, rel=1e-5)
    np.testing.assert_allclose(output.predictions, logits, atol=1e-5)


def test_metrics_can_be_computed_batch_by_batch(runs, address):
    labels = []

    def count(prediction, compute_result):
        labels.extend(prediction.label_ids.tolist())
        return {"rows": len(labels)} if compute_result else None

    more = runs.arguments("it", batch_eval_metrics=True)
    trainer = runs.Trainer(runs.make_model(), more, compute_metrics=count)
    assert trainer.evaluate(DataLoader(address, "clean", 4))["eval_rows"] == 22


def test_a_model_generates_from_a_pipeline(runs, address):
    import transformers

    from batchwell.transformers import Seq2SeqTrainer

    torch.manual_seed(0)
    sizes = {"d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 1}
    config = transformers.T5Config(vocab_size=32, decoder_start_token_id=0, **sizes)
    model = transformers.T5ForConditionalGeneration(config)
    more = transformers.Seq2SeqTrainingArguments(
        "it", use_cpu=True, predict_with_generate=True, generation_max_length=6, report_to=[]
    )
    loader = DataLoader(
        address, "clean", 4, columns=dict.fromkeys(["input_ids", "labels"], "input_ids")
    )
    output = Seq2SeqTrainer(model, more).predict(loader)
    tokens = (Sentences(noisy=False)[row]["input_ids"] for row in range(22))
    rows = [{"input_ids": each, "labels": each} for each in tokens]
    theirs = transformers.Seq2SeqTrainer(model, more).predict(rows)
    assert np.array_equal(output.predictions, theirs.predictions)
    assert output.label_ids[:, 0].tolist() == list(range(22))


def test_what_would_train_on_the_wrong_batches_is_refused(runs, address):
    sampler = torch.utils.data.DistributedSampler(Sentences(), num_replicas=2, rank=0)
    for loader, more, message in [
        (DataLoader(address, "mixed", 4), {"model": picture_model()}, "'labels': 'soft_label'"),
        (DataLoader(address, "photos", 4), {}, "the model takes none of the batch's .*image"),
        (DataLoader(address, "clean", 4, with_info=True), {}, "have it yield dicts"),
        (DataLoader(address, "clean", 4), {"auto_find_batch_size": True}, "its own batch_size"),
        (DataLoader(Sentences(), sampler=sampler), {}, "remove its DistributedSampler"),
    ]:
        with pytest.raises(batchwell.Error, match=message):
            runs.train("it", loader, **more)
    with pytest.raises(batchwell.Error, match="data_collator would never run"):
        runs.Trainer(runs.make_model(), None, print, DataLoader(address, "clean", 4))


def test_two_ranks_resume_and_score_each_row_once(runs, address, launch, tmp_path):
    launch(*TORCHRUN, runs.__file__, address, HF_HUB_OFFLINE="1").finish()
    ranks = [json.loads((tmp_path / f"rank_{rank}.json").read_text()) for rank in (0, 1)]
    for way in ("pipeline", "loader", "dataset"):
        (whole, resumed), (other, other_resumed) = (each[way] for each in ranks)
        assert whole["weights"] == resumed["weights"] == other_resumed["weights"], way
        assert (resumed["seen"], other_resumed["seen"]) == (whole["seen"][10:], other["seen"][10:])
        first_epoch = flat(whole["seen"][:6] + other["seen"][:6])
        assert set(first_epoch) == set(range(22)) and len(first_epoch) == 24

    expected = {"uneven": range(19), "idle": range(17), "unsharded": range(9)}
    expected["bad"] = [row for row in range(22) if row != 5]
    for results in ranks:
        metrics = results["metrics"]
        assert metrics["eval_dataset_rows"] == metrics["eval_loader_rows"] == list(range(19))
        for name, rows in expected.items():
            assert metrics[f"eval_{name}_rows"] == list(rows)
            assert metrics[f"eval_{name}_loss"] == pytest.approx(runs.by_itself(rows)[1], rel=1e-5)
        assert results["rows"] == [9, 3, 20, 4, 0]
        np.testing.assert_allclose(results["logits"], runs.by_itself(results["rows"])[0], atol=1e-5)


def test_a_run_resumes_on_its_own_version_of_a_pipeline(runs, fleet, tmp_path):
    def write(length):
        factory, args = "tests.trainers.sentences:Sentences", {"length": length}
        source = {"type": "python", "factory": factory, "args": args}
        return write_pipelines(tmp_path, it={"source": source})

    def train(folder, resume=None):
        loader = DataLoader(gateway.grpc, "it", 2)
        return runs.train(folder, loader, resume, num_train_epochs=2, save_steps=3)

    gateway = fleet.gateway(write(10))
    whole = train("whole")
    write(20)
    assert run_batchwell("reload", gateway.http).returncode == 0
    assert len(DataLoader(gateway.grpc, "it", 2)) == 10
    assert runs.weights(train("resumed", "whole/checkpoint-3")) == runs.weights(whole)
