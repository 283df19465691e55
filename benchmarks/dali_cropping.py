"""DALI on `photos`, decoding only the central square. It is a script for peer_process."""

from collections.abc import Iterator
from pathlib import Path

CORES = 1  # peer_process sets it
_MEAN, _STD = [123.675, 116.28, 103.53], [58.395, 57.12, 57.375]


def dalicrop(workload: str, coco: Path) -> Iterator[int]:
    from nvidia import dali

    files = sorted(map(str, (coco / "images").iterdir()))
    with dali.Pipeline(32, CORES, device_id=None) as pipeline:
        jpegs = dali.fn.readers.file(files=files)[0]
        shape = dali.fn.peek_image_shape(jpegs, dtype=dali.types.FLOAT)
        side = dali.math.min(shape[0], shape[1])
        squares = dali.fn.decoders.image_crop(jpegs, crop_h=side, crop_w=side, device="cpu")
        small = dali.fn.resize(squares, size=(256, 256))
        pipeline.set_outputs(dali.fn.crop_mirror_normalize(small, mean=_MEAN, std=_STD))
    pipeline.build()
    while True:
        batch = pipeline.run()[0].as_array()
        assert (batch.shape, batch.dtype.name) == ((32, 3, 256, 256), "float32")
        yield len(batch)
