"""The same arguments give what torch's DataLoader gives."""

import collections
import copy
import dataclasses
import inspect
import mmap
import pickle
import weakref

import numpy as np
import pytest
import torch
from torch.utils import data

from batchwell.torch import DataLoader, PipelineLoader
from tests.client.dataset.sets import Made, Noisy, assert_same, plain, seed_all
from tests.harness.vision import import_torchvision

ROWS = list(range(22))
Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass
class Record:
    values: torch.Tensor
    name: str


def _generator():
    return torch.Generator().manual_seed(5)


ARGUMENTS = {
    "defaults": dict,
    "shuffled": lambda: {"batch_size": 4, "shuffle": True},
    "drop_last": lambda: {"batch_size": 4, "shuffle": True, "drop_last": True},
    "generator": lambda: {"batch_size": 4, "shuffle": True, "generator": _generator()},
    "unbatched": lambda: {"batch_size": None, "shuffle": True},
    "replacement": lambda: {"batch_size": 8, "sampler": data.RandomSampler(ROWS, True, 70)},
    "subset": lambda: {"batch_size": 4, "sampler": data.SubsetRandomSampler([1, 3, 5, 7, 9])},
    "weighted": lambda: {"batch_size": 4, "sampler": data.WeightedRandomSampler(ROWS, 9)},
    "distributed": lambda: {"batch_size": 4, "sampler": data.DistributedSampler(ROWS, 3, 1)},
    "a list": lambda: {"batch_size": 2, "sampler": [5, 5, 0]},
    "batch_sampler": lambda: {"batch_sampler": [[3], [1, 2, 9], [0, 0]]},
    "nothing": lambda: {"batch_size": 30, "drop_last": True},
}


def _epochs(kind, **arguments):
    torch.manual_seed(3)
    loader, seen = kind(ROWS, **arguments), []
    for epoch in range(2):
        if isinstance(loader.sampler, data.DistributedSampler):
            loader.sampler.set_epoch(epoch)
        seen += [len(loader), list(loader), torch.rand(2)]
    return seen


@pytest.mark.parametrize("name", ARGUMENTS)
def test_the_order_and_the_trainers_own_draws_are_torchs(name):
    theirs = _epochs(data.DataLoader, **ARGUMENTS[name]())
    for workers in (0, 2):
        assert_same(_epochs(DataLoader, num_workers=workers, **ARGUMENTS[name]()), theirs)


def test_persistent_workers_have_torchs_order_too():
    arguments = {"batch_size": 4, "shuffle": True, "num_workers": 1, "persistent_workers": True}
    assert_same(_epochs(DataLoader, **arguments), _epochs(data.DataLoader, **arguments))


def test_it_is_a_torch_dataloader_with_torchs_signature():
    loader = DataLoader(ROWS, 4, True)
    assert isinstance(loader, data.DataLoader) and loader.dataset is ROWS
    assert inspect.signature(DataLoader.__init__) == inspect.signature(data.DataLoader.__init__)
    assert len(iter(loader)) == 6 and type(DataLoader[int](ROWS)) is DataLoader
    with pytest.raises(ValueError, match="mutually exclusive"):
        DataLoader(ROWS, shuffle=True, sampler=[1])


def test_texts_are_a_dataset_unless_a_pipeline_is_named():
    texts = ["http://127.0.0.1:1", "http://127.0.0.1:2"]
    assert list(DataLoader(texts, 2)) == [texts]
    for loader in (DataLoader(texts, "it", 2), DataLoader(texts[0], pipeline="it", batch_size=2)):
        assert type(loader) is PipelineLoader and isinstance(loader, DataLoader)


def test_a_subclass_may_have_its_own_arguments_and_attributes():
    class Doubled(DataLoader):
        def __init__(self, size, rows):
            super().__init__(rows, batch_size=size)
            self.epoch = self.step = "mine"

        def __iter__(self):
            return (2 * batch for batch in super().__iter__())

    loader = Doubled(2, [1, 2, 3])
    assert [batch.tolist() for batch in loader] == [[2, 4], [6]] and loader.epoch == "mine"
    with pytest.raises(ValueError, match="PipelineLoader"):
        Doubled(2, "grpc://127.0.0.1:1")


@pytest.mark.parametrize(
    "clone", [copy.copy, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))]
)
def test_a_copy_has_workers_and_a_position_of_its_own(clone):
    with DataLoader(ROWS, 11, num_workers=1, persistent_workers=True) as loader:
        batches = iter(loader)
        next(batches)
        with clone(loader) as twin:
            assert len(list(twin)) == 2
        assert loader.step == 1 and next(batches).tolist() == ROWS[11:]


def _of_every_type(index):
    import_torchvision()
    from torchvision import tv_tensors

    large = torch.arange(3 * 64 * 96, dtype=torch.float32).reshape(3, 64, 96) + index
    return collections.OrderedDict(
        pair=Pair(torch.full((2,), index, dtype=torch.bfloat16), f"name {index}"),
        record=Record(large.permute(1, 2, 0), "permuted"),
        boxes=tv_tensors.BoundingBoxes([[0, 1, 2, index]], format="XYWH", canvas_size=(9, 7)),
        image=tv_tensors.Image(large),
        arrays=[large.numpy(), large.numpy().T, np.array(["a", "b"]), np.float16(index)],
        views=[large[:, ::2], large[1], large[0, 0, :1].expand(5), large[:0], large[0, 0, 0]],
        odd=[
            torch.eye(3).to_sparse(),
            torch.ones(2, requires_grad=True),
            torch.tensor([1j]).conj(),
        ],
        parameter=torch.nn.Parameter(large),
        others=({1, 2}, None, b"bytes", 2**70),
    )


def test_a_batch_keeps_all_its_types():
    dataset = Made(3, _of_every_type)
    expected = list(data.DataLoader(dataset, 2, collate_fn=tuple))
    batches = list(DataLoader(dataset, 2, num_workers=1, collate_fn=tuple))
    assert_same(batches, expected)
    assert batches[0][0]["record"].values.stride() == expected[0][0]["record"].values.stride()


def test_the_default_collation_is_torchs():
    import_torchvision()
    from torchvision import tv_tensors

    def sample(index):
        large = torch.full((3, 64, 64), index)
        return {
            "pair": Pair(large.bfloat16(), "text"),
            "mixed": large.float() if index else large,
            "image": tv_tensors.Image(large),
            "rest": (large.numpy(), 1.5, True, large > 1),
        }

    dataset = Made(7, sample)
    assert_same(list(DataLoader(dataset, 2, num_workers=1)), list(data.DataLoader(dataset, 2)))


def test_a_class_that_cannot_be_imported_arrives_as_itself():
    local = collections.namedtuple("Local", "value")
    (batch,) = DataLoader([local(1), local(2)], 2, num_workers=1)
    assert type(batch) is local


def test_what_a_collate_fn_keeps_of_earlier_batches_stays_intact():
    kept = []

    def with_the_last(samples):
        kept.append(data.default_collate(samples))
        return kept[-1] + 100 * kept[max(len(kept) - 2, 0)]

    dataset = Made(4, lambda index: torch.full((20_000,), index))
    loader = DataLoader(dataset, num_workers=1, collate_fn=with_the_last)
    assert [batch.unique().item() for batch in list(loader)] == [0, 1, 102, 203]


def test_an_array_at_the_address_of_a_dropped_stack_is_not_taken_for_it():
    def collate(samples):
        small = data.default_collate([torch.ones(1 << 20, dtype=torch.uint8)])
        large = data.default_collate([torch.ones(8 << 20, dtype=torch.uint8)])
        del small  # which frees the 4 MB that were mapped for it
        return large, [np.frombuffer(mmap.mmap(-1, 4 << 20), np.uint8, 1 << 20) for _ in range(8)]

    ((large, zeros),) = DataLoader([0], num_workers=1, collate_fn=collate)
    assert large.all() and not np.any(zeros)


def test_a_read_only_array_arrives_writable():
    arrays = [np.frombuffer(bytes(size)) for size in (8, 80_000)]
    for kind in (data.DataLoader, DataLoader):
        (batch,) = kind(arrays, 2, num_workers=1, collate_fn=list)
        assert_same(batch, arrays)
        assert all(array.flags.writeable for array in batch)


def test_an_index_that_is_a_tensor_travels_without_the_tensor_that_it_is_from():
    dataset = Made(0, lambda index: (index, index.untyped_storage().nbytes()))
    loader = DataLoader(dataset, 4, sampler=torch.arange(1000)[:4], num_workers=1)
    assert plain(loader) == [[[0, 1, 2, 3], [8] * 4]]


def test_getitems_and_indices_of_any_kind():
    class Keyed:
        def __getitems__(self, keys):
            return [f"{name}{size}" for name, size in keys]

    batches = [[("a", 1), ("b", 2)], [("c", 3)]]
    loader = DataLoader(Keyed(), batch_sampler=batches, num_workers=1)
    assert list(loader) == [["a1", "b2"], ["c3"]]


def test_workers_know_who_they_are():
    def set_up(number):
        worker = data.get_worker_info()
        worker.dataset.known = [number, worker.id, worker.num_workers, torch.initial_seed()]

    dataset = Made(2, lambda _: [*dataset.known, data.get_worker_info().seed])
    seen = []
    for kind in (DataLoader, data.DataLoader):
        torch.manual_seed(1)
        seen.append(list(kind(dataset, None, num_workers=2, worker_init_fn=set_up)))
    assert seen[0] == seen[1]
    assert list(DataLoader(Made(1, lambda _: data.get_worker_info()), None)) == [None]


@pytest.mark.parametrize(("persistent", "expected"), [(False, [0, 1, 2]), (True, [0, 0, 0])])
def test_a_change_between_epochs_is_seen_as_in_torch(persistent, expected):
    dataset, seen = Made(1, lambda _: epoch), []
    loader = DataLoader(dataset, None, num_workers=1, persistent_workers=persistent)
    for epoch in range(3):  # noqa: B007
        seen += loader
    assert seen == expected


def test_the_stream_is_the_same_for_any_number_of_workers():
    def two_epochs(workers, seed=0):
        seed_all(seed)
        loader = DataLoader(Noisy(), 4, shuffle=True, num_workers=workers)
        return plain([*loader, *loader]), np.random.rand()

    batches, _ = expected = two_epochs(0)
    assert two_epochs(1) == two_epochs(3) == expected != two_epochs(0, seed=1)
    draws = np.concatenate([draws for _, draws in batches])
    assert len(np.unique(draws)) == draws.size


def test_ranks_with_one_seed_draw_alike_only_for_the_same_rows():
    def draws(rank):
        torch.manual_seed(0)
        dataset = Noisy()
        loader = DataLoader(dataset, 4, sampler=data.DistributedSampler(dataset, 2, rank))
        return next(iter(loader))[1]

    assert torch.equal(draws(0), draws(0)) and not (draws(0) == draws(1)).any()


def test_worker_init_fn_decides_whether_ranks_with_the_same_rows_draw_alike(monkeypatch):
    def draws(rank, set_up, workers=1):
        monkeypatch.setattr("batchwell._dataset.course.share_of", lambda _: (rank, 2))
        torch.manual_seed(0)
        return plain(DataLoader(Noisy(4), 2, num_workers=workers, worker_init_fn=set_up))

    first = draws(0, np.random.seed)
    assert first == draws(1, np.random.seed, workers=2)
    assert first != draws(1, lambda worker: np.random.seed(100 + worker))


def test_a_launchers_rank_splits_nothing(monkeypatch):
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert list(DataLoader(ROWS, None)) == ROWS


class Counting(data.IterableDataset):
    def __iter__(self):
        worker = data.get_worker_info()
        rows = ROWS[worker.id :: worker.num_workers] if worker else ROWS
        return ((row, torch.rand(())) for row in rows)


@pytest.mark.parametrize("workers", [0, 2])
def test_an_iterable_dataset_works_and_resumes(workers):
    torch.manual_seed(0)
    expected = plain(data.DataLoader(Counting(), 4, num_workers=workers))
    torch.manual_seed(0)
    loader = DataLoader(Counting(), 4, num_workers=workers)
    batches = iter(loader)
    seen = [next(batches), next(batches)]
    state, resumed = loader.state_dict(), DataLoader(Counting(), 4, num_workers=workers)
    torch.manual_seed(9)
    resumed.load_state_dict(state)
    assert plain([*seen, *resumed]) == expected


def _large(index, dtype=torch.float32):
    return (torch.arange(3 * 64 * 96).reshape(3, 64, 96) + index).to(dtype)


_REFILLED = _large(0)
LARGE_SAMPLES = {
    "alone": _large,
    "tuple": lambda n: (_large(n).permute(1, 2, 0), n, _large(-n, torch.bfloat16)),
    "dict": lambda n: {"a": _large(n), "name": str(n), "inner": [_large(-n).numpy()]},
    "named": lambda n: Pair(_large(n), [_large(2 * n)]),
    "one dtype differs": lambda n: [_large(n, torch.float64 if n == 3 else torch.float32)],
    "a refilled buffer": lambda n: (_REFILLED.fill_(n), _large(n)),
}


@pytest.mark.parametrize("make", LARGE_SAMPLES.values(), ids=LARGE_SAMPLES)
def test_large_samples_are_stacked_as_torch_stacks_them(make):
    dataset = Made(17, make)
    assert_same(list(DataLoader(dataset, 5, num_workers=1)), list(data.DataLoader(dataset, 5)))


def test_a_large_sample_of_another_shape_is_refused_and_the_pass_goes_on():
    batches = iter(DataLoader(Made(10, lambda n: _large(n)[: 3 - 2 * (n == 3)]), 5, num_workers=1))
    with pytest.raises(RuntimeError, match="each tensor to be equal size"):
        next(batches)
    assert_same(next(batches), torch.stack([_large(n) for n in range(5, 10)]))


def test_a_worker_does_not_hold_a_whole_batch_of_large_samples_twice():
    def make(index):
        sample = alive[index] = _large(index)
        return sample, len(alive)

    alive = weakref.WeakValueDictionary()
    ((_, held),) = DataLoader(Made(20, make), 20, num_workers=1)
    assert held.max() == 1


_RING, _ARRAYS, _RECORD = [_large(0) for _ in range(3)], np.zeros((3, 9000)), {}


def _refilled_array(index):
    _ARRAYS[index % 3] = index
    return torch.from_numpy(_ARRAYS[index % 3])


def _refilled_record(index):
    record = _RECORD if index else {}
    record["image"] = _large(index)
    return record


KEPT_SAMPLES = {
    "tensors": lambda n: (_RING[n % 3].fill_(n), _large(n)),
    "views": lambda n: _RING[n % 3].fill_(n)[1:],
    "detached": lambda n: _RING[n % 3].fill_(n).detach(),
    "arrays": _refilled_array,
    "a record": _refilled_record,
}


@pytest.mark.parametrize("make", KEPT_SAMPLES.values(), ids=KEPT_SAMPLES)
def test_what_a_dataset_keeps_and_changes_is_read_at_the_batchs_end_as_in_torch(make):
    dataset = Made(14, make)
    assert_same(list(DataLoader(dataset, 7, num_workers=1)), list(data.DataLoader(dataset, 7)))
