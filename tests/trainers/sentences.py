"""A dataset for language models, which workers import without any framework."""

import random

import numpy as np

import batchwell


class Sentences:
    """A row's first token is its number."""

    def __init__(self, length=22, noisy=True, bad=-1):
        self.length, self.noisy, self.bad = length, noisy, bad

    def __len__(self):
        return self.length

    def __getitem__(self, row):
        if row >= self.length:
            raise IndexError(row)
        if row == self.bad:
            raise batchwell.BadSample("it is meant to be")
        noise = [random.randrange(32), np.random.randint(32), np.random.default_rng().integers(32)]
        tokens = [row, 30 + row % 2, *(noise if self.noisy else [1, 2, 3])]
        return {"input_ids": np.array(tokens), "label": row % 2, "note": f"row {row}"}
