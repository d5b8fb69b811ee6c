"""A page whose controls are HTML, rendered again from its state after every change.

Only plots are Bokeh models: a widget model costs tens of milliseconds on the server and in the browser.
`templates/page.js` sends the user's actions, and patches the DOM to match each new rendering.
"""

import asyncio
import contextlib
import inspect
import logging
import tempfile
from collections.abc import Awaitable, Callable
from functools import cache, partial
from pathlib import Path
from typing import Any

import jinja2
import panel as pn
from bokeh.document import Document
from bokeh.document.events import MessageSentEvent
from bokeh.models import CustomJS
from bokeh.server.views.static_handler import StaticHandler
from markupsafe import Markup

from workbench.app.plot_themes import PLOT_THEMES
from workbench.app.upload_handler import MAX_UPLOAD_BYTES
from workbench.core.errors import WorkbenchError
from workbench.core.paths import get_bundled_directory
from workbench.core.registry import get_studies
from workbench.core.settings import format_value
from workbench.plotting.headline import HEADLINE_CSS
from workbench.plotting.theme import batch_updates, make_column
from workbench.runs.source_hash import is_builtin

THEME_COOKIE = "workbench-dark"
_MESSAGE_TYPE = "workbench"
_PAINT_TIMEOUT_SECONDS = 2  # a hidden browser tab paints nothing

TEMPLATES = jinja2.Environment(
    loader=jinja2.FileSystemLoader(
        [Path(__file__).with_name("templates"), get_bundled_directory("dashboards")]
    ),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)
TEMPLATES.filters |= {"format_value": format_value, "basename": lambda path: Path(path).name}


def describe_error(error: Exception) -> str:
    """Return the message for a page. An unexpected error is logged with its traceback."""
    if isinstance(error, WorkbenchError | OSError):
        return str(error)
    logging.getLogger(__name__).error("A page's action failed", exc_info=error)
    return f"Unexpected error ({error!r}); the terminal has the details."


@cache
def _list_script_urls() -> list[str]:
    """Return the scripts that built-in views need. With a plugin there are none, and Panel adds its own."""
    if not all(map(is_builtin, get_studies().values())):
        return []
    paths = "js/bokeh.min.js", "js/bokeh-widgets.min.js"
    return [f"/static/{StaticHandler.append_version(path)}" for path in paths]


class HtmlPage:
    """One browser tab. Its template receives it as `page`, and places each of `slots` by name."""

    template: str
    route: str
    title: str

    def __init__(self) -> None:
        self.slots: dict[str, pn.viewable.Viewable] = {}
        self.action_error = ""  # lasts until the next action
        self.expanded: set[str] = set()  # the titles of the open <details> elements
        self.query: str | None = None  # for the address bar; None keeps the requested URL
        self.history_index = 0  # a change makes the next query a new history entry
        self.is_closed = False
        theme = (pn.state.session_args or {}).get("theme")
        self.is_dark = theme == [b"dark"] if theme else pn.state.cookies.get(THEME_COOKIE) == "1"
        self._document: Document | None = None
        self._actions: dict[str, Callable[..., Any]] = {}
        self._running_actions: set[str] = set()
        self._last_state: dict[str, Any] = {}
        self._sequence_number = 0  # of the last action received
        self._painted = asyncio.Event()

    def attach(self, document: Document) -> None:
        """Make `document` serve this page."""
        self._document, document.title = document, self.title
        document.theme = PLOT_THEMES[self.is_dark]
        slots = self.slots or {"placeholder": make_column()}  # a document without a root is never ready
        for layout in slots.values():
            layout.server_doc(document, location=False)
        document.theme = PLOT_THEMES[self.is_dark]  # Panel applies its own for ?theme=dark
        document.template = TEMPLATES.get_template("document.html")
        document.template_variables.update(
            content=Markup(self.render()),
            headline_css=HEADLINE_CSS,
            slot_names=list(slots),
            script_urls=_list_script_urls(),
            is_dark=self.is_dark,
            max_upload_bytes=MAX_UPLOAD_BYTES,
        )
        document.on_message(_MESSAGE_TYPE, self._on_message)
        document.js_on_event("connection_lost", CustomJS(code="workbench.showConnectionLost()"))
        document.on_session_destroyed(lambda _: setattr(self, "is_closed", True))

    def render(self) -> str:
        """Return the page's HTML. From then on, only the actions that it binds are accepted."""
        self._actions = {}
        links = {"": "Home", "data": "Data"}
        links |= {study.name: study.short_title or study.title for study in get_studies().values()}
        return TEMPLATES.get_template(self.template).render(page=self, links=links | {"runs": "Runs"})

    def bind(self, callback: Callable[..., Any], *arguments: Any) -> Markup:
        """Return the attributes that make an element call `callback`. An input appends its value.

        A coroutine function is not called again while it runs.
        """
        key = f"{hash((callback, arguments)):x}"
        self._actions[key] = partial(callback, *arguments)
        return Markup(f'data-action="{key}"' + ' aria-busy="true"' * (key in self._running_actions))

    def update(self) -> None:
        """Send the page's current state to the browser, if it has changed."""
        if not pn.state.loaded or self.is_closed:
            return
        state = {
            "html": self.render(),
            "query": self.query,
            "historyIndex": self.history_index,
            "sequenceNumber": self._sequence_number,
            "isDark": self.is_dark,
        }
        if state != self._last_state:
            self._last_state = state
            self._send({"state": state})

    def is_update_imminent(self) -> bool:
        """Return whether background work is about to call `update`, so that an action need not."""
        return False

    async def wait_for_paint(self) -> None:
        """Return when the browser has painted the changes so far, which can outlast computing them."""
        self._painted.clear()
        self._send({"acknowledgePaint": True})
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._painted.wait(), _PAINT_TIMEOUT_SECONDS)

    async def download(self, filename: str, write: Callable[[Path], object]) -> None:
        """Call `write(path)` in a thread, and have the browser save that file."""
        with tempfile.TemporaryDirectory() as directory:
            try:
                await asyncio.to_thread(write, path := Path(directory, filename))
            except Exception as error:
                raise WorkbenchError(f"{filename} could not be made: {describe_error(error)}") from error
            self._send({"download": {"filename": filename, "content": path.read_bytes()}})

    def toggle_details(self, title: str) -> None:
        self.expanded ^= {title}

    def toggle_theme(self) -> None:
        assert self._document is not None
        self.is_dark = not self.is_dark
        self._document.theme = PLOT_THEMES[self.is_dark]
        self._send({"cookie": f"{THEME_COOKIE}={self.is_dark:d}; max-age=31536000; path=/; samesite=strict"})

    def run_in_background(self, function: Callable[[], Awaitable[object]], key: str = "") -> None:
        """Await `function()` once the page has loaded, and then show its effect or its error."""

        async def run() -> None:
            try:
                await function()
            except Exception as error:
                self.action_error = describe_error(error)
            self._running_actions.discard(key)
            self.update()

        self._running_actions.add(key)
        pn.state.onload(run)  # Panel drops the updates that are held before the browser has finished drawing

    def _send(self, message: dict[str, Any]) -> None:
        if self._document and not self.is_closed:
            with batch_updates():  # a background task does not hold the document's lock
                event = MessageSentEvent(self._document, _MESSAGE_TYPE, message)
                self._document.callbacks.trigger_on_change(event)

    def _on_message(self, message: dict[str, Any]) -> None:
        if message.get("isPainted"):
            self._painted.set()
            return
        self._sequence_number, key = message["sequenceNumber"], message["key"]
        with batch_updates():
            if (action := self._actions.get(key)) and key not in self._running_actions:
                self.action_error, action = "", partial(action, *message["values"])
                try:
                    self.run_in_background(action, key) if inspect.iscoroutinefunction(action) else action()
                except Exception as error:
                    self.action_error = describe_error(error)
            if not self.is_update_imminent():
                self.update()
