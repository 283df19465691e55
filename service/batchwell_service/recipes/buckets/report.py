"""The bucket table that `batchwell check` and `batchwell preview` print."""

from collections import Counter

import numpy as np

from batchwell.wire.batch import Array
from batchwell_service.recipes.buckets.layout import Layout
from batchwell_service.recipes.buckets.options import BucketsOptions
from batchwell_service.recipes.buckets.sizes import cropped_share, is_enlarged

_MAX_LINES = 100
_HEADINGS = ("height x width", "rows", "moved in", "moved out", "batches", "left over")
_HEADINGS_OF_CROPS = ("mean crop", "most crop", "enlarged")


def bucket_report(layout: Layout, options: BucketsOptions, batch: int, chosen: Array) -> list[str]:
    """`batch` rows are taken from a bucket at a time."""
    own, sizes, count = layout.buckets[chosen], layout.sizes[chosen], len(layout.shapes)
    final = layout.regroup(chosen, batch, 0, 0)
    is_moved, names = own != final, [f"{height}x{width}" for height, width in layout.shapes]
    crops = cropped_share(sizes, layout.shapes[final])
    enlarged = is_enlarged(sizes, layout.shapes[final])
    rows, entered, gone, larger = (
        np.bincount(buckets, minlength=count)
        for buckets in (final, final[is_moved], own[is_moved], final[enlarged])
    )
    means, worst = np.bincount(final, crops, count) / np.maximum(rows, 1), np.zeros(count)
    np.maximum.at(worst, final, crops)

    used = np.flatnonzero(rows + gone)
    used = used[
        np.lexsort((layout.shapes[used, 0], layout.shapes[used, 1] / layout.shapes[used, 0]))
    ]
    headings = (*_HEADINGS, *_HEADINGS_OF_CROPS)
    table = []
    for at in used:
        numbers = (rows[at], entered[at], gone[at], *divmod(rows[at], batch))
        cells = (names[at], *numbers, f"{means[at]:.1%}", f"{worst[at]:.1%}", larger[at])
        table.append("  ".join(str(c).rjust(len(h)) for c, h in zip(cells, headings, strict=True)))
    lines = ["  ".join(headings), *_shortened(table)]
    lines.append(
        f"cropped away: {crops.mean():.1%} of a picture on average, {crops.max():.1%} at most"
    )

    moves = Counter(zip(own[is_moved].tolist(), final[is_moved].tolist(), strict=True))
    verb = "merged"
    if options.p_random_ratio and options.augment:
        verb = "moved"
        lines.append("p_random_ratio moves other rows in each epoch; this is epoch 0 of seed 0")
    lines += _shortened(
        [f"{verb}: {n} from {names[a]} into {names[b]}" for (a, b), n in sorted(moves.items())]
    )
    if options.leftovers == "merge" and not moves:
        lines.append("merged: nothing")
    return lines + _leftover_lines(rows.tolist(), batch, options)


def _leftover_lines(counts: list[int], batch: int, options: BucketsOptions) -> list[str]:
    leftovers = [count % batch for count in counts if count % batch]
    if not leftovers:
        return []
    is_dropping = options.leftovers == "drop"
    fate = "are dropped" if is_dropping else f"make {len(leftovers)} short or filled batches"
    lines = [f"left over: {sum(leftovers)} rows {fate} in each epoch"]
    stranded = sum(count for count in counts if count < batch)
    if stranded and is_dropping:
        lines.append(
            f"{stranded} rows are never seen, as their buckets fill no batch of {batch}; "
            "leftovers: merge or pad keeps them"
        )
    elif stranded and options.leftovers == "merge":
        lines.append(
            f"with drop_last or forever(), {stranded} rows come in filled batches, as their "
            f"buckets hold fewer than {batch}"
        )
    return lines


def _shortened(lines: list[str]) -> list[str]:
    hidden = len(lines) - _MAX_LINES
    return lines if hidden <= 0 else [*lines[:_MAX_LINES], f"and {hidden} more"]
