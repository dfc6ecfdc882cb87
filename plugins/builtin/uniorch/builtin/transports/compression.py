"""Lossless compression for slow links. A float's exponents compress and its low bits do not, so they are kept apart."""

from __future__ import annotations

import numpy as np
import zstandard

from uniorch.builtin.transports.frame import CorruptFrameError

MIN_SAVING = 0.03
MAX_PAUSE_MESSAGES = 32

# Gradients hold few repeats, apart from runs of zeros. Looking for short ones costs both time and ratio.
_PARAMETERS = zstandard.ZstdCompressionParameters(
    strategy=zstandard.STRATEGY_FAST, window_log=17, hash_log=6, min_match=7, write_content_size=True
)


class Codec:
    """zstd on the byte planes of a payload. Pauses for a while after data that did not shrink."""

    def __init__(self) -> None:
        self._compressor = zstandard.ZstdCompressor(compression_params=_PARAMETERS)
        self._decompressor = zstandard.ZstdDecompressor()
        self._pause = self._paused_for = 0

    def compress(self, payload: memoryview, item_bytes: int) -> bytes | None:
        """None if the payload should go as it is."""
        if self._paused_for:
            self._paused_for -= 1
            return None
        planes = np.frombuffer(payload, np.uint8).reshape(-1, item_bytes).T
        stream = self._compressor.compressobj(size=len(payload))
        pieces = []
        for plane in planes:  # A block per plane gives each its own entropy table.
            pieces += [
                stream.compress(np.ascontiguousarray(plane).data),
                stream.flush(zstandard.COMPRESSOBJ_FLUSH_BLOCK),
            ]
        packed = b"".join([*pieces, stream.flush()])
        if len(packed) > len(payload) * (1 - MIN_SAVING):
            self._paused_for, self._pause = self._pause, min(2 * self._pause + 1, MAX_PAUSE_MESSAGES)
            return None
        self._pause = 0
        return packed

    def expand(self, packed: memoryview, item_bytes: int, out: memoryview) -> None:
        try:
            if zstandard.frame_content_size(packed) != len(out):
                raise CorruptFrameError("the compressed payload has another size than its frame says")
            planes = np.frombuffer(self._decompressor.decompress(packed), np.uint8).reshape(item_bytes, -1)
        except zstandard.ZstdError as error:
            raise CorruptFrameError(f"the payload does not decompress: {error}") from error
        items = np.frombuffer(out, np.uint8).reshape(-1, item_bytes)
        for index, plane in enumerate(planes):
            items[:, index] = plane
