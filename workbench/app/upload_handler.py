"""Receives a file as the body of a PUT request, which a browser never sends from another origin."""

import asyncio
from pathlib import PureWindowsPath

from tornado.web import HTTPError, RequestHandler, stream_request_body

from workbench.app.sources import make_source_key
from workbench.core.errors import WorkbenchError
from workbench.runs.uploads import store_upload

MAX_UPLOAD_BYTES = 2 * 10**9


@stream_request_body
class UploadHandler(RequestHandler):
    """Responds with the key of the stored file."""

    def prepare(self) -> None:
        if not self.application.auth_provider.get_user(self):  # type: ignore[attr-defined]
            raise HTTPError(403)
        self.request.connection.set_max_body_size(MAX_UPLOAD_BYTES)  # type: ignore[union-attr]
        self._content = bytearray()

    def data_received(self, chunk: bytes) -> None:
        self._content += chunk

    async def put(self) -> None:
        name = PureWindowsPath(self.get_query_argument("name")).name
        self.set_header("Content-Type", "text/plain; charset=utf-8")
        try:
            self.write(make_source_key(str(await asyncio.to_thread(store_upload, self._content, name))))
        except (WorkbenchError, OSError) as error:
            self.set_status(507)
            self.write(str(error))
