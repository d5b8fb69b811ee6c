import asyncio
from unittest.mock import Mock

from bokeh.document import Document
from panel.io import document as panel_document

from workbench.app.websockets import patch_websockets


def test_a_message_queued_as_the_previous_write_ends_is_written(monkeypatch):
    document, connection, written, pending_writes = Document(), Mock(), [], []
    connection.protocol.create = lambda _type, events: events[0]

    def start_write(_connection, msg):
        written.append(msg)
        pending_writes.append(asyncio.get_running_loop().create_future())
        return pending_writes[-1:]

    async def queue_two_messages():
        panel_document.schedule_write_events(document, [connection], ["button"])
        await asyncio.sleep(0)
        pending_writes[0].set_result(None)
        panel_document.schedule_write_events(document, [connection], ["rows"])
        await asyncio.sleep(0.01)

    monkeypatch.setattr(panel_document, "dispatch_django", start_write)
    patch_websockets()
    asyncio.run(queue_two_messages())
    assert written == ["button", "rows"]
