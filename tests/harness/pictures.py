"""Small generated photos, and pipelines over them."""

import asyncio
import itertools

import numpy as np
from PIL import Image

from batchwell.wire.messages import Request
from batchwell_service.gateway.requests import resolve
from batchwell_service.gateway.schedule import Schedule
from tests.harness.batches import open_pipeline, undisturbed
from tests.harness.toy import write_pipelines


def texture(size, seed=0):
    """RGB pixels with detail at several scales, so that any shift or flip shows."""
    rng = np.random.default_rng(seed)
    coarse = Image.fromarray(rng.integers(0, 200, (6, 6, 3), np.uint8)).resize(size[::-1])
    return np.asarray(coarse).clip(0, 215) + rng.integers(0, 40, (*size, 3), np.uint8)


def mixed_sizes(count, seed=0):
    rng = np.random.default_rng(seed)
    ratios = rng.choice([1, 4 / 3, 3 / 2, 16 / 9, 3 / 4, 2 / 3, 1 / 2], count)
    heights = rng.integers(60, 100, count)
    return [
        (int(h), round(h * r * rng.uniform(0.95, 1.05)))
        for h, r in zip(heights, ratios, strict=True)
    ]


def write_photos(folder, sizes, caption=None, suffix="png"):
    """Row n is texture(sizes[n], n)."""
    folder.mkdir(parents=True, exist_ok=True)
    for number, size in enumerate(sizes):
        Image.fromarray(texture(size, number)).save(folder / f"{number:03}.{suffix}")
        if caption:
            (folder / f"{number:03}.txt").write_text(caption)
    return folder


def folder_entry(recipe, path="images", **options):
    return {"source": {"type": "folder", "path": str(path)}, "recipe": {"type": recipe, **options}}


class Stream:
    """One pipeline, in this process."""

    def __init__(self, folder, entry):
        self.file = write_pipelines(folder, it=entry)
        self.pipeline = open_pipeline(self.file, "it")

    def batches(self, batch_size=1, shuffle=False, **arguments):
        return list(undisturbed(self.file, "it", batch_size, shuffle=shuffle, **arguments))

    def pixels(self, **arguments):
        """Each sample as uint8 (H, W, 3)."""
        batches = self.batches(normalize=False, **arguments)
        return [batch["image"][0].transpose(1, 2, 0) for batch in batches]

    def tasks(self, batch_size, **arguments):
        """What a gateway asks for in one epoch, which must be as long as it was described."""
        request = Request("it", batch_size, **{"shuffle": True, **arguments})
        resolved = resolve(request, {"it": self.pipeline})
        schedule = Schedule(request, *resolved[:3])

        async def one_epoch():
            planned = [await schedule.next()]
            while not planned[-1].step.last:
                planned.append(await schedule.next())
            return planned

        planned = asyncio.run(one_epoch())
        assert planned[-1].step.number + 1 == resolved.description().steps
        return [each.task for each in planned]

    def shape(self, task):
        return tuple(self.pipeline.default.recipe.meta()["buckets"][task.group])


def valid_rows(tasks):
    return sorted(row for task in tasks for row in itertools.compress(task.rows, task.valid))


def psnr(ours, theirs):
    error = np.mean((np.asarray(ours, float) - np.asarray(theirs, float)) ** 2)
    return 10 * np.log10(255**2 / max(error, 1e-12))
