import io
import itertools
import json
import random

import numpy as np
import pytest
import torch
from torch.utils import data

from batchwell.torch import DataLoader
from tests.client.dataset.sets import Noisy, plain, seed_all


class InPlace(data.Sampler):
    """Each epoch's order builds on the last one's."""

    def __init__(self):
        self.rows = list(range(22))

    def __iter__(self):
        random.shuffle(self.rows)
        return iter(self.rows)


class OwnGenerator:
    def __init__(self):
        self.rng, self.passes = np.random.default_rng(random.getrandbits(32)), 0

    def __iter__(self):
        self.passes += 1
        return (self.rng.integers(0, 22, self.passes + 1) for _ in range(6))


ARGUMENTS = {
    "in order": lambda: {"batch_size": 4},
    "shuffled": lambda: {"batch_size": 4, "shuffle": True},
    "generator": lambda: {
        "batch_size": 4,
        "shuffle": True,
        "generator": torch.Generator().manual_seed(random.getrandbits(32)),
    },
    "weighted": lambda: {"batch_size": 4, "sampler": data.WeightedRandomSampler([1, 2] * 11, 22)},
    "distributed": lambda: {"batch_size": 2, "sampler": data.DistributedSampler(range(22), 2, 1)},
    "in place": lambda: {"batch_size": 4, "sampler": InPlace()},
    "own generator": lambda: {"batch_sampler": OwnGenerator()},
}


def _train(loader, first_epoch=0):
    """Yields each batch and each epoch's end, with the epoch that a checkpoint would name."""
    for epoch in range(first_epoch, 3):
        if isinstance(loader.sampler, data.DistributedSampler):
            loader.sampler.set_epoch(epoch)
        for batch in loader:
            torch.rand(1)  # as dropout does
            yield plain([batch]), epoch
        yield "end", epoch + 1


def _check_resumes(arguments, before, after, stops):
    seed_all(0)
    loader = DataLoader(Noisy(), **arguments(), **before)
    run = [(*each, json.dumps(loader.state_dict())) for each in _train(loader)]
    assert len(run) == 21
    for stop in stops:
        _, epoch, state = run[stop]
        seed_all(100)
        resumed = DataLoader(Noisy(), **arguments(), **after)
        resumed.load_state_dict(json.loads(state))
        assert resumed.epoch == epoch
        assert list(_train(resumed, epoch)) == [each[:2] for each in run[stop + 1 :]], stop


@pytest.mark.parametrize("name", ARGUMENTS)
def test_a_run_resumes_at_every_step_with_other_workers(name):
    _check_resumes(ARGUMENTS[name], {"num_workers": 1}, {}, range(14))
    _check_resumes(ARGUMENTS[name], {}, {"num_workers": 2}, [15])


def test_a_run_with_persistent_workers_resumes():
    kept = {"num_workers": 1, "persistent_workers": True}
    _check_resumes(ARGUMENTS["shuffled"], kept, kept, [2, 6, 9])


def _stopped(steps=2, seed=0, length=22, **arguments):
    seed_all(seed)
    loader = DataLoader(Noisy(length), **arguments)
    return loader, plain(itertools.islice(loader, steps))


@pytest.mark.parametrize("workers", [0, 1])
def test_a_state_from_before_the_first_batch(workers):
    seed_all(0)
    loader = DataLoader(Noisy(), 4, shuffle=True, num_workers=workers)
    states, batches = [loader.state_dict()], iter(loader)
    states.append(loader.state_dict())
    expected = plain([*batches, *loader])
    for state in states:
        loader.load_state_dict(state)
        assert plain([*loader, *loader]) == expected


def test_after_a_break_the_next_pass_is_whole_and_the_state_is_of_the_broken_one():
    loader, _ = _stopped(batch_size=4, shuffle=True)
    torch.save(loader.state_dict(), file := io.BytesIO())
    assert len(list(loader)) == 6
    loader.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    assert (loader.epoch, loader.step, len(list(loader))) == (0, 2, 4)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_torchs_distributed_checkpoints_restore_it_into_a_fresh_loader(tmp_path):
    from torch.distributed import checkpoint

    loader, _ = _stopped(batch_size=4, shuffle=True)
    checkpoint.save({"loader": loader}, checkpoint_id=tmp_path)
    fresh = DataLoader(Noisy(), 4, shuffle=True)
    checkpoint.load({"loader": fresh}, checkpoint_id=tmp_path)
    assert fresh.state_dict() == loader.state_dict() and len(list(fresh)) == 4


def test_an_iterator_goes_on_from_a_state_that_is_loaded_meanwhile():
    loader = DataLoader(range(6), None)
    batches = iter(loader)
    first, state, second = next(batches), loader.state_dict(), next(batches)
    loader.load_state_dict(state)
    assert [first, second, *batches] == [0, 1, 1, 2, 3, 4, 5]


@pytest.mark.parametrize("of_sampler", [False, True])
def test_another_epoch_than_the_saved_one_starts_afresh(of_sampler):
    sampler = data.DistributedSampler(range(22), 1, 0)
    loader, _ = _stopped(batch_size=4, sampler=sampler)
    state = loader.state_dict()
    for epoch, steps in ((0, 4), (1, 6)):
        loader.load_state_dict(state)
        (sampler if of_sampler else loader).set_epoch(epoch)
        assert len(list(loader)) == steps and sampler.epoch == epoch


@pytest.mark.parametrize(("ranks", "size"), [(2, 2), (4, 1)])
def test_rank_zeros_state_serves_all_ranks_of_a_run_with_the_same_global_batch(ranks, size):
    def sampler(rank, ranks):
        return data.DistributedSampler(range(24), ranks, rank)

    runs = [_stopped(length=24, batch_size=2, sampler=sampler(rank, 2)) for rank in range(2)]
    state = runs[0][0].state_dict()
    rows = [row for _, batches in runs for batch in batches for row in batch[0]]
    for rank in range(ranks):
        loader = DataLoader(Noisy(24), size, sampler=sampler(rank, ranks))
        loader.load_state_dict(state)
        rows += [row for batch in plain(loader) for row in batch[0]]
    assert sorted(rows) == list(range(24))


def test_another_ranks_state_does_not_give_it_that_ranks_generator():
    loader, _ = _stopped(batch_size=2, sampler=data.DistributedSampler(range(22), 2, 0))
    state = loader.state_dict()
    torch.manual_seed(1)
    other, before = (
        DataLoader(Noisy(), 2, sampler=data.DistributedSampler(range(22), 2, 1)),
        torch.get_rng_state(),
    )
    other.load_state_dict(state)
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize("kind", ["torch", "numpy", "global"])
@pytest.mark.parametrize("are_apart", [False, True])
def test_rank_zeros_state_keeps_generators_apart_or_together(monkeypatch, caplog, kind, are_apart):
    class Drawn:
        def __init__(self, rng):
            self.rng = rng

        def __iter__(self):
            return iter(self.rng.permutation(22).tolist())

    def on_rank(rank):
        monkeypatch.setattr("batchwell._dataset.course.share_of", lambda _: (rank, 2))
        torch.manual_seed(0)
        np.random.seed(seed := rank * are_apart)
        sampler = {
            "torch": data.RandomSampler(range(22), generator=torch.Generator().manual_seed(seed)),
            "numpy": Drawn(np.random.default_rng(seed)),
            "global": Drawn(np.random),
        }[kind]
        return DataLoader(range(22), None, sampler=sampler)

    first = on_rank(0)
    batches = itertools.chain(first, first, first)
    assert len(list(itertools.islice(batches, 25))) == 25
    state, rest = first.state_dict(), list(batches)
    second = on_rank(1)
    second.load_state_dict(state)
    rows = [*second, *second]
    assert len(rows) == len(rest) and (rows[-22:] != rest[-22:]) == (rows != rest) == are_apart
    assert ("each rank's own state" in caplog.text) == are_apart


def test_a_look_at_one_batch_is_no_epoch():
    loader = DataLoader(range(4), None)
    assert next(iter(loader)) == 0
    assert [loader.state_dict()["epoch"] for _ in range(2) for _ in loader] == [0] * 4 + [1] * 4


@pytest.mark.parametrize("told", ["loader", "sampler", "neither"])
def test_a_look_at_one_batch_does_not_use_up_a_checkpoint_unnoticed(caplog, told):
    arguments = ARGUMENTS["distributed" if told == "sampler" else "shuffled"]
    loader, _ = _stopped(**arguments())
    state, runs = loader.state_dict(), []
    for looks in (False, True):
        loader = DataLoader(Noisy(), **arguments())
        loader.load_state_dict(state)
        if looks:
            next(iter(loader))
        runs.append([])
        for epoch in range(loader.epoch, 2):
            if told != "neither":
                (loader if told == "loader" else loader.sampler).set_epoch(epoch)
            runs[-1] += plain(loader)
    assert len(runs[0]) == 10
    assert (runs[0] != runs[1]) == ("left after one batch" in caplog.text) == (told == "neither")


def test_a_look_in_the_middle_of_a_pass_is_not_what_a_checkpoint_holds():
    loader = DataLoader(range(9), None, shuffle=True)
    batches = iter(loader)
    seen = [next(batches) for _ in range(4)]
    next(iter(loader))
    resumed = DataLoader(range(9), None, shuffle=True)
    resumed.load_state_dict(loader.state_dict())
    assert resumed.epoch == 0 and sorted([*seen, *resumed]) == list(range(9))


@pytest.mark.parametrize("scored", [3, None])
@pytest.mark.parametrize("kind", ["shuffled", "distributed"])
def test_a_state_saved_after_a_pass_inside_the_loop_goes_on_with_the_loop(kind, scored):
    def train(loader, states):
        seen, batches = [], iter(loader)
        while batch := next(batches, None):
            seen += plain([batch])
            if loader.step % 2 == 0:
                assert list(itertools.islice(loader, scored))
                states.append((len(seen), loader.state_dict()))
        return seen

    loader, states = DataLoader(Noisy(40), **ARGUMENTS[kind]()), []
    whole, following = train(loader, states), plain(loader)
    for taken, state in states[:2]:
        resumed = DataLoader(Noisy(40), **ARGUMENTS[kind]())
        resumed.load_state_dict(state)
        assert (resumed.epoch, resumed.step) == (0, taken)
        assert train(resumed, []) == whole[taken:] and plain(resumed) == following


@pytest.mark.parametrize("wrapper", [lambda loader: loader, enumerate, lambda x: (b for b in x)])
@pytest.mark.parametrize("scored", [3, None])
@pytest.mark.parametrize(("step", "passes"), [(1, 1), (3, 2), (3, 1), (3, 0), (9, 2)])
def test_a_for_loop_keeps_its_position_through_any_passes_inside_it(
    caplog, wrapper, scored, step, passes
):
    def train(loader):
        seen, state = [], None
        for batch in wrapper(loader):
            seen.append(batch[1] if wrapper is enumerate else batch)
            if loader.step == step:
                assert all(list(itertools.islice(loader, scored)) for _ in range(passes))
                assert (loader.epoch, loader.step) == (0, step)
                state = loader.state_dict()
        return seen, state

    loader, resumed = (DataLoader(range(9), None, shuffle=True) for _ in range(2))
    (whole, state), following = train(loader), list(loader)
    resumed.load_state_dict(state)
    assert train(resumed)[0] == whole[step:] and list(resumed) == following
    assert resumed.epoch == loader.epoch == 2 and not caplog.text


@pytest.mark.parametrize(("step", "passes"), [(1, 1), (3, 2)])
def test_a_pass_whose_position_the_last_state_has_lost_refuses_to_go_on(step, passes):
    loader = DataLoader(range(9), None)
    batches = iter(loader)
    assert [next(batches) for _ in range(step)] and all(list(loader) for _ in range(passes))
    assert loader.state_dict()["step"] != step
    with pytest.raises(ValueError, match=f"not step {step} of epoch 0"):
        next(batches)


def test_a_loop_that_was_left_is_not_what_a_state_holds_though_its_iterator_is_kept():
    loader = DataLoader(range(9), None)
    kept = enumerate(loader)
    for _ in kept:
        break
    assert len(list(loader)) == 9 and loader.state_dict()["epoch"] == loader.epoch == 1


@pytest.mark.parametrize("sign", ["set_epoch", "a save", "a further epoch", None])
def test_an_iterator_that_was_given_up_but_kept_is_not_what_a_state_holds(caplog, sign):
    loader = DataLoader(range(9), None)
    given_up = iter(loader)
    assert [next(given_up), next(given_up)] == [0, 1]
    for _ in range(1 + (sign == "a further epoch")):
        if sign == "set_epoch":
            loader.set_epoch(1)
        for _ in loader:
            if sign == "a save":
                loader.state_dict()
    assert loader.state_dict()["step"] == (0 if sign else 2)
    assert ("still open at step 2" in caplog.text) == (sign is None)


@pytest.mark.parametrize("seed", [0, None])
def test_an_iterable_dataset_that_resumes_in_another_order_is_reported(caplog, seed):
    class Shuffled(data.IterableDataset):
        def __iter__(self):
            return ({"row": row} for row in np.random.default_rng(seed).permutation(1000))

    loader = DataLoader(Shuffled(), 8)
    assert len(list(itertools.islice(loader, 3))) == 3
    loader.load_state_dict(loader.state_dict())
    assert len(list(loader)) == 122
    assert ("repeats some rows" in caplog.text) == (seed is None)


def test_other_data_or_batches_are_refused_unless_strict_is_off():
    state = _stopped(batch_size=4)[0].state_dict()
    for loader, words in (
        (DataLoader(Noisy(23), 4), "22 samples, and this loader has 23"),
        (DataLoader(Noisy(), 2), "6 batches, and this loader has 11"),
    ):
        with pytest.raises(ValueError, match=words):
            loader.load_state_dict(state)
        loader.load_state_dict(state, strict=False)
        assert len(list(loader)) == len(loader) - 2


def test_a_sampler_that_does_not_repeat_itself_is_refused():
    class Unseeded:
        def __iter__(self):
            return iter(np.random.default_rng().permutation(22))

    loader, _ = _stopped(steps=4, batch_size=4, sampler=Unseeded())
    loader.load_state_dict(loader.state_dict())
    with pytest.raises(ValueError, match="repeat some rows and miss others"):
        list(loader)


@pytest.mark.parametrize(
    ("change", "words"),
    [({"step": -1}, "step=-1"), ({"now": None}, "now=None"), ({"dataset_format": 9}, "upgrade")],
)
def test_a_damaged_state_is_refused(change, words):
    loader = DataLoader([1])
    with pytest.raises(ValueError, match=words):
        loader.load_state_dict(loader.state_dict() | change)
    with pytest.raises(ValueError, match="not a loader's state"):
        loader.load_state_dict({"model": 1})


def _place(loader):
    state = loader.state_dict()
    return state["epoch"], state["step"]


def test_a_for_loop_keeps_its_position_beside_iterators_that_are_kept(caplog):
    loader, places = DataLoader(range(9), None), []
    partners = iter(loader)
    for _ in range(2):
        for _ in itertools.islice(loader, 3):
            look = iter(loader)
            next(look), next(partners)
            places.append(_place(loader))
        places.append(_place(loader))
    assert places == [(epoch, step) for epoch in range(2) for step in (1, 2, 3, 3)]
    assert not caplog.text


def test_a_pass_inside_the_first_step_after_a_checkpoint_is_whole(caplog):
    loader = DataLoader(range(9), None)
    assert len(list(itertools.islice(loader, 4))) == 4
    loader.load_state_dict(loader.state_dict())
    loader.set_epoch(0)
    seen = []
    for row in loader:
        seen.append((row, len(list(loader)), _place(loader)))
    assert seen == [(row, 9, (0, row + 1)) for row in range(4, 9)] and not caplog.text


def test_a_state_saved_during_an_inner_pass_holds_the_outer_loops_position(caplog):
    loader, places = DataLoader(range(3), None), []
    for _ in loader:
        for _ in loader:
            places.append(_place(loader))
    assert places == [(0, step) for step in (1, 2, 3) for _ in range(3)]
    assert caplog.text.count("outer loop") == 1


def test_a_for_loop_keeps_its_position_after_a_first_batch_that_next_took():
    loader, places = DataLoader(range(3), None), []
    batches = iter(loader)
    for _ in itertools.chain([next(batches)], batches):
        if loader.step > 1 and list(loader) == list(loader):
            places.append(_place(loader))
    assert places == [(0, 2), (0, 3)]


def test_a_loop_that_reads_ahead_keeps_its_position_in_its_last_step():
    def one_ahead(batches):  # as Accelerate's loader does
        held = next(batches)
        for batch in batches:
            yield held
            held = batch
        yield held

    loader = DataLoader(range(3), None)
    for _ in one_ahead(iter(loader)):
        assert len(list(loader)) == 3
    assert _place(loader) == (1, 0)


def test_a_for_loop_keeps_its_position_in_every_epoch_and_in_its_handlers():
    """From Python 3.12, a warm loop calls a generator from another offset, and handlers move."""
    loader, places = DataLoader(range(3), None), []
    for _ in range(4):
        for _ in (batch for batch in loader):
            try:
                raise MemoryError
            except MemoryError:
                assert list(loader) == list(loader)
                places.append(_place(loader))
    assert places == [(epoch, step) for epoch in range(4) for step in (1, 2, 3)]


def test_an_iterator_for_looks_may_go_on_after_a_loop_has_been_saved(caplog):
    loader = DataLoader(range(9), None)
    looks = iter(loader)
    assert next(looks) == 0
    for _ in loader:
        pass
    assert _place(loader) == (1, 0) and next(looks) == 1
    assert "not step 1 of epoch 0" in caplog.text


def test_a_pass_that_has_been_saved_before_refuses_to_go_on_once_a_state_has_lost_it():
    loader = DataLoader(range(9), None)
    batches = iter(loader)
    assert next(batches) == 0 and _place(loader) == (0, 1)
    for _ in loader:
        pass
    loader.state_dict()
    with pytest.raises(ValueError, match="not step 1 of epoch 0"):
        next(batches)


def test_a_state_of_one_of_two_open_passes_is_reported(caplog):
    loader = DataLoader(range(9), None)
    assert len([loader.state_dict() for _ in zip(loader, loader, strict=True)]) == 9
    assert caplog.text.count("not step 1 of epoch 0") == 1


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("wrapper", [lambda loader: loader, lambda loader: (b for b in loader)])
def test_a_state_saved_after_a_look_between_epochs_misses_no_batch(wrapper, workers):
    loader, resumed = (DataLoader(Noisy(), 4, True, num_workers=workers) for _ in range(2))
    list(loader)
    next(iter(wrapper(loader)))
    state, following = loader.state_dict(), plain(loader)
    resumed.load_state_dict(state)
    assert resumed.epoch == 1 and plain(resumed) == following


@pytest.mark.parametrize("how", ["for", "next"])
def test_a_run_that_ends_after_one_step_has_used_that_batch(how):
    loader = DataLoader(range(9), None)
    if how == "for":
        for batch in itertools.islice(loader, 1):
            assert batch == 0
    else:
        batches = iter(loader)
        assert next(batches) == 0
        del batches
    assert loader.state_dict()["step"] == 1
