import os
import pickle

import numpy as np
import pytest
import torch

from batchwell import Loader
from batchwell.torch import DataLoader
from tests.harness.batches import digests, undisturbed


@pytest.mark.parametrize("arguments", [{}, {"device": "cpu", "pin_memory": True}])
def test_the_same_batches_as_tensors(toys, arguments):
    loader = pickle.loads(pickle.dumps(DataLoader(toys.grpc, "toy", 4, seed=2, **arguments)))
    with loader, Loader(toys.grpc, "toy", 4, seed=2) as plain:
        for tensors, arrays in zip(loader, plain, strict=True):
            assert tensors.pop("name") == arrays["name"]
            for key, tensor in tensors.items():
                assert tensor.numpy().dtype == arrays[key].dtype
                assert np.array_equal(tensor.numpy(), arrays[key])
    assert loader.batch_sampler is None and not isinstance(loader, torch.utils.data.DataLoader)


_DISTRIBUTED = """
import sys, torch.distributed as dist
from batchwell.torch import DataLoader
loader = DataLoader(sys.argv[1], "toy", 11, shuffle=False)
dist.init_process_group("gloo", f"file://{sys.argv[2]}", rank=int(sys.argv[3]), world_size=2)
print("rows", [batch["index"].tolist() for batch in loader])
dist.destroy_process_group()
"""


def test_the_rank_comes_from_torch_distributed(toys, fleet, preload):
    preload("torch")
    loopback = {"GLOO_SOCKET_IFNAME": "lo" if os.uname().sysname == "Linux" else "lo0"}
    meeting = fleet.folder / "meeting"
    ranks = [fleet.script(_DISTRIBUTED, toys.grpc, meeting, rank, **loopback) for rank in (0, 1)]
    for rank, process in enumerate(ranks):
        assert process.popen.wait() == 0
        assert f"rows {[list(range(rank, 22, 2))]}" in process.log


_FORKING = """
import gc, sys
import numpy.random  # or each of torch's workers would import it
from torch.utils.data import DataLoader
from batchwell import Loader
from tests.harness.batches import digest
gc.freeze()
for target in sys.argv[1:]:
    with Loader(target, "toy", 4, options={"size": 400_000}, workers=1) as loader:
        for _ in range(3):
            for batch in loader:
                forked = DataLoader(range(4), num_workers=2, multiprocessing_context="fork")
                assert len(list(forked)) == 4
                print("batch", digest(batch))
"""


def test_a_torch_dataloader_forks_beside_a_live_stream(toys, fleet, preload):
    preload("torch")
    trainer = fleet.script(_FORKING, toys.grpc, toys.http, toys.file)
    expected = digests(undisturbed(toys.file, "toy", 4, epochs=3, options={"size": 400_000}))
    assert trainer.popen.wait() == 0
    assert [line[6:] for line in trainer.log.splitlines() if line[:6] == "batch "] == expected * 3
    assert "Traceback" not in trainer.log


def test_an_address_takes_the_place_of_a_dataset(project, monkeypatch):
    project.dataset("return index, np.full(2, index, np.float32)", length=7)
    monkeypatch.chdir(project.folder)
    monkeypatch.syspath_prepend(project.folder)
    dataset = __import__("mine").Data()
    for positional, keywords in [
        ((), {"timeout": 0, "collate_fn": torch.utils.data.default_collate, "num_workers": 0}),
        ((3, None, None), {"drop_last": True, "num_workers": 1, "persistent_workers": True}),
    ]:
        theirs = torch.utils.data.DataLoader(dataset, *positional, **keywords)
        with DataLoader("mine:Data", *positional, **keywords) as ours:
            torch.testing.assert_close(list(ours), list(theirs), rtol=0, atol=0)


@pytest.mark.parametrize("name", ["collate_fn", "sampler", "generator", "worker_init_fn"])
def test_what_a_gateway_cannot_follow_is_refused(name):
    with pytest.raises(ValueError, match=f"takes no {name}; "):
        DataLoader(dataset="grpc://127.0.0.1:1", batch_size=2, **{name: object()})
