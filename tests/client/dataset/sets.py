"""Small datasets, and the comparison of batches of any type."""

import dataclasses
import random
from collections.abc import Mapping

import numpy as np
import torch


class Noisy(torch.utils.data.Dataset):
    """Its samples have a draw from each kind of generator."""

    def __init__(self, length=22):
        self.length, self.rng = length, np.random.default_rng()

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        draws = [random.random(), np.random.rand(), torch.rand(()).item(), self.rng.random()]
        return int(index), torch.tensor([*draws, np.random.default_rng().random()])


class Made:
    def __init__(self, length, make):
        self.length, self.make = length, make

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return self.make(index)


def plain(batches):
    return [[part.tolist() for part in batch] for batch in batches]


def seed_all(seed):
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


def assert_same(ours, theirs):
    assert type(ours) is type(theirs)
    if isinstance(ours, torch.Tensor):
        assert (ours.dtype, ours.layout) == (theirs.dtype, theirs.layout)
        assert (ours.requires_grad, vars(ours)) == (theirs.requires_grad, vars(theirs))
        assert torch.equal(ours.to_dense(), theirs.to_dense())
    elif isinstance(ours, np.ndarray):
        assert ours.dtype == theirs.dtype and np.array_equal(ours, theirs)
    elif dataclasses.is_dataclass(ours):
        assert_same(vars(ours), vars(theirs))
    elif isinstance(ours, Mapping):
        assert list(ours) == list(theirs)
        assert_same(list(ours.values()), list(theirs.values()))
    elif isinstance(ours, list | tuple):
        for mine, other in zip(ours, theirs, strict=True):
            assert_same(mine, other)
    else:
        assert ours == theirs
