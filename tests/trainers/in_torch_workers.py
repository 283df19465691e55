"""Puts loaders into the workers of a torch DataLoader, and prints what comes of each way."""

import itertools
import json
import sys

import torch.utils.data

import batchwell.torch


class Rows(torch.utils.data.IterableDataset):
    """Yields each valid row, or the error."""

    def __init__(self, target, way):
        self.target, self.way = target, way
        self.copied = {
            "copied": batchwell.Loader(target, "toy", 4),
            "split by the dataset": batchwell.Loader(target, "toy", 4),
            "copied with a rank": batchwell.torch.DataLoader(
                target, "toy", 4, rank=0, world_size=2
            ),
        }.get(way)

    def __iter__(self):
        worker = torch.utils.data.get_worker_info()
        arguments = {
            "dealt": {"rank": worker.id, "world_size": 2},
            "dealt in blocks": {"rank": 2 * worker.id + 1, "world_size": 4},
            "one rank for all": {"rank": 0, "world_size": 2},
        }.get(self.way, {})
        loader = self.copied or batchwell.Loader(self.target, "toy", 4, **arguments)
        if self.way != "no epoch":
            loader.set_epoch(3)
        batches = loader.forever() if self.way == "endless" else loader
        if self.way == "endless":
            batches = itertools.islice(batches, 5)
        if self.way == "split by the dataset":
            batches = itertools.islice(batches, worker.id, None, worker.num_workers)
        with loader:
            try:
                for batch in batches:
                    yield from batch["index"][batch["valid"]].tolist()
            except batchwell.Error as error:
                yield str(error)


def outcome(target, start_method, way, workers):
    outer = torch.utils.data.DataLoader(
        Rows(target, way), None, num_workers=workers, multiprocessing_context=start_method
    )
    return list(outer)


if __name__ == "__main__":
    target, start_method, ways = sys.argv[1], sys.argv[2], json.loads(sys.argv[3])
    outcomes = {way: outcome(target, start_method, way, workers) for way, workers in ways.items()}
    print("outcomes", json.dumps(outcomes))
