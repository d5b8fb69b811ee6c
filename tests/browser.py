"""Fixtures that run the app and drive it in the system's Chromium, logged in."""

import contextlib
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
import urllib.request
from http.client import HTTPConnection
from pathlib import Path
from urllib.parse import urlsplit

import pytest
from playwright.sync_api import expect, sync_playwright

TIMEOUT_MS = int(os.environ.get("BROWSER_TIMEOUT_MS", 90_000))
expect.set_options(timeout=TIMEOUT_MS)

# The newest model of a name, because a document keeps those of a replaced plot for a while.
FIND_MODEL_JS = "name => window.Bokeh?.documents.flatMap(d=>[...d.all_models]).findLast(m => m.name == name)"

_login_cookies = {}  # `name=value`, by the address of each running app that has a token
_open_profiles = []


def find_chromium():
    return next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)


def _add_login_cookies(profile):
    for address, cookie in _login_cookies.items():
        name, value = cookie.split("=")
        profile.add_cookies([{"name": name, "value": value, "url": address, "httpOnly": True}])


@contextlib.contextmanager
def _log_in(address, token_path):
    """Exchange the printed token for a cookie, and give it to every profile that is open during the block."""
    with contextlib.closing(HTTPConnection(urlsplit(address).netloc)) as connection:
        connection.request("GET", token_path)
        _login_cookies[address] = connection.getresponse().headers["Set-Cookie"].split(";")[0]
    try:
        for profile in _open_profiles:
            _add_login_cookies(profile)
        yield
    finally:
        del _login_cookies[address]


def get_login_headers(url):
    return {"Cookie": _login_cookies[f"http://{urlsplit(url).netloc}"]}


def read_page(url):
    """Return the HTML that a logged-in client receives."""
    with urllib.request.urlopen(urllib.request.Request(url, headers=get_login_headers(url))) as response:
        return response.read().decode()


@contextlib.contextmanager
def start_app(*options, env=None, warm_up=False, log=None):
    """Run `workbench app` during the block, and yield its address. Its output goes to the file `log`.

    Unless the app has a password, the profiles of `open_profile` and `open_monitored_tab` are logged in.
    """
    command = [sys.executable, "-m", "workbench", "app", "--no-browser", "--port=0", *options]
    command += [] if warm_up else ["--no-warm-up"]
    with (
        tempfile.TemporaryDirectory() as directory,
        (log := log or Path(directory, "log")).open("w") as output,
    ):
        process = subprocess.Popen(command, stdout=output, stderr=output, env=os.environ | (env or {}))
        try:
            deadline = time.monotonic() + TIMEOUT_MS / 1000
            while not (match := re.search(r"(http://127\.0\.0\.1:\d+)(\S*) ", log.read_text())):
                assert process.poll() is None and time.monotonic() < deadline, log.read_text()
                time.sleep(0.1)
            address, token_path = match.groups()
            with _log_in(address, token_path) if token_path else contextlib.nullcontext():
                yield address
        finally:
            process.terminate()
            process.wait()
            print(log.read_text())


@contextlib.contextmanager
def launch_chromium():
    flags = [
        "--disable-background-networking",
        "--disable-component-update",
        "--disable-sync",
        "--disable-quic",
        # The address bar's hidden popups take a CPU second in each profile. This replaces Playwright's list.
        "--disable-features=WebUIOmniboxPopup,WebUIOmniboxAimPopup,AimEnabled,LensOverlay,MediaRouter,"
        "NetworkTimeServiceQuerying,OptimizationHints,PaintHolding,Translate",
    ]
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=find_chromium(), args=flags)
        yield browser
        browser.close()


@contextlib.contextmanager
def open_profile(browser, *, logged_in=True, **options):
    """Yield a fresh browser context, by default logged in to every app of `start_app`."""
    with browser.new_context(**({"viewport": {"width": 1366, "height": 900}} | options)) as profile:
        profile.set_default_timeout(TIMEOUT_MS)
        if not logged_in:
            yield profile
            return
        _add_login_cookies(profile)
        _open_profiles.append(profile)
        try:
            yield profile
        finally:
            _open_profiles.remove(profile)


@contextlib.contextmanager
def open_monitored_tab(browser, **options):
    """Yield a tab in a fresh profile. A console error or an external request fails the block."""
    with open_profile(browser, **options) as profile:
        tab, errors = profile.new_page(), []
        external_url = re.compile(r"^https?://(?!127\.0\.0\.1[:/])")
        profile.route(
            external_url, lambda route: (errors.append(f"request to {route.request.url}"), route.abort())
        )
        tab.on("console", lambda line: line.type == "error" and errors.append((line.text, line.location)))
        tab.on("pageerror", lambda error: errors.append(error.stack or str(error)))
        yield tab
    assert not errors, errors


def read_plot_data(tab, name):
    """Return the columns of the Bokeh data source called `name`, once the page is drawn."""
    find_model_js = f"name => window.Bokeh?.documents.every(d => d.is_idle) && ({FIND_MODEL_JS})(name)"
    tab.wait_for_function(f"name => Boolean(({find_model_js})(name))", arg=name)
    columns = (
        f"Object.entries(({find_model_js})(name).data).map(([key, values]) => [key, Array.from(values)])"
    )
    return tab.evaluate(f"name => Object.fromEntries({columns})", name)


def wait_until_drawn(tab):
    tab.wait_for_function("window.Bokeh?.documents[0]?.is_idle")


def click_button(tab, label):
    tab.get_by_role("button", name=label, exact=True).click()


def enter_value(tab, label, value):
    tab.get_by_label(label, exact=True).fill(str(value))
    tab.get_by_label(label, exact=True).press("Enter")


def upload_file(tab, path):
    tab.get_by_label("Upload a file").set_input_files(path)


def download_file(tab, label, directory):
    """Press the button, and return the path of the file that it gives, under the suggested name."""
    with tab.expect_download() as download:
        click_button(tab, label)
    download.value.save_as(path := directory / download.value.suggested_filename)
    return path


def visit_tabs(tab, contents):
    """Open each named tab, and expect its text."""
    for name, content in contents.items():
        tab.get_by_role("tab", name=name).click()
        expect(tab.get_by_text(content)).to_be_visible()


@pytest.fixture(scope="session")
def app():
    with start_app() as address:
        yield address


@pytest.fixture(scope="module")
def browser():
    if not find_chromium():
        if os.environ.get("CI"):
            pytest.fail("Chromium is not on PATH")
        pytest.skip("no Chromium on PATH")
    with launch_chromium() as browser_instance:
        yield browser_instance


@pytest.fixture
def tab(browser):
    with open_monitored_tab(browser) as page:
        yield page
