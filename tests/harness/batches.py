"""Compares batches, and makes the undisturbed ones without any broker or gateway."""

import itertools
import json
import os
from pathlib import Path

import numpy as np
import xxhash

from batchwell.wire.batch import Tensor
from batchwell.wire.decode import decode_batch, map_leaves
from batchwell.wire.encode import encode_batch
from batchwell.wire.messages import Request
from batchwell_service.base.memory_file import memory_file
from batchwell_service.broker.task import Task
from batchwell_service.data.index_cache import default_cache_dir
from batchwell_service.gateway.requests import resolve
from batchwell_service.pipeline import Blueprint, Pipeline
from batchwell_service.pipeline.config import read_pipelines
from batchwell_service.worker.activity import Activity
from batchwell_service.worker.batch import BatchMaker


def real_data():
    """The folder of real files, or None. They are not part of the repository."""
    folder = os.environ.get("BATCHWELL_TEST_DATA")
    return Path(folder).absolute() if folder else None


def coco_entry(folder, source=(), **recipe):
    paths = {
        "annotations": f"{folder}/annotations/person_keypoints.json",
        "images": f"{folder}/images",
    }
    return {
        "source": {"type": "coco", **paths, **dict(source)},
        "recipe": {"type": "openpose", **recipe},
    }


def digest(batch):
    hasher = xxhash.xxh3_128()

    def leaf(value):
        if not isinstance(value, np.ndarray):
            return value
        hasher.update(np.ascontiguousarray(value).reshape(-1).view(np.uint8))
        return [value.dtype.name, value.shape]

    hasher.update(json.dumps(map_leaves(batch, leaf)).encode())
    return hasher.hexdigest()


def digests(batches, count=None):
    return [digest(batch) for batch in itertools.islice(batches, count)]


def open_pipeline(file, name):
    (spec,) = read_pipelines(Path(file), name)
    return Pipeline.open(Blueprint(spec), default_cache_dir())


def through_the_wire(envelope, normalize=True):
    body = memoryview(b"".join(encode_batch(envelope)))
    decoded = decode_batch(iter([body]), len(body), normalize)
    return map_leaves(decoded.tree, lambda leaf: leaf.data if isinstance(leaf, Tensor) else leaf)


def undisturbed(
    file, name, batch_size, epochs=1, shuffle=True, normalize=True, cache=None, **arguments
):
    """The batches of the first `epochs` epochs, made in this process, one after another.

    `file` may be a pipeline that is open already.
    """
    pipeline = file if isinstance(file, Pipeline) else open_pipeline(file, name)
    if cache:
        pipeline.reader.cache = cache
    request = Request(name, batch_size, shuffle, **arguments)
    _, variant, plan, _ = resolve(request, {name: pipeline})
    with memory_file() as file:
        activity = Activity(file.fileno())
    for number in range(epochs):
        epoch, position = plan.epoch(number), 0
        while step := epoch.step_at(position):
            share = step.share(request.rank, request.world_size, batch_size)
            task = Task(
                "",
                "",
                request.seed,
                number,
                *(part.tolist() for part in share),
                step.group_of(request.rank),
            )
            yield through_the_wire(BatchMaker(variant, task, activity, {}).batch(), normalize)
            position = step.end
