"""Ten browsers at once beside a running fit, then the app's memory over many visits and slider moves."""

import asyncio
import contextlib
import json
import os
import re
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
from tornado.httpclient import HTTPRequest
from tornado.websocket import websocket_connect

from benchmarks._timing import print_table
from tests.browser import (
    get_login_headers,
    launch_chromium,
    open_monitored_tab,
    read_page,
    read_plot_data,
    start_app,
)
from workbench.core.registry import get_studies

_STEPS_SHOWN = "Bokeh.documents[0].get_model_by_name('optimal_path').data.x.length - 1"
_SESSIONS_EXPIRE = 35  # seconds


async def request_page(address):
    """All that a browser asks of the server in one page load."""
    token = re.search(r'data-token="([^"]+)"', read_page(address))[1]
    request = HTTPRequest(address.replace("http", "ws") + "/ws", headers=get_login_headers(address))
    socket = await websocket_connect(request, subprotocols=["bokeh", token], max_message_size=2**28)
    while "ACK" not in await socket.read_message():
        pass
    for part in ({"msgid": "1", "msgtype": "PULL-DOC-REQ"}, {}, {}):
        await socket.write_message(json.dumps(part))
    while '"doc"' not in (await socket.read_message())[:100]:
        pass
    socket.close()


def open_planning(tab, app):
    tab.goto(f"{app}/planning")
    read_plot_data(tab, "optimal_path")
    tab.locator("input[type=range]").first.focus()


def run_concurrent_browsers(app, browser):
    """Each of ten profiles moves its horizon to a value of its own, and must end up showing that one."""
    with contextlib.ExitStack() as stack:
        fitting, *tabs = (stack.enter_context(open_monitored_tab(browser)) for _ in range(11))
        for tab in tabs:
            open_planning(tab, app)
        fitting.goto(f"{app}/dmbd?restarts=500")
        cancel = fitting.get_by_role("button", name="Cancel")
        cancel.wait_for()
        for turn in range(20):
            for index, tab in enumerate(tabs):
                tab.keyboard.press("ArrowRight" if turn < 10 + index else "ArrowLeft")
        for index, tab in enumerate(tabs):
            tab.wait_for_function(f"{_STEPS_SHOWN} == {20 + 2 * index}")
        cancel.click()
        cancel.wait_for(state="hidden")
    print("\nTen browsers made 200 moves during a fit. Each showed its own result, with no error.")


def measure_memory(app, browser):
    (server,) = (child for child in psutil.Process().children() if "app" in child.cmdline())
    with open_monitored_tab(browser) as tab:
        open_planning(tab, app)
        for batch in range(1, 5):
            for index in range(50):
                run_coroutine(request_page(f"{app}/{list(get_studies())[index % len(get_studies())]}"))
            for move in range(250):
                tab.keyboard.press("ArrowLeft" if move % 2 else "ArrowRight")
                tab.wait_for_function(f"{_STEPS_SHOWN} == {21 - move % 2}", polling=10)
            time.sleep(_SESSIONS_EXPIRE)
            yield 50 * batch, 250 * batch, f"{server.memory_info().rss / 1e6:.0f} MB"


def run_coroutine(work):
    with ThreadPoolExecutor(1) as pool:  # Playwright has this thread's event loop
        pool.submit(asyncio.run, work).result()


def run(options):
    with tempfile.TemporaryDirectory() as directory:
        os.environ["WORKBENCH_HOME"] = directory
        with (
            start_app(warm_up=True, log=(log := Path(directory, "log"))) as app,
            launch_chromium() as browser,
        ):
            run_concurrent_browsers(app, browser)
            print_table(["Page loads", "Slider moves", "The app's memory"], measure_memory(app, browser))
            assert not re.search("Traceback|Warning|Error", log.read_text()), "the app logged a fault"
