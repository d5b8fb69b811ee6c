"""Lossless coding of spike counts, in memory or streamed block by block."""

import io
import math
import warnings
import zlib
from collections.abc import Iterator, Sequence
from typing import IO, Any

import numpy as np

from workbench.core.errors import WorkbenchError
from workbench.core.validation import validate_size
from workbench.spikes.container import (
    MAX_BLOCK_BINS,
    ContainerReader,
    ContainerWriter,
    Header,
    make_corruption_error,
)
from workbench.spikes.counts import (
    LocationFormatter,
    SparseBlock,
    find_nonzero_bins,
    format_position,
    to_count_array,
)
from workbench.spikes.format1.context_model import code_block, create_model_state
from workbench.spikes.partners import choose_partners

_DEFAULT_BLOCK_BINS, _MAX_DEFAULT_BLOCK_STEPS = 1 << 22, 1 << 20
_RESERVED_KEYS = {"channel_names", "bin_width", "shape", "recording"}


class IncompleteFileWarning(UserWarning):
    """The writer of a compressed file was interrupted, so the file holds only the first steps."""


def describe_interruption(step_count: int) -> str:
    return f"The compressed file is incomplete: its writer was interrupted after {step_count:,} steps."


def _run_coder(model: Any, stream: np.ndarray, block: SparseBlock, *, decoding: bool) -> int:
    cumulative = np.zeros((2, block.step_count + 1), np.int32)
    partners = (
        block.offsets[:0] if decoding else choose_partners(block.step_count, block.offsets, block.steps)
    )
    return code_block(model, stream, decoding, block.offsets, block.steps, block.excess, partners, cumulative)


def _compute_checksum(block: SparseBlock, previous: int) -> int:
    for values, dtype in zip(block, ("<i8", "<i8", "<i4", "<i8"), strict=True):
        previous = zlib.crc32(np.ascontiguousarray(values, dtype).data, previous)
    return previous


def _fits_dtype(counts: np.ndarray, dtype: np.dtype) -> bool:
    with np.errstate(over="ignore", invalid="ignore"):
        stored = counts.astype(dtype)
        return bool((stored > 0).all() and (stored.astype(np.uint64) == counts).all())


class Writer:
    """Compress spike counts into an open binary file, with one block in memory.

    The file is complete once the writer is closed, which a ``with`` statement does. If an exception ends
    the statement, the steps written so far stay readable, and the file is marked as incomplete.

    Parameters
    ----------
    file : binary file
        The destination, open for writing.
    channels : int
        The number of channels.
    dtype : data-type, default int64
        The type of the decoded counts.
    channel_names : sequence, optional
        One name for each channel.
    bin_width : float, optional
        The width of a bin, in seconds.
    about : dict, optional
        JSON-serialisable metadata, stored with the counts.
    attachment : bytes, optional
        Binary metadata, stored with the counts.
    layout : dict, optional
        The ``shape`` or ``recording`` entry that `encode` and `compress` store.
    block_steps : int, optional
        The number of steps in a block. By default, a block has about 4 million bins.
    """

    def __init__(
        self,
        file: IO[bytes],
        channels: int,
        dtype: Any = np.int64,
        *,
        channel_names: Sequence[Any] | None = None,
        bin_width: float | None = None,
        about: dict[str, Any] | None = None,
        attachment: bytes = b"",
        layout: dict[str, Any] | None = None,
        block_steps: int | None = None,
    ) -> None:
        self._channel_count, self._dtype = channels, to_count_array(np.empty(0, dtype)).dtype
        self.block_steps = block_steps or max(
            1, min(_MAX_DEFAULT_BLOCK_STEPS, _DEFAULT_BLOCK_BINS // max(channels, 1))
        )
        if channels < 0 or not 0 < self.block_steps * max(channels, 1) <= MAX_BLOCK_BINS:
            raise WorkbenchError(
                f"a block of {self.block_steps:,} steps by {channels:,} channels is outside the limit of "
                f"{MAX_BLOCK_BINS:,} bins; time must be the first axis"
            )
        if reserved_keys := _RESERVED_KEYS.intersection(about or {}):
            raise WorkbenchError(
                f"about= cannot have the key {min(reserved_keys)!r}, which the file uses; rename it"
            )
        metadata: dict[str, Any] = {}
        if channel_names is not None:
            metadata["channel_names"] = list(channel_names)
            if len(channel_names) != channels:
                raise WorkbenchError(f"there are {len(channel_names)} channel_names for {channels} channels")
        if bin_width is not None:
            metadata["bin_width"] = float(bin_width)
            if not 0 < bin_width < math.inf:
                raise WorkbenchError(f"bin_width={bin_width} must be more than 0")
        metadata |= (layout or {}) | (about or {})
        header = Header(self._dtype, channels, self.block_steps, metadata, attachment)
        self._output, self._model = ContainerWriter(file, header), create_model_state(channels)
        self._checksum, self._is_closed = self._output.header_checksum, False
        self._step_count = self._buffered_step_count = 0
        self._is_complete = True
        self._buffered_bins: list[tuple[np.ndarray, ...]] = []

    def write(self, counts: Any, format_location: LocationFormatter = format_position) -> None:
        """Append spike counts.

        Parameters
        ----------
        counts : array_like, shape (time, channel) or (channel,)
            Non-negative whole numbers.
        format_location : callable, optional
            ``format_location(step, channel)`` returns the text that identifies an invalid count in an error.
        """
        rows = np.atleast_2d(to_count_array(counts))
        if self._is_closed:
            raise WorkbenchError("this writer is closed")
        if rows.shape[1:] != (self._channel_count,):
            raise WorkbenchError(f"the counts have shape {rows.shape}, not (time, {self._channel_count})")
        if not self._channel_count:
            self._step_count += len(rows)
            return
        start = 0
        while start < len(rows):
            chunk = rows[start : start + self.block_steps - self._buffered_step_count]
            step, channel, count = find_nonzero_bins(chunk, start, format_location)
            if rows.dtype != self._dtype and not _fits_dtype(count, self._dtype):
                raise WorkbenchError(f"dtype={self._dtype} cannot hold counts as large as {count.max()}")
            self._buffered_bins.append((step + self._buffered_step_count, channel, count))
            self._buffered_step_count += len(chunk)
            start += len(chunk)
            if self._buffered_step_count == self.block_steps:
                self._flush()

    def _flush(self) -> None:
        shape = self._buffered_step_count, self._channel_count
        block = SparseBlock.from_bins(shape, *map(np.concatenate, zip(*self._buffered_bins, strict=True)))
        # Coding updates the model, so after an interruption `close` must not code this block again.
        self._buffered_step_count, self._buffered_bins = 0, []
        was_complete, self._is_complete = self._is_complete, False
        # A decision takes at most two bytes. Untouched pages of the buffer use no memory.
        stream = np.empty(4 * math.prod(shape) + 48 * len(block.steps) + 64, np.uint8)
        size = _run_coder(self._model, stream, block, decoding=False)
        if size > len(stream):
            raise RuntimeError("the range coder overran its buffer")
        self._checksum = _compute_checksum(block, self._checksum)
        self._output.write_frame(stream[:size].tobytes(), self._checksum)
        self._step_count += block.step_count
        self._is_complete = was_complete

    def close(self) -> None:
        """Write the buffered steps and the trailer. The file itself stays open."""
        if not self._is_closed:
            if self._buffered_bins:
                self._flush()
            self._output.write_trailer(self._step_count, self._is_complete)
            self._is_closed = True

    def __enter__(self) -> "Writer":
        return self

    def __exit__(self, exception_type: type[BaseException] | None, *_: Any) -> None:
        self._is_complete &= exception_type is None
        self.close()


class Reader:
    """Read compressed spike counts. Iteration yields verified blocks of shape (time, channel).

    Parameters
    ----------
    file : binary file
        A seekable file, open for reading.

    Attributes
    ----------
    shape : tuple of int
        The numbers of steps and channels.
    dtype : numpy.dtype
        The type of the counts.
    is_complete : bool
        False if the `Writer` was interrupted. Opening such a file also gives a warning.
    channel_names, bin_width, about, attachment, block_steps
        As given to `Writer`.
    """

    def __init__(self, file: IO[bytes]) -> None:
        self._input = ContainerReader(file)
        self.dtype, channel_count, self.block_steps, self.about, self.attachment = self._input.header
        self.shape = self._input.step_count, channel_count
        self.channel_names, self.bin_width = self.about.get("channel_names"), self.about.get("bin_width")
        self.is_complete = self._input.is_complete
        if not self.is_complete:
            warnings.warn(describe_interruption(self.shape[0]), IncompleteFileWarning, stacklevel=2)

    def _iterate_blocks(self) -> Iterator[SparseBlock]:
        (remaining_steps, channel_count), checksum = self.shape, self._input.header_checksum
        model = create_model_state(channel_count)
        max_bins = min(remaining_steps, self.block_steps) * channel_count
        offsets = np.zeros(channel_count + 1, np.int64)
        steps, excess = np.zeros(max_bins, np.int32), np.zeros(max_bins, np.int64)
        for data, expected in self._input.iterate_frames():
            block = SparseBlock(min(remaining_steps, self.block_steps), offsets, steps, excess)
            size = _run_coder(model, np.frombuffer(bytearray(data), np.uint8), block, decoding=True)
            block = block._replace(steps=steps[: offsets[-1]], excess=excess[: offsets[-1]])
            checksum, remaining_steps = _compute_checksum(block, checksum), remaining_steps - block.step_count
            if checksum != expected or size != len(data) or not _fits_dtype(block.counts, self.dtype):
                raise make_corruption_error("the decoded spikes do not match their checksum")
            yield block

    def __iter__(self) -> Iterator[np.ndarray]:
        return (
            block.write_dense(np.zeros((block.step_count, self.shape[1]), self.dtype))
            for block in self._iterate_blocks()
        )

    def read(self) -> np.ndarray:
        """Decode all the counts.

        Returns
        -------
        numpy.ndarray
            The counts, in the shape that `encode` was given, or else (time, channel).
        """
        try:
            validate_size(self.shape, "the array", self.dtype.itemsize)
        except WorkbenchError:
            raise WorkbenchError(
                f"these spikes have shape {self.shape}, which is too large for memory; "
                "iterate over a Reader, or use `workbench decompress`"
            ) from None
        try:
            counts = np.zeros(self.shape, self.dtype)
            reshaped = counts.reshape(self.about.get("shape", self.shape))
        except (TypeError, ValueError):
            raise make_corruption_error("the header claims an impossible shape") from None
        for index, block in enumerate(self._iterate_blocks()):
            block.write_dense(counts[index * self.block_steps :])
        return reshaped


def encode(
    counts: Any, *, channel_names: Sequence[Any] | None = None, bin_width: float | None = None
) -> bytes:
    """Compress an array of spike counts without loss.

    Parameters
    ----------
    counts : array_like, shape (time,), (time, channel) or (..., time, channel)
        Whole numbers from 0 to ``2**64 - 1``.
    channel_names : sequence, optional
        One name for each channel.
    bin_width : float, optional
        The width of a bin, in seconds.

    Returns
    -------
    bytes
        The content of a ``.spk`` file.
    """
    array, file = to_count_array(counts), io.BytesIO()
    *leading_shape, channel_count = array.shape if array.ndim > 1 else (array.size, 1)
    layout = {} if array.ndim == 2 else {"shape": array.shape}
    with Writer(
        file, channel_count, array.dtype, channel_names=channel_names, bin_width=bin_width, layout=layout
    ) as writer:
        writer.write(array.reshape(math.prod(leading_shape), channel_count))
    return file.getvalue()


def decode(data: bytes) -> np.ndarray:
    """Decompress an array of spike counts. Corrupt data raise `WorkbenchError`.

    Parameters
    ----------
    data : bytes
        The output of `encode`, or the content of a ``.spk`` file.

    Returns
    -------
    numpy.ndarray
        The counts, with their original shape and dtype.
    """
    if not isinstance(data, bytes | bytearray | memoryview):
        raise WorkbenchError(f"decode takes bytes, not {type(data).__name__}; decompress takes a path")
    return Reader(io.BytesIO(data)).read()
