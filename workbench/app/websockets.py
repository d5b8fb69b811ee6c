"""Fixes to how Panel 1.9 and Bokeh 3.9 write to a websocket."""

from bokeh.core.serialization import Buffer, BytesRep, Serializer
from bokeh.core.types import ID
from bokeh.document import Document
from bokeh.server.views.ws import WSHandler
from panel.io import document as panel_document

_write_if_flagged, _open_connection = panel_document._dispatch_msgs, WSHandler.open
_encode_as_frames = Serializer._encode_bytes
_MAX_INLINE_BYTES = 4096


async def _write_queued_messages(document: Document) -> None:
    """Prevent a lost wake-up, after which the browser lacks an update until the document changes again.

    Panel queues a message while the socket is busy, sets a flag, and starts a task that writes the queue. An
    earlier task that finishes in between clears the flag, and the new task then returns without writing.
    """
    if document in panel_document._WRITE_MSGS:
        panel_document._WRITE_BLOCK[document] = True
    await _write_if_flagged(document)


def _open_without_delay(handler: WSHandler) -> None:
    """Disable Nagle's algorithm. A message is several small frames, which would wait for a delayed ACK."""
    handler.set_nodelay(True)
    _open_connection(handler)


def _encode_bytes(serializer: Serializer, data: bytes | memoryview) -> BytesRep:
    """Put a small array inside its message's JSON. Bokeh sends two more frames for every array."""
    if memoryview(data).nbytes > _MAX_INLINE_BYTES:
        return _encode_as_frames(serializer, data)
    return BytesRep(type="bytes", data=Buffer(ID(""), data).to_base64())


def patch_websockets() -> None:
    Serializer._encode_bytes = _encode_bytes  # type: ignore[assignment, method-assign]
    panel_document._dispatch_msgs = _write_queued_messages  # type: ignore[assignment]
    WSHandler.open = _open_without_delay  # type: ignore[method-assign]
