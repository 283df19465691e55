import json
import shutil

import pytest

import batchwell
from batchwell import Loader
from tests.harness.batches import digest, digests, undisturbed
from tests.harness.toy import toy_entry, write_pipelines


def samples(batch):
    """The valid rows, each with its random bytes."""
    valid = batch["valid"]
    return list(zip(batch["index"][valid].tolist(), map(bytes, batch["noise"][valid]), strict=True))


def saved(loader):
    return json.loads(json.dumps(loader.state_dict()))


def resumed(toys, state, pipeline="toy", batch_size=4, strict=True, **arguments):
    loader = Loader(toys.grpc, pipeline, batch_size, **arguments)
    loader.load_state_dict(state, strict=strict)
    return loader


def state_after(toys, steps, pipeline="toy", batch_size=4, **arguments):
    with Loader(toys.grpc, pipeline, batch_size, **arguments) as loader:
        digests(loader, steps)
        return saved(loader)


@pytest.mark.parametrize("pipeline", ["toy", "grouped"])
@pytest.mark.parametrize("drop_last", [False, True])
def test_resume_at_every_step_then_two_epochs_on(toys, pipeline, drop_last):
    expected = digests(undisturbed(toys.file, pipeline, 4, epochs=3, drop_last=drop_last))
    with Loader(toys.grpc, pipeline, 4, drop_last=drop_last) as loader:
        states = [saved(loader), *(saved(loader) for _ in loader)]
    steps = len(states) - 1
    for done, state in enumerate(states):
        with resumed(toys, state, pipeline, drop_last=drop_last) as loader:
            assert saved(loader) == state and (loader.step, len(loader)) == (done, steps)
            rest = [d for _ in range(2 if done == steps else 3) for d in digests(loader)]
        assert rest == expected[done:]
        with resumed(toys, state, pipeline, drop_last=drop_last) as loader:
            loader.set_epoch(0)
            assert digests(loader) == expected[done:steps]
            loader.set_epoch(1)
            assert digests(loader) == expected[steps : 2 * steps]


def test_set_epoch_of_another_epoch_overrides_a_checkpoint(toys):
    with resumed(toys, state_after(toys, 2)) as loader:
        loader.set_epoch(1)
        assert saved(loader)["position"] == 0
        assert digests(loader) == digests(undisturbed(toys.file, "toy", 4, epochs=2))[6:]


def test_forever_resumes_at_every_step(toys):
    with Loader(toys.grpc, "toy", 4) as loader:
        batches = loader.forever()
        run = [(digest(next(batches)), saved(loader)) for _ in range(14)]
    for done, (_, state) in enumerate(run[:11], 1):
        with resumed(toys, state) as loader:
            assert digests(loader.forever(), 3) == [batch for batch, _ in run[done : done + 3]]


def test_resuming_makes_no_earlier_batch(toys):
    """So the time to the first batch cannot grow with the position."""
    faults = {str(row): "raise" for row in range(20)}
    state = state_after(toys, 5, shuffle=False) | {"epoch": 10**12}
    with resumed(toys, state, shuffle=False, options={"faults": faults}) as loader:
        assert [batch["index"].tolist() for batch in loader] == [[20, 21]]


def global_steps(toys, pipeline, world_size, state=None):
    """For each step of a pass: all ranks' samples, and the state that they agree on."""
    loaders = [
        Loader(toys.grpc, pipeline, 4 // world_size, rank=rank, world_size=world_size)
        for rank in range(world_size)
    ]
    steps = []
    for loader in loaders if state else ():
        loader.load_state_dict(state)
    for batches in zip(*loaders, strict=True):
        (agreed,) = {json.dumps(loader.state_dict()) for loader in loaders}
        steps.append((sorted(s for batch in batches for s in samples(batch)), json.loads(agreed)))
    for loader in loaders:
        loader.close()
    return steps


@pytest.mark.parametrize("pipeline", ["toy", "grouped"])
def test_world_sizes_agree_and_a_checkpoint_moves_between_them(toys, pipeline):
    alone = global_steps(toys, pipeline, 1)
    for world_size in (1, 2, 4):
        assert global_steps(toys, pipeline, world_size) == alone
        assert global_steps(toys, pipeline, world_size, alone[2][1]) == alone[3:]


def test_world_sizes_agree_on_augmented_pose_samples(figures, fleet):
    gateway = fleet.gateway(figures / "pipelines.yaml")

    def steps(world_size):
        ranks = [
            Loader(gateway.grpc, "pose", 20 // world_size, rank=rank, world_size=world_size)
            for rank in range(world_size)
        ]
        return [
            sorted(
                digest({key: value[number : number + 1] for key, value in batch.items()})
                for batch in batches
                for number in batch["valid"].nonzero()[0]
            )
            for batches in zip(*ranks, strict=True)
        ]

    assert steps(1) == steps(2) == steps(4)


@pytest.mark.parametrize("batch_size", [1, 3, 7, 40])
def test_the_batch_size_may_change_without_groups(toys, batch_size):
    whole = [sample for batch in undisturbed(toys.file, "toy", 4) for sample in samples(batch)]
    with resumed(toys, state_after(toys, 2), batch_size=batch_size) as loader:
        assert [sample for batch in loader for sample in samples(batch)] == whole[8:]


def test_a_remainder_under_one_step_is_dropped_with_drop_last(toys):
    with resumed(toys, state_after(toys, 4), batch_size=7, drop_last=True) as loader:
        assert digests(loader) == []
        expected = digests(undisturbed(toys.file, "toy", 7, epochs=2, drop_last=True))
        assert digests(loader) == expected[3:]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"seed": 1}, "seed=0.*seed=1"),
        ({"shuffle": False}, "shuffle=True"),
        ({"pipeline": "other"}, "other data"),
        ({"subset": 21}, "other data"),
    ],
)
def test_another_order_is_refused_unless_strict_is_off(toys, arguments, message):
    state = state_after(toys, 2)
    with pytest.raises(batchwell.Error, match=f"{message}.*strict=False"):
        resumed(toys, state, **arguments)
    with resumed(toys, state, strict=False, **arguments) as loader:
        assert len(digests(loader)) == 4


def test_with_groups_the_global_batch_size_changes_only_between_epochs(toys):
    with pytest.raises(batchwell.Error, match="global batch size of 4"):
        resumed(toys, state_after(toys, 2, "grouped"), "grouped", 5)
    with resumed(toys, state_after(toys, None, "grouped"), "grouped", 5) as loader:
        assert sum(len(samples(batch)) for batch in loader) == 22 and loader.epoch == 1


@pytest.mark.parametrize(
    ("change", "message"),
    [({"version": 3}, "upgrade"), ({"position": -1}, "position"), ({"epoch": "1"}, "epoch")],
)
def test_a_damaged_or_newer_state_is_refused(toys, change, message):
    with pytest.raises(batchwell.Error, match=message):
        resumed(toys, state_after(toys, 1) | change)


def test_a_checkpoint_follows_the_data_and_not_their_folder(figures, tmp_path):
    with Loader(figures / "pipelines.yaml", "pose", 8, workers=1) as loader:
        batches = iter(loader)
        next(batches)
        state, rest = saved(loader), digests(batches)
    moved = shutil.copytree(figures, tmp_path / "moved", copy_function=shutil.copyfile)
    with Loader(moved / "pipelines.yaml", "pose", 8, workers=1) as loader:
        loader.load_state_dict(state)
        assert digests(loader) == rest
    shutil.copyfile(moved / "images/000000000001.jpg", moved / "images/000000000002.jpg")
    with (
        Loader(moved / "pipelines.yaml", "pose", 8) as loader,
        pytest.raises(batchwell.Error, match="other data"),
    ):
        loader.load_state_dict(state)


def test_a_stored_state_of_format_1_opens(toys):
    """Users hold states like this one. It must never be edited."""
    state = {
        "version": 1,
        "epoch": 3,
        "position": 16,
        "step": 4,
        "finished": False,
        "fingerprint": "6b508bc9e520776b778b182ddea9f77d",
        "seed": 7,
        "shuffle": True,
        "global_batch_size": 4,
    }
    with resumed(toys, state, seed=7) as loader:
        assert [batch["index"].tolist() for batch in loader] == [[15, 18, 19, 9], [3, 16]]


def test_a_look_aside_during_a_pass_moves_nothing(toys):
    with Loader(toys.grpc, "toy", 4) as loader:
        batches = iter(loader)
        next(batches)
        next(iter(loader))  # as a logging callback does
        next(batches)
        assert saved(loader) == state_after(toys, 2)
        digests(batches)
        assert digests(loader) == digests(undisturbed(toys.file, "toy", 4, epochs=2))[6:]


def test_a_live_iterator_goes_on_from_a_loaded_state(toys):
    with Loader(toys.grpc, "toy", 4) as loader:
        batches = loader.forever()
        next(batches)
        state, following = saved(loader), digests(batches, 7)
        later = saved(loader)
        loader.load_state_dict(state)
        assert digests(batches, 7) == following and saved(loader) == later


def test_an_epoch_set_before_loading_does_not_discard_the_state(toys):
    state = state_after(toys, 2) | {"epoch": 3}
    with Loader(toys.grpc, "toy", 4) as loader:
        loader.set_epoch(0)
        loader.load_state_dict(state)
        assert len(digests(loader)) == 4 and loader.epoch == 3


def test_after_a_timeout_the_epoch_goes_on(toys, gate):
    with Loader(toys.grpc, "toy", 4, shuffle=False, options=gate.at(9), timeout=8) as loader:
        rows = []
        with pytest.raises(batchwell.Error, match="still making it"):
            for batch in loader:
                rows += batch["index"].tolist()
        gate.open()
        assert rows + [row for batch in loader for row in batch["index"]] == list(range(22))


def test_a_second_forever_goes_on_where_the_first_stopped(toys):
    with Loader(toys.grpc, "toy", 4) as parts, Loader(toys.grpc, "toy", 4) as whole:
        assert digests(parts.forever(), 3) + digests(parts.forever(), 4) == digests(
            whole.forever(), 7
        )


@pytest.mark.filterwarnings("ignore::batchwell.BadSampleWarning")
def test_max_bad_holds_in_the_part_of_an_epoch_that_a_resumed_rank_sees(tmp_path):
    """It gets 80 of the 2,000 rows, of which the whole epoch may have 80 bad."""
    file = write_pipelines(tmp_path, toy=toy_entry(2000))
    faults = {str(row): "bad" for row in range(0, 2000, 2)}
    arguments = {"rank": 0, "world_size": 2, "max_bad": 0.04, "options": {"faults": faults}}
    with Loader(file, "toy", 10, workers=1, **arguments) as loader:
        loader.load_state_dict(loader.state_dict() | {"position": 1840, "step": 92})
        with pytest.raises(batchwell.Error, match=r"max_bad=0\.04 allows among this process's"):
            list(loader)
