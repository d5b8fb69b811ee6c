"""Serve the dashboards behind a login, on loopback only unless there is a password."""

import contextlib
import gc
import logging
import os
import runpy
import signal
import socket
import subprocess
import sys
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache
from ipaddress import IPv4Address
from pathlib import Path
from typing import NoReturn

import panel as pn
from bokeh.document import Document
from bokeh.settings import settings as bokeh_settings

from workbench.app.html_page import THEME_COOKIE, HtmlPage
from workbench.app.login import LoginProvider, open_in_browser
from workbench.app.page import StudyPage
from workbench.app.upload_handler import UploadHandler
from workbench.app.websockets import patch_websockets
from workbench.core.errors import WorkbenchError
from workbench.core.paths import get_bundled_directory
from workbench.core.registry import get_studies
from workbench.core.study import Study
from workbench.plotting.tuning import tune_bokeh
from workbench.runs.example_cache import get_example_result, is_example_cached
from workbench.runs.standby import STANDBY_KERNEL
from workbench.runs.startup import initialize_numba

DEFAULT_PORT = 5006
_EXIT_TIMEOUT_SECONDS, _TERMINATE_TIMEOUT_SECONDS = 10, 2


@cache
def _load_page_builder(path: Path) -> Callable[[], HtmlPage]:
    return runpy.run_path(str(path))["build_page"]


def _build_page(name: str) -> HtmlPage:
    """Return the page in `dashboards/NAME.py`, or else the default page of the study called `name`."""
    if (path := get_bundled_directory("dashboards") / f"{name}.py").is_file():
        return _load_page_builder(path)()
    return StudyPage(name)


def _make_route(name: str) -> Callable[[], None]:
    def serve_page() -> None:
        _build_page(name).attach(pn.state.curdoc)

    return serve_page


def _find_free_port(address: str, port: int | None) -> int:
    try:
        with socket.create_server((address, DEFAULT_PORT if port is None else port)) as probe:
            return probe.getsockname()[1]
    except OSError as error:
        if port is None:
            return _find_free_port(address, 0)
        raise WorkbenchError(
            f"cannot listen on {address}, port {port}: {os.strerror(error.errno or 0)}"
        ) from None


def _prerender_pages(studies: Iterable[Study]) -> None:
    """Render each page once, which loads its example, its modules and its compiled code."""
    initialize_numba()
    for study in studies:
        try:
            get_example_result(study)
            # A thread without a document of its own is given that of whichever visitor is being served.
            pn.state.curdoc = document = Document()
            _build_page(study.name).attach(document)
            if not study.settings.runs_in_kernel:
                _ = study.run  # resolving it imports the model
        except Exception:
            logging.getLogger(__name__).exception("Could not prepare the example of %s", study.name)


@contextlib.contextmanager
def _warm_up() -> Iterator[None]:
    """Prerender the pages of cached examples, fit the others in a subprocess, and start a standby kernel."""
    studies = [study for study in get_studies().values() if study.has_example]
    prepared = [study for study in studies if is_example_cached(study)]
    if not (unprepared := [study for study in studies if study not in prepared]):
        STANDBY_KERNEL.start()
    (thread := threading.Thread(target=_prerender_pages, args=[prepared], daemon=True)).start()
    thread.join()
    gc.collect()
    if not unprepared:
        yield
        return
    print("Compiling the models and fitting the examples in the background, which happens once")
    # In this process, or on every core, the fits would slow the pages. A page reports its own failure.
    with subprocess.Popen(
        [sys.executable, "-P", "-m", "workbench", "prepare"],
        env=os.environ | {"OMP_NUM_THREADS": "1"},
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
    ) as process:

        def prerender_when_prepared() -> None:
            if process.wait() == 0:
                _prerender_pages(unprepared)
                STANDBY_KERNEL.start()

        threading.Thread(target=prerender_when_prepared, daemon=True).start()
        try:
            yield
        finally:
            process.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(_TERMINATE_TIMEOUT_SECONDS)
            process.kill()


def _validate_address(address: str, password: str | None) -> None:
    try:
        is_loopback = IPv4Address(address).is_loopback
    except ValueError:
        raise WorkbenchError(f"--address {address} is not an IPv4 address, such as 127.0.0.1") from None
    if not password and not is_loopback:
        raise WorkbenchError(
            f"listening on {address} needs a login; set WORKBENCH_PASSWORD, or use an SSH tunnel"
        )


def _exit_on_signal(*_: object) -> NoReturn:
    """Unwind the main thread, and force the exit if a fit or a report in another thread delays it.

    Bokeh's handler prints before it stops the server, so it fails once stdout is closed.
    """
    timer = threading.Timer(_EXIT_TIMEOUT_SECONDS, os._exit, [0])
    timer.daemon = True
    timer.start()
    sys.exit(0)


def serve(
    address: str,
    port: int | None,
    origins: Sequence[str],
    password: str | None,
    *,
    open_browser: bool,
    warm_up: bool,
) -> None:
    bokeh_settings.perform_document_validation = False  # a tenth of the time that a page takes to build
    pn.config.browser_info = False  # a further root on every page
    patch_websockets()
    tune_bokeh()
    _validate_address(address, password)
    login_provider, port = LoginProvider(password), _find_free_port(address, port)
    listens_on_all = IPv4Address(address).is_unspecified
    hosts = ["127.0.0.1", socket.gethostname().lower()] if listens_on_all else [address]
    routes = {name: _make_route(name) for name in [*get_studies(), "data", "runs"]} | {
        "/": _make_route("home")
    }
    server = pn.serve(
        routes,
        address=address,
        port=port,
        websocket_origin=[*(f"{host}:{port}" for host in [*hosts, "localhost"]), *origins],
        websocket_max_message_size=200 * 2**20,
        extra_patterns=[("/upload", UploadHandler)],
        start=False,
        show=False,
        verbose=False,
        auth_provider=login_provider,
        # Bokeh copies the request's cookies and headers into the page, where scripts can read them.
        include_cookies=[THEME_COOKIE],
        exclude_headers=["Cookie"],
    )
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signal_number, _exit_on_signal)
    url = f"http://{hosts[0]}:{port}{login_provider.entry_path}"
    with (
        _warm_up() if warm_up else contextlib.nullcontext(),
        open_in_browser(url) if open_browser else contextlib.nullcontext(),
        warnings.catch_warnings(),
    ):
        # A full collection follows each closed tab, and traversing the libraries would block pages for 0.5 s.
        # Freezing any later would also make the objects of open tabs permanent.
        gc.freeze()
        server.start()
        print(f"The workbench is at {url} (Ctrl+C stops it)", flush=True)
        # BokehJS sends a plot that it was just given back in full, and Bokeh warns as it skips the copy.
        warnings.filterwarnings("ignore", "reference already known")
        server.io_loop.start()
