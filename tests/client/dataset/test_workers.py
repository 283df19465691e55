"""Workers that fail, and workers that must go."""

import functools
import multiprocessing
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch

from batchwell.torch import DataLoader
from tests.client.dataset.sets import Made, Noisy, plain
from tests.harness.processes import is_running, wait_until

PIDS = Made(40, lambda _: os.getpid())


def _gone(pids):
    wait_until(lambda: not any(map(psutil.pid_exists, pids)), "the workers to be reaped")
    return True


@pytest.mark.parametrize("fatal", [0, 9, 21])
def test_a_killed_worker_changes_nothing(tmp_path, caplog, fatal):
    class Dying(Noisy):
        def __getitem__(self, index):
            if index == fatal and not (tmp_path / "died").exists():
                (tmp_path / "died").touch()
                os.kill(os.getpid(), signal.SIGKILL)
            return *super().__getitem__(index), torch.full((9000,), index)

    runs = []
    for _ in range(2):
        torch.manual_seed(0)
        runs.append(plain(DataLoader(Dying(), 4, num_workers=2)))
    assert runs[0] == runs[1] and caplog.text.count("was killed") == 1


def test_a_kept_worker_that_dies_between_epochs_is_replaced():
    with DataLoader(PIDS, 20, num_workers=1, persistent_workers=True) as loader:
        (pid,) = torch.cat([*loader, *loader]).unique().tolist()
        os.kill(pid, signal.SIGKILL)
        assert len(later := torch.cat(list(loader))) == 40 and pid not in later
    assert not psutil.pid_exists(int(later[0]))


def test_a_sample_that_always_kills_is_named_and_the_pass_can_go_on():
    batches = iter(DataLoader(Made(6, lambda i: os._exit(7) if i == 3 else i), 2, num_workers=1))
    assert next(batches).tolist() == [0, 1]
    with pytest.raises(RuntimeError, match=r"exited with status 7 .* \[2, 3\]"):
        next(batches)
    assert [batch.tolist() for batch in batches] == [[4, 5]]


@pytest.mark.parametrize("workers", [0, 2])
def test_an_exception_keeps_its_type_and_comes_in_its_turn(workers):
    batches = iter(DataLoader(Made(3, lambda i: 2 // (i - 1)), None, num_workers=workers))
    assert next(batches) == -2
    with pytest.raises(ZeroDivisionError, match="(?s)indices 1.*<lambda>" if workers else None):
        next(batches)
    assert list(batches) == [2]


@pytest.mark.parametrize("workers", [0, 1])
def test_a_stop_iteration_from_the_dataset_does_not_end_the_epoch_quietly(workers):
    with pytest.raises(RuntimeError, match="raised StopIteration"):
        list(DataLoader(Made(3, lambda _: next(iter([]))), num_workers=workers))


def test_errors_of_worker_init_fn_and_of_pickling_reach_the_trainer():
    with pytest.raises(KeyError, match="missing"):
        list(DataLoader([1], num_workers=1, worker_init_fn=lambda _: {}["missing"]))
    with pytest.raises(TypeError, match="cannot pickle"):
        list(DataLoader(Made(1, lambda _: threading.Lock()), None, num_workers=1))


def test_batches_with_more_indices_than_a_pipe_holds(tmp_path):
    def text(index):
        if index == 40_000 and not (tmp_path / "died").exists():
            (tmp_path / "died").touch()
            os._exit(1)
        return str(index)

    batches = DataLoader(Made(90_000, text), 30_000, num_workers=1)
    assert [row for batch in batches for row in batch] == list(map(str, range(90_000)))
    wait_until(
        lambda: all(each.name != "batchwell-tasks" for each in threading.enumerate()),
        "the threads that sent the tasks to end",
    )


@pytest.mark.parametrize("size", [1, 30_000])
def test_a_timeout_names_the_indices_and_the_stuck_worker_is_ended(monkeypatch, size):
    monkeypatch.setattr("batchwell._dataset.child.GRACE_SECONDS", 0.1)
    before = set(multiprocessing.active_children())
    dataset = Made(2 * size, lambda _: signal.pause())
    batches = iter(DataLoader(dataset, size, num_workers=1, timeout=0.05))
    (worker,) = set(multiprocessing.active_children()) - before
    with pytest.raises(RuntimeError, match=r"timed out after 0.05 seconds.*\[0[],]"):
        next(batches)
    del batches
    assert _gone([worker.pid])


def test_workers_and_their_pipes_go_with_a_pass_that_ends_or_is_dropped():
    loader, descriptors = DataLoader(PIDS, 2, num_workers=2), psutil.Process().num_fds()
    assert _gone(torch.cat(list(loader)).unique().tolist())
    pids = next(iter(loader)).tolist()  # not in the assert, which would keep the iterator
    assert _gone(pids)
    loader.close()
    wait_until(lambda: psutil.Process().num_fds() <= descriptors, "the pipes to be closed")


@pytest.mark.parametrize("persistent", [False, True])
def test_two_passes_at_once_are_both_whole(persistent):
    with DataLoader(range(9), None, num_workers=2, persistent_workers=persistent) as loader:
        assert list(zip(loader, loader, strict=True)) == [(row, row) for row in range(9)]


def test_a_pass_goes_on_rightly_after_ctrl_c(monkeypatch):
    def interrupted(*_):
        monkeypatch.undo()
        raise KeyboardInterrupt

    with DataLoader(range(9), None, num_workers=1, persistent_workers=True) as loader:
        batches = iter(loader)
        monkeypatch.setattr("batchwell._dataset.pool.Pool._notice", interrupted)
        with pytest.raises(KeyboardInterrupt):
            next(batches)
        assert [*batches, *loader] == 2 * list(range(9))


@pytest.mark.parametrize("workers", [0, 1])
def test_batches_are_pinned_for_a_simulated_gpu(monkeypatch, workers):
    empty, pinned, devices = torch.empty, [], []

    def pinnable(*size, pin_memory=False, **keywords):
        tensor = empty(*size, **keywords)
        pinned.extend([tensor] * pin_memory)
        return tensor

    def pin(tensor, device=None):
        if tensor.data_ptr() not in [each.data_ptr() for each in pinned]:
            pinned.append(tensor := tensor.clone())
        return tensor

    monkeypatch.setattr(torch, "empty", pinnable)
    monkeypatch.setattr(torch.Tensor, "pin_memory", pin)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 3)
    monkeypatch.setattr(torch.cuda, "set_device", devices.append)
    monkeypatch.setattr(torch, "set_num_threads", lambda _: None)
    dataset = Made(2, lambda index: (torch.full((9000,), index), index))
    ((large, small),) = DataLoader(dataset, 2, num_workers=workers, pin_memory=True)
    assert [each.data_ptr() for each in pinned] == [large.data_ptr(), small.data_ptr()]
    assert large[:, -1].tolist() == small.tolist() == [0, 1] and devices == [3] * workers


def test_stats_count_batches_and_waits():
    loader = DataLoader(range(10), 4, num_workers=1)
    assert loader.stats()["batches"] == 0
    assert len([*loader, *loader]) == 6
    stats = loader.stats(reset=True)
    assert (stats["batches"], stats["samples"], loader.stats()["batches"]) == (6, 20, 0)
    assert 0 < stats["wait_seconds"] <= stats["seconds"] and stats["first_batch_seconds"] > 0


_UNGUARDED = """
import collections, dataclasses, multiprocessing, sys, numpy as np, torch
from batchwell.torch import DataLoader
print("the script runs", flush=True)
context = multiprocessing.get_context(sys.argv[1])
Pair = collections.namedtuple("Pair", "row draw")
Key = collections.namedtuple("Key", "row")
rng, scale, calls = np.random.default_rng(), 1, context.Value("i", 0)

@dataclasses.dataclass
class Batch:
    pairs: Pair

class Rows:
    def __len__(self): return 4
    def __getitem__(self, key):
        assert type(key) is Key
        calls.value, row = calls.value + 1, key.row
        return Pair(torch.full((9000,), row * scale), rng.random())

def run(**arguments):
    torch.manual_seed(0)
    collate = lambda samples: Batch(torch.utils.data.default_collate(samples))
    keys = list(map(Key, torch.arange(4)))
    batches = list(DataLoader(Rows(), 2, sampler=keys, collate_fn=collate, **arguments))
    assert all(type(each) is Batch and type(each.pairs) is Pair for each in batches)
    return [(each.pairs.row[:, -1].tolist(), each.pairs.draw.tolist()) for each in batches]

scale = 10
batches = run(num_workers=1, multiprocessing_context=context)
assert calls.value == 4 and batches[1][0] == [20, 30], (calls.value, batches)
assert batches == run() and rng.random() not in batches[0][1]
"""


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_script_needs_no_guard_and_runs_once(fleet, preload, tmp_path, method):
    preload("torch")
    (script := tmp_path / "train.py").write_text(_UNGUARDED)
    as_file = f"import runpy; runpy.run_path({str(script)!r}, run_name='__main__')"
    for code in (as_file, _UNGUARDED) if method == "fork" else (as_file,):  # a notebook has no file
        trainer = fleet.script(code, method)
        assert trainer.popen.wait() == 0 and trainer.log == "the script runs\n"


_LEFT_RUNNING = """
import torch
from batchwell.torch import DataLoader
loader = DataLoader([[torch.ones(1)] * 500] * 99, num_workers=2, prefetch_factor=20)
batches = iter(loader)
next(batches)
"""


@pytest.mark.fresh_interpreters
def test_a_script_ends_cleanly_in_the_middle_of_a_pass(fleet):
    trainer = fleet.script(_LEFT_RUNNING, PYTHONWARNINGS="ignore")
    assert (trainer.popen.wait(), trainer.log) == (0, "")


_KILLED = """
import signal
from batchwell.torch import DataLoader
loaders = [DataLoader(range(4), num_workers=2, persistent_workers=True) for _ in range(2)]
print("batches", [len(list(each)) for each in loaders], flush=True)
signal.pause()
"""


def test_workers_end_with_a_trainer_that_is_killed(fleet, preload):
    preload("torch")
    trainer = fleet.script(_KILLED)
    trainer.await_log(r"batches \[4, 4\]")
    workers = trainer.children()
    assert len(workers) == 4
    os.kill(trainer.pid, signal.SIGKILL)
    wait_until(lambda: not any(map(is_running, workers)), "the workers to end")


@pytest.mark.parametrize("has_started", [True, False])
def test_a_gpus_generator_is_seeded_for_each_batch_and_given_back(monkeypatch, has_started):
    """A generator of the CPU stands in. tests/trainers/test_cuda.py has the real one."""
    gpus, started = torch.Generator(), []
    monkeypatch.setattr(torch.cuda, "default_generators", (gpus,))
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: bool(started))

    def draw(_):
        started.append(True)
        return torch.rand((), generator=gpus).item()

    def stream(trainers_seed, workers):
        started[:] = [True] * has_started
        before = gpus.manual_seed(trainers_seed).get_state()
        generator = torch.Generator().manual_seed(0)
        loader = DataLoader(range(6), 1, num_workers=workers, collate_fn=draw, generator=generator)
        draws = list(loader)
        assert torch.equal(gpus.get_state(), before)
        return draws

    draws = stream(1, 0)
    assert len(set(draws)) == 6 and draws == stream(2, 0) == stream(3, 2)


@pytest.mark.parametrize("is_made_there", [False, True])
def test_a_thread_that_only_prefetches_leaves_the_gpus_generator_alone(monkeypatch, is_made_there):
    """The trainer's thread draws from it meanwhile, for dropout."""
    gpus = torch.Generator().manual_seed(7)
    monkeypatch.setattr(torch.cuda, "default_generators", (gpus,))
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)

    def draw(_):
        return gpus.initial_seed(), torch.rand((), generator=gpus).item()

    with ThreadPoolExecutor(1) as thread:
        make = functools.partial(DataLoader, range(3), 1, collate_fn=draw)
        loader = thread.submit(make).result() if is_made_there else make()
        seeds, draws = zip(*thread.submit(list, loader).result(), strict=True)
    assert len(set(draws)) == 3 and (7 not in seeds if is_made_there else seeds == (7, 7, 7))
