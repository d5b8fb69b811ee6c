"""The checksum of a netCDF-4 file: a trailer after the end of its HDF5 content. See docs/data.md.

netCDF readers ignore the trailer, and HDF5 truncates it when it modifies the file, so a deliberate edit never
leaves a stale checksum, as it would in an attribute. It is also verified before HDF5 parses any damaged byte.
"""

import os
import struct
import zlib
from pathlib import Path
from typing import IO

from workbench.core.errors import WorkbenchError

_MAGIC = b"\x89WBCRC32"
_TRAILER = struct.Struct("<8sI")  # _MAGIC, and the CRC-32 of every byte before the trailer
_HDF5_SIGNATURE = b"\x89HDF\r\n\x1a\n"
_CHUNK_BYTES = 2**20


def _build_trailer(file: IO[bytes], content_size: int) -> bytes:
    file.seek(0)
    crc = 0
    for position in range(0, content_size, _CHUNK_BYTES):
        crc = zlib.crc32(file.read(min(_CHUNK_BYTES, content_size - position)), crc)
    return _TRAILER.pack(_MAGIC, crc)


def _read_declared_size(file: IO[bytes]) -> int | None:
    """Return the end-of-file address in the HDF5 superblock, or None if the file has no superblock."""
    file.seek(0)
    superblock = file.read(48)
    if len(superblock) < 48 or not superblock.startswith(_HDF5_SIGNATURE):
        return None
    offset = 40 if superblock[8] == 0 else 28  # in superblock version 0, and in versions 2 and 3
    return int.from_bytes(superblock[offset : offset + 8], "little")


def append_checksum(path: Path) -> None:
    with path.open("r+b") as file:
        file.write(_build_trailer(file, file.seek(0, os.SEEK_END)))


def verify_checksum(path: Path) -> None:
    """Raise if the file has a trailer that does not match its content."""
    with path.open("rb") as file:
        content_size = file.seek(max(0, path.stat().st_size - _TRAILER.size))
        trailer = file.read()
        # The declared size identifies a trailer whose own magic number is damaged.
        has_trailer = trailer.startswith(_MAGIC) or _read_declared_size(file) == content_size
        if has_trailer and trailer != _build_trailer(file, content_size):
            raise WorkbenchError(
                f"{path} is damaged: its checksum does not match its content; restore the file from a copy"
            )
