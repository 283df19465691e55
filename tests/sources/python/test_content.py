"""A dataset is told from another by its content, and held to it."""

import os
import shutil
import signal

import numpy as np
import psutil
import pytest

from batchwell import BadSampleWarning, Loader
from batchwell.wire.errors import Changed, InvalidInput
from batchwell_service.sources.python.summary import field_digests
from tests.harness.batches import open_pipeline, undisturbed

ROWS = np.arange(400)
ARRAY = """
    import numpy as np
    def Data(path=None, mode=None):
        return np.load(path or __file__.replace("mine.py", "x.npy"), mode)
"""
IN_A_FOLDER = """
    import os, numpy as np
    class Data:
        def __init__(self, root): self.root = root
        def __len__(self): return 40
        def __getitem__(self, index):
            path = f"{self.root}/{index}.npy"
            pixels = np.load(path) * (1 + 2e-7 * len(self.root) * (index % 3))
            return {"pixels": pixels, "path": path, "process": np.array([index, os.getpid()])}
"""


def with_array(project, source=()):
    project.write("mine.py", ARRAY)
    np.save(project.folder / "x.npy", ROWS)
    return project.file(source)


def rewrite(project, rows):
    np.load(project.folder / "x.npy", "r+")[:] = rows


def test_other_samples_get_another_queue_and_a_copy_the_same(project):
    project.write("mine.py", IN_A_FOLDER)
    for seed, name in enumerate(["v1/train", "v2/train"]):
        (folder := project.folder / name).mkdir(parents=True)
        for index, pixels in enumerate(np.random.default_rng(seed).random((40, 8, 8))):
            np.save(folder / f"{index}.npy", pixels)
    shutil.copytree(project.folder / "v1", project.folder / "far away")
    first, second, copy = (
        open_pipeline(project.file({"paths": {"root": f"{name}/train"}}), "it")
        for name in ("v1", "v2", "far away")
    )
    assert first.queue == copy.queue != second.queue
    assert first.checksums == copy.checksums
    assert "the fields ['process']" in first.notices()[0]


def z_scored(rng, shape):
    values = rng.normal(size=shape)
    return (values - values.mean(-1, keepdims=True)) / values.std(-1, keepdims=True)


@pytest.mark.parametrize(
    "make",
    [
        lambda rng: z_scored(rng, (12, 500)),
        lambda rng: z_scored(rng, (64, 64)).astype(np.float32),
        lambda rng: np.eye(4)[rng.integers(0, 4, 40)],
        lambda rng: 1.7e9 + 60 * float(rng.integers(10_000)),
    ],
    ids=["signals", "square", "one-hot", "times"],
)
def test_samples_with_equal_means_have_other_digests(make):
    samples = [make(np.random.default_rng(seed)) for seed in range(20)]
    assert len({field_digests(sample, ())[""] for sample in samples}) == 20


def test_rounding_leaves_the_digests_of_signals_as_they_are():
    for seed in range(20):
        signal = z_scored(np.random.default_rng(seed), (12, 500))
        assert field_digests(signal, ()) == field_digests(signal.astype(np.float32), ())


@pytest.mark.parametrize("in_args", [True, False])
def test_two_swapped_rows_show_in_a_table_that_paths_does_not_name(project, in_args):
    file = with_array(project, {"args": {"path": str(project.folder / "x.npy")} if in_args else {}})
    before = open_pipeline(file, "it").source.index.checksums
    rewrite(project, np.r_[0, 2, 1, 3:400])
    after = open_pipeline(file, "it").source.index.checksums
    assert before.keys() == after.keys() and before != after


def test_one_changed_row_of_a_file_that_the_factory_reads_shows(project):
    project.write("mine.py", "Data = lambda root: open(root + '/labels.csv').read().split()")
    queues = set()
    for name, label in (("v1", "0"), ("v2", "1")):
        project.write(f"{name}/train/labels.csv", "0\n" * 4321 + f"{label}\n" + "0\n" * 999)
        queues.add(open_pipeline(project.file({"paths": {"root": f"{name}/train"}}), "it").queue)
    assert len(queues) == 2


def test_files_that_the_dataset_writes_do_not_tell_a_second_start_from_the_first(project):
    code = """
        import os
        def Data(root, log):
            print("called", file=open(log, "a"))
            if not os.path.exists(f"{root}/prepared.txt"):
                print(open(f"{root}/raw.txt").read(), file=open(f"{root}/prepared.txt", "w"))
            return open(f"{root}/prepared.txt").read().split()
    """
    project.write("mine.py", code)
    project.write("data/raw.txt", "a b c")
    file = project.file({"paths": {"root": "data", "log": "log.txt"}})
    assert open_pipeline(file, "it").queue == open_pipeline(file, "it").queue


@pytest.mark.parametrize("source", [{}, {"paths": {"path": "x.npy"}}], ids=["samples", "file"])
def test_a_checkpoint_is_refused_once_the_rows_have_another_order(project, source):
    file = with_array(project, source)
    with Loader(file, "it", 4) as loader:
        state = loader.state_dict()
    with Loader(file, "it", 4) as loader:
        loader.load_state_dict(state)
        assert len(loader) == 100
    rewrite(project, ROWS[::-1])
    if source:
        project.write("mine.py", ARRAY + "    EDITED = 1")
    with Loader(file, "it", 4) as loader, pytest.raises(InvalidInput, match="content or order"):
        loader.load_state_dict(state)
        len(loader)


def test_a_checkpoint_of_format_1_loads(project):
    state = {"version": 1, "epoch": 0, "position": 392, "step": 98, "finished": False}
    state |= {
        "seed": 0,
        "shuffle": False,
        "global_batch_size": 4,
        "fingerprint": "67da468cd9dec3a30b6ab439ff7468fa",
    }
    with Loader(with_array(project), "it", 4, shuffle=False, workers=1) as loader:
        loader.load_state_dict(state)
        assert np.concatenate(list(loader)).tolist() == ROWS[392:].tolist()


def test_a_mapped_file_that_is_rewritten_ends_the_stream_at_once(project):
    batches = undisturbed(with_array(project, {"args": {"mode": "r"}}), "it", 4)
    next(batches)
    os.utime(project.folder / "x.npy")
    next(batches)
    rewrite(project, ROWS[::-1])
    with pytest.raises(Changed, match=r"x\.npy is not what it was"):
        next(batches)


def test_a_worker_process_that_starts_on_other_rows_ends_the_stream(project):
    code = """
        import numpy as np, os
        Data = lambda: np.array(os.popen(f"cat {__file__}.rows").read().split(), int)
    """
    project.write("mine.py", code)
    project.write("mine.py.rows", " ".join(map(str, ROWS)))
    seen, before = [], set(psutil.Process().children())
    with Loader(project.file(), "it", 4, shuffle=False, workers=1) as loader:
        batches = iter(loader)
        seen += next(batches).tolist()
        project.write("mine.py.rows", " ".join(map(str, ROWS[::-1])))
        (worker,) = set(psutil.Process().children()) - before
        worker.send_signal(signal.SIGKILL)
        with pytest.raises(Changed, match="the data of mine:Data have changed"):
            for batch in batches:
                seen += batch.tolist()
    assert seen == ROWS[: len(seen)].tolist()


@pytest.mark.parametrize(
    "fault", ["import ctypes; ctypes.string_at(0)", "__import__('time').sleep(999)"]
)
def test_a_sample_that_crashes_or_hangs_does_not_stop_the_start(project, fault):
    project.dataset(f"if index == 1:\n  {fault}\nreturn index", length=4)
    file = project.file(sample_timeout=1)
    with Loader(file, "it", 4, shuffle=False, workers=1) as loader:
        with pytest.warns(BadSampleWarning, match="sample 1"):
            (batch,) = loader
        assert batch.tolist() == [0, 2, 2, 3]


def test_a_factory_that_crashes_is_an_error(project):
    project.write("mine.py", "import ctypes\nData = lambda: ctypes.string_at(0)")
    with pytest.raises(InvalidInput, match=r"makes its dataset crashed \(Segmentation"):
        open_pipeline(project.file(), "it")
