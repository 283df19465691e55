"""Libraries in the place of Batchwell's own plumbing, each used as well as it can be."""

import ctypes
import math
from typing import Any

import numpy as np


def redis_py() -> None:
    """Its asyncio connections with hiredis, without the client's layers above them."""
    from redis.asyncio import ConnectionPool

    from batchwell_service.broker.redis.commands import Commands

    construct = Commands.__init__

    def init(self: Any, url: str) -> None:
        construct(self, url)
        self.pool = ConnectionPool.from_url(url, protocol=2, socket_read_size=1 << 20)

    async def route(self: Any, commands: Any, as_views: bool) -> list[Any]:
        connection = await self.pool.get_connection()
        try:
            packed = connection.pack_commands([each.words for each in commands])
            await connection.send_packed_command(packed)
            return [await connection.read_response() for _ in commands]
        except BaseException:
            await connection.disconnect()
            raise
        finally:
            await self.pool.release(connection)

    Commands.__init__, Commands._route = init, route


def lz4() -> None:
    from batchwell.wire import encode
    from batchwell.wire.batch import Packed
    from batchwell_service.data.imaging import runs

    def pack(array: Any) -> Packed:
        planes = map(encode._little_endian_bytes, encode._runs(array))
        blocks = b"".join(block for plane in planes for block in encode._blocks(plane))
        return Packed(array.shape, array.dtype, memoryview(blocks))

    runs.pack_runs = pack


def cykooz_resizer() -> None:
    """It gets only the decoded part that the crop needs, as Batchwell's resampler does."""
    import cykooz_resizer as library

    from batchwell_service.data.imaging import resampling
    from batchwell_service.data.imaging.warp import planes

    resizer, kind = library.Resizer(), library.PixelType.U8x3
    filters = (
        library.FilterType.bilinear,
        library.FilterType.catmull_rom,
        library.FilterType.lanczos3,
    )

    def span(axis: Any, side: int, radius: int) -> tuple[int, int, float, float]:
        start, end = axis.start * axis.scale, min((axis.start + axis.length) * axis.scale, side)
        reach = radius * max(axis.scale, 1)
        first, last = max(math.floor(start - reach), 0), min(math.ceil(end + reach), side)
        return first, last, start - first, (end - start) * (1 - 1e-12)

    def resample(picture: Any, down: Any, across: Any, radius: int) -> Any:
        top, bottom, y, height = span(down, picture.shape[0], radius)
        left, right, x, width = span(across, picture.shape[1], radius)
        pixels = picture.part((top, left, bottom, right))[top:bottom, left:right]
        source = library.ImageData(right - left, bottom - top, kind, pixels.tobytes())
        target = library.ImageData(across.length, down.length, kind)
        algorithm = library.ResizeAlg.convolution(filters[radius - 1])
        box = library.CropBox(x, y, width, height)
        resizer.resize(source, target, library.ResizeOptions(algorithm, False, box))
        return planes(np.frombuffer(target.get_buffer(), np.uint8).reshape(down.length, -1, 3))

    resampling.resample = resample


def opencv() -> None:
    import cv2

    from batchwell_service.data.imaging import warping

    def warp_into(
        address: int, stride: int, shape: Any, inverse: Any, padding: Any, out: Any
    ) -> None:
        memory = (ctypes.c_uint8 * (shape[0] * stride)).from_address(address)
        pixels, flags = np.ndarray((*shape, 3), np.uint8, memory), cv2.WARP_INVERSE_MAP
        matrix, size = np.reshape(inverse, (2, 3)), out.shape[:0:-1]
        warped = cv2.warpAffine(pixels, matrix, size, None, flags | cv2.INTER_LINEAR, 0, padding)
        cv2.split(warped, list(out))

    warping.warp_into = warp_into


# Each with the workloads that use the part which it replaces.
STAND_INS = {
    redis_py: ("pose", "photos", "cached"),
    lz4: ("pose",),
    opencv: ("pose",),
    cykooz_resizer: ("photos", "bucket"),
}
