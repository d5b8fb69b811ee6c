"""The container format of compressed spikes: header, description, frames and trailer. See docs/spikes.md."""

import json
import os
import struct
import zlib
from collections.abc import Iterator
from typing import IO, Any, NamedTuple

import numpy as np

from workbench.core.errors import WorkbenchError
from workbench.core.validation import validate_format_version

MAGIC, FORMAT_VERSION = b"\x89SPK", 1
MAX_BLOCK_BINS = 1 << 24
DTYPE_CODES = ("b1", "u1", "u2", "u4", "u8", "i1", "i2", "i4", "i8", "f2", "f4", "f8")

_HEADER = struct.Struct("<4sBBIII")  # magic, version, dtype, channels, block_steps, description size
_FRAME = struct.Struct("<II")  # stream size, checksum of the decoded block
_STEP_COUNT, _CRC = struct.Struct("<Q"), struct.Struct("<I")
_INCOMPLETE_MASK = 0xFFFFFFFF  # an interrupted writer inverts the bits of the file checksum

# Deflate's preset dictionary, which makes a typical description short. It is part of format 1.
_PRESET_DICTIONARY = (
    b'"shape":["condition""onset""length""behaviour""variable""inputs""title":"credit":"simulated":0,'
    b'{"dims":["trial"],"dtype":"<i8","attrs":{},"is_coordinate":true},"<f4""steps""unit 1","unit 2","unit '
    b'{"channel_names":["0","1","2","3","4","5","6","7","8","9","10","11","12","13","14","15","16","17","18",'
    b'"19","20","21","22","23","24","25","26","27","28","29","30","31"],"bin_width":0.001,"recording":'
    b'{"sizes":{"trial":1,"time":10000,"channel":1},"attrs":{},"signal":{"units":"spikes per bin"},'
    b'"skips_padding":false,"variables":{"time":{"dims":["time"],"dtype":"<f8","attrs":{"units":"s"},'
    b'"is_coordinate":true,"grid":[0.0,0.001,12],"is_exact":true},'
    b'"channel":{"dims":["channel"],"dtype":"<U2","attrs":{},"is_coordinate":true,"is_names":true}}}}\n'
)


class Header(NamedTuple):
    dtype: np.dtype
    channel_count: int
    block_steps: int
    metadata: dict[str, Any]  # JSON-serialisable
    attachment: bytes


def make_corruption_error(reason: str) -> WorkbenchError:
    return WorkbenchError(f"these compressed spikes are damaged: {reason}; restore the file from a copy")


def _to_json_value(value: Any) -> Any:
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else str(value)


class ContainerWriter:
    """Writes a file's parts in order. `header_checksum` starts the chain of block checksums."""

    def __init__(self, file: IO[bytes], header: Header) -> None:
        self._file, self._crc, description = file, 0, b""
        if header.metadata or header.attachment:
            text = json.dumps(header.metadata, separators=(",", ":"), default=_to_json_value).encode()
            compressor = zlib.compressobj(wbits=-15, zdict=_PRESET_DICTIONARY)
            description = compressor.compress(text + b"\n") + compressor.compress(header.attachment)
            description += compressor.flush()
        dtype_index = DTYPE_CODES.index(header.dtype.str[1:])
        self._write(
            _HEADER.pack(
                MAGIC, FORMAT_VERSION, dtype_index, header.channel_count, header.block_steps, len(description)
            )
        )
        self._write(description)
        self.header_checksum = self._crc

    def _write(self, data: bytes) -> None:
        self._file.write(data)
        self._crc = zlib.crc32(data, self._crc)

    def write_frame(self, stream: bytes, checksum: int) -> None:
        self._write(_FRAME.pack(len(stream), checksum) + stream)

    def write_trailer(self, step_count: int, is_complete: bool) -> None:
        self._write(_STEP_COUNT.pack(step_count))
        self._write(_CRC.pack(self._crc if is_complete else self._crc ^ _INCOMPLETE_MASK))


def _parse_description(description: bytes) -> tuple[dict[str, Any], bytes]:
    if not description:
        return {}, b""
    try:
        text, _, attachment = (
            zlib.decompressobj(-15, _PRESET_DICTIONARY).decompress(description).partition(b"\n")
        )
        return {**json.loads(text)}, attachment
    except (zlib.error, ValueError, TypeError, RecursionError):
        raise make_corruption_error("the description cannot be read") from None


class ContainerReader:
    """Reads a seekable file, after validating its checksum and its header."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file, self._frames_end = file, file.seek(0, os.SEEK_END) - _STEP_COUNT.size - _CRC.size
        header_bytes = self._read(0, _HEADER.size)
        if not header_bytes or not MAGIC.startswith(header_bytes[: len(MAGIC)]):
            raise WorkbenchError(
                "these are not compressed spikes; `workbench compress` and encode make those"
            )
        if self._frames_end < _HEADER.size:
            raise make_corruption_error("the file is truncated")
        _, version, dtype_index, channel_count, block_steps, description_size = _HEADER.unpack(header_bytes)
        validate_format_version("spike file, unless it is damaged,", version, FORMAT_VERSION)
        self.is_complete = self._verify_checksum()
        (self.step_count,) = _STEP_COUNT.unpack(self._read(self._frames_end, _STEP_COUNT.size))
        self._frames_start = _HEADER.size + description_size
        if version < 1:
            raise make_corruption_error(f"the header claims format {version}")
        if dtype_index >= len(DTYPE_CODES) or not 0 < block_steps * max(channel_count, 1) <= MAX_BLOCK_BINS:
            raise make_corruption_error(
                f"the header claims blocks of {block_steps:,} by {channel_count:,} in type {dtype_index}"
            )
        self._block_count = -(-self.step_count // block_steps) if channel_count else 0
        if self._frames_start + self._block_count * (_FRAME.size + 1) > self._frames_end:
            raise make_corruption_error(
                f"the header claims {self.step_count:,} steps, more than a file of this size can hold"
            )
        description = self._read(_HEADER.size, description_size)
        self.header_checksum = zlib.crc32(header_bytes + description)
        self.header = Header(
            np.dtype(DTYPE_CODES[dtype_index]), channel_count, block_steps, *_parse_description(description)
        )

    def _read(self, position: int, size: int) -> bytes:
        self._file.seek(position)
        return self._file.read(size)

    def _verify_checksum(self) -> bool:
        """Return whether the file is complete, and raise if it is damaged."""
        crc, checked_size, chunk_size = 0, self._frames_end + _STEP_COUNT.size, 1 << 20
        for position in range(0, checked_size, chunk_size):
            crc = zlib.crc32(self._read(position, min(chunk_size, checked_size - position)), crc)
        (stored_crc,) = _CRC.unpack(self._read(checked_size, _CRC.size))
        if stored_crc not in (crc, crc ^ _INCOMPLETE_MASK):
            raise make_corruption_error("the checksum does not match, so the file was truncated or modified")
        return stored_crc == crc

    def iterate_frames(self) -> Iterator[tuple[bytes, int]]:
        """Yield each block's stream and checksum."""
        position = self._frames_start
        for _ in range(self._block_count):
            size, checksum = _FRAME.unpack(self._read(position, _FRAME.size))
            position += _FRAME.size + size
            if position > self._frames_end:
                raise make_corruption_error("a block runs past the end")
            yield self._read(position - size, size), checksum
        if position != self._frames_end:
            raise make_corruption_error("it holds more than its header claims")
