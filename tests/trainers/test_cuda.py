"""On a real GPU. test_devices.py has the same waits against a stand-in, for every machine."""

import itertools
import sys

import pytest
import torch

from batchwell import Loader, _devices
from batchwell.torch import DataLoader
from tests.client.dataset.sets import assert_same
from tests.harness.processes import wait_until
from tests.harness.vision import import_torchvision
from tests.sources.python.test_types import MINE
from tests.trainers.test_devices import KEYS, LARGE

pytestmark = [
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device"),
    pytest.mark.fresh_interpreters,
]
CYCLES = 400_000_000  # for which a stream is kept busy: far longer than a batch takes to arrive


@pytest.fixture(scope="module")
def expected(toys):
    with Loader(toys.grpc, "toy", 2, columns=KEYS, options=LARGE) as plain:
        return [[torch.from_numpy(array).clone() for array in batch] for batch in plain]


def on_the_gpu(toys, **more):
    return DataLoader(toys.grpc, "toy", 2, device="cuda", columns=KEYS, options=LARGE, **more)


def what_the_steps_read(toys, late):
    steps, read = torch.cuda.Stream(), []
    delayed = steps if late == "steps" else _devices._side_stream(torch.cuda.current_device())
    with on_the_gpu(toys) as loader, torch.cuda.stream(steps):
        for batch in loader:
            with torch.cuda.stream(delayed):
                torch.cuda._sleep(CYCLES)
            assert all(tensor.is_cuda for tensor in batch)
            read.append([tensor.clone() for tensor in batch])
    torch.cuda.synchronize()
    return [[tensor.cpu() for tensor in batch] for batch in read]


@pytest.mark.parametrize("late", ["steps", "copies"])
def test_steps_read_whole_batches_however_late_the_gpu_is(toys, expected, late):
    for _ in range(2):  # the first pass allocates, which can make the streams wait for each other
        torch.testing.assert_close(what_the_steps_read(toys, late), expected)


@pytest.mark.parametrize(
    ("owner", "safeguard", "late"),
    [(torch.cuda.Stream, "wait_event", "copies"), (torch.Tensor, "record_stream", "steps")],
)
def test_the_delays_show_up_a_missing_safeguard(
    toys, expected, monkeypatch, owner, safeguard, late
):
    what_the_steps_read(toys, late)
    monkeypatch.setattr(owner, safeguard, lambda *_: None)
    with pytest.raises(AssertionError, match=r"not close|not equal"):
        torch.testing.assert_close(what_the_steps_read(toys, late), expected)


def test_batches_cross_while_a_step_runs_and_the_trainer_does_not_wait_for_it(toys):
    steps = torch.cuda.current_stream()
    with on_the_gpu(toys) as loader:
        assert len(list(loader)) == 11
        batches = iter(loader)
        torch.cuda._sleep(20 * CYCLES)
        assert len(list(itertools.islice(batches, 4))) == 4
        _devices._side_stream(torch.cuda.current_device()).synchronize()
        assert not steps.query()
    steps.synchronize()


def test_a_graph_is_captured_while_the_next_batches_arrive(toys, expected):
    graph, doubled = torch.cuda.CUDAGraph(), []
    with on_the_gpu(toys, prefetch=8) as loader:
        batches = iter(loader)
        given = next(batches)[0].clone()
        (feed,) = loader._session._feeds
        with torch.cuda.graph(graph):
            result = given * 2
            wait_until(lambda: len(feed._ready) >= 8)
        for image, *_ in batches:
            given.copy_(image)
            graph.replay()
            doubled.append(result.cpu())
    torch.testing.assert_close(doubled, [image * 2 for image, *_ in expected[1:]])


def test_a_pipelines_batches_stay_pinned_in_main_memory_with_cuda_as_the_default(toys, expected):
    arguments = {"pin_memory": True, "columns": KEYS, "options": LARGE}
    with torch.device("cuda"), DataLoader(toys.grpc, "toy", 2, **arguments) as loader:
        batches = [list(batch) for batch in loader]
    assert all(tensor.is_pinned() for batch in batches for tensor in batch)
    torch.testing.assert_close(batches, expected)


@pytest.mark.parametrize("placement", [{"device": "cuda"}, {"pin_memory": True}])
def test_bfloat16_and_boxes_keep_their_classes(project, placement):
    import_torchvision()
    project.write("mine.py", MINE)
    file = project.file({"collate": "mine:collate"})
    sys.path.insert(0, str(project.folder))
    import mine

    wanted = next(iter(torch.utils.data.DataLoader(mine.Data(), 2, collate_fn=mine.collate)))
    with DataLoader(file, "it", 2, shuffle=False, workers=1, **placement) as loader:
        target = loader.peek().targets[1]
    assert all(each.is_cuda or each.is_pinned() for each in target.values())
    assert all(each.is_cuda == ("device" in placement) for each in target.values())
    assert_same({key: each.cpu() for key, each in target.items()}, dict(wanted.targets[1]))


class Rows(torch.utils.data.Dataset):
    """Its arrays cross on a worker's shelf, in its pipe, and as numpy's."""

    def __len__(self):
        return 24

    def __getitem__(self, index):
        large = torch.full((1 << 16,), index)
        return large, large.bfloat16(), large.numpy(), index


@pytest.mark.parametrize("workers", [0, 2])
def test_a_datasets_pinned_batches_outlast_their_late_copies(workers):
    torch.zeros(1, device="cuda")  # so the workers are forked from a process that has used it
    wanted = list(torch.utils.data.DataLoader(Rows(), 2))
    with DataLoader(Rows(), 2, num_workers=workers, pin_memory=True) as loader:
        for _ in range(2):
            copies = []
            for batch in loader:
                assert all(tensor.is_pinned() for tensor in batch)
                torch.cuda._sleep(CYCLES // 4)
                copies.append([tensor.cuda(non_blocking=True) for tensor in batch])
            assert_same([[tensor.cpu() for tensor in batch] for batch in copies], wanted)


class Noise(torch.utils.data.Dataset):
    def __len__(self):
        return 8

    def __getitem__(self, index):
        return torch.rand(3, device="cuda")


def test_a_dataset_that_draws_on_the_gpu_gives_one_stream_and_leaves_the_trainers_draws_alone():
    def stream(**arguments):
        torch.manual_seed(0)
        before = torch.cuda.get_rng_state()
        batches = torch.cat(list(DataLoader(Noise(), 2, **arguments)))
        assert torch.equal(torch.cuda.get_rng_state(), before) and batches.is_cuda
        return batches.tolist()

    rows = stream(num_workers=2, multiprocessing_context="spawn")
    assert len(set(map(tuple, rows))) == 8
    assert rows == stream(num_workers=1, multiprocessing_context="spawn") == stream()


def test_a_dataset_that_is_the_first_to_use_the_gpu_leaves_the_trainers_seed(launch):
    script = """if True:
        import torch
        from batchwell.torch import DataLoader
        from tests.trainers.test_cuda import Noise

        def draws():
            torch.manual_seed(5)
            batch = next(iter(DataLoader(Noise(), 2)))
            return batch.tolist(), torch.rand(3, device="cuda").tolist()

        assert not torch.cuda.is_initialized()
        assert draws() == draws()
    """
    launch("-c", script, on_gpu=True).finish()


def test_a_source_that_draws_on_the_gpu_gives_one_stream(project):
    project.dataset("import torch\nreturn {'noise': torch.rand(3, device='cuda')}")

    def stream(workers):
        with Loader(project.file(), "it", 2, workers=workers) as loader:
            return [tuple(row) for batch in loader for row in batch["noise"].tolist()]

    rows = stream(1)
    assert len(set(rows)) == 8 and rows == stream(2)


def test_an_order_drawn_on_the_gpu_is_torchs_and_resumes():
    def make(kind):
        return kind(range(20), 2, shuffle=True, generator=torch.Generator("cuda").manual_seed(1))

    with torch.device("cuda"):
        wanted, loader, resumed = make(torch.utils.data.DataLoader), *map(make, [DataLoader] * 2)
        batches = list(itertools.islice(loader, 3))
        resumed.load_state_dict(loader.state_dict())
        assert torch.equal(torch.cat([*batches, *resumed, *resumed]), torch.cat([*wanted, *wanted]))
