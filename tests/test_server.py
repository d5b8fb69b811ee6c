import asyncio
import contextlib
import os
import re
import stat
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection
from pathlib import Path
from unittest.mock import MagicMock
from urllib.parse import urlencode, urlsplit

import panel as pn
import psutil
import pytest
from bokeh.document import Document
from bokeh.io.doc import patch_curdoc
from bokeh.models import ImportedStyleSheet
from playwright.sync_api import expect
from tornado.httpclient import HTTPClientError, HTTPRequest
from tornado.websocket import websocket_connect

from tests.browser import get_login_headers, open_monitored_tab, read_page, start_app
from tests.runs.helpers import wait_until
from workbench.app import server
from workbench.app.upload_handler import MAX_UPLOAD_BYTES
from workbench.core.paths import get_workspace_path
from workbench.core.registry import get_studies

HOME_PAGE_TEXT = "Each study opens on a finished example"


def connect_websocket(app, headers):
    """Open the home page's websocket, with a valid session token and these `headers`."""
    session_token = re.search(r'data-token="([^"]+)"', read_page(app))[1]

    async def connect():
        request = HTTPRequest(app.replace("http", "ws") + "/ws", headers=headers)
        websocket = await websocket_connect(request, subprotocols=["bokeh", session_token])
        assert "ACK" in await websocket.read_message()
        websocket.close()

    with ThreadPoolExecutor(1) as pool:  # Playwright may have this thread's event loop
        pool.submit(asyncio.run, connect()).result()


def send_request(app, path, headers=None, password=None):
    """Return the response to a GET, or to a POST of `password`. A redirect is not followed."""
    with contextlib.closing(HTTPConnection(urlsplit(app).netloc)) as connection:
        if password is None:
            connection.request("GET", path, headers=headers or {})
        else:
            form_headers = {"Content-Type": "application/x-www-form-urlencoded"}
            connection.request("POST", path, urlencode({"password": password}), form_headers)
        return connection.getresponse()


def test_the_app_listens_on_loopback_and_refuses_other_origins(app):
    port = int(app.rsplit(":", 1)[1])
    sockets = [
        c for child in psutil.Process().children() for c in child.net_connections() if c.status == "LISTEN"
    ]
    assert {c.laddr.ip for c in sockets if c.laddr.port == port} == {"127.0.0.1"}
    connect_websocket(app, get_login_headers(app) | {"Origin": app})
    with pytest.raises(HTTPClientError, match="403"):
        connect_websocket(app, get_login_headers(app) | {"Origin": "http://elsewhere.example"})


@pytest.mark.parametrize("cookie_value", [None, "", "0" * 64, "é"])
def test_pages_and_the_websocket_refuse_a_client_without_credentials(app, cookie_value):
    cookie_name = get_login_headers(app)["Cookie"].split("=")[0]
    headers = {} if cookie_value is None else {"Cookie": f"{cookie_name}={cookie_value}"}
    for path in [
        "/",
        "/data",
        "/runs",
        "/runs/metadata",
        "/runs/autoload.js",
        *(f"/{name}" for name in get_studies()),
    ]:
        response = send_request(app, path, headers)
        assert response.status == 302 and "/login?next=" in response.headers["Location"], path
    with pytest.raises(HTTPClientError, match="403"):
        connect_websocket(app, headers | {"Origin": app})


@pytest.mark.parametrize("token", ["", " ", "0" * 48, "é"])
def test_an_incorrect_token_does_not_log_in(app, token):
    in_url = send_request(app, f"/login?{urlencode({'token': token})}")
    in_form = send_request(app, "/login", password=token)
    assert (in_url.status, in_form.status) == (200, 302)
    assert "Set-Cookie" not in in_url.headers and "Set-Cookie" not in in_form.headers


@pytest.mark.parametrize("path", ["http://elsewhere.example", "//elsewhere.example", "/\\a", "/\t/a"])
def test_the_login_redirects_only_within_the_app(app, path):
    response = send_request(app, f"/login?{urlencode({'next': path})}", get_login_headers(app))
    assert response.headers["Location"] == "/"


def test_a_login_without_a_link_leads_to_the_one_that_was_last_refused(app):
    refused = send_request(app, "/login?" + urlencode({"next": "/kalman?states=3&seed=1"}))
    cookies = refused.headers["Set-Cookie"].split(";")[0], get_login_headers(app)["Cookie"]
    response = send_request(app, "/login", {"Cookie": "; ".join(cookies)})
    assert response.headers["Location"] == "/kalman?states=3&seed=1"


def test_an_upload_needs_the_login_and_a_size_within_the_limit(app):
    def put(headers):
        with contextlib.closing(HTTPConnection(urlsplit(app).netloc)) as connection:
            connection.request("PUT", "/upload?name=unlisted.csv", b"1", headers)
            return connection.getresponse().status

    assert put({}) == 403
    assert put(get_login_headers(app) | {"Content-Length": str(MAX_UPLOAD_BYTES + 1)}) == 400
    assert not list(get_workspace_path().glob("uploads/*/unlisted.csv"))
    assert put(get_login_headers(app)) == 200


def test_the_home_page_leads_to_every_study(app, tab):
    tab.goto(app)
    for study in get_studies().values():
        expect(tab.get_by_role("link", name=study.question)).to_have_attribute("href", f"/{study.name}")
    assert all(
        tab.locator(".card").evaluate_all("cards => cards.map(c => c.querySelector(`img`).naturalWidth)")
    )


def test_warming_up_leaves_alone_the_page_that_is_being_served():
    served, context = Document(), MagicMock(**{"request.arguments": {}, "request.cookies": {}})
    served._session_context = lambda: context
    served.template_variables["dist_url"] = "static/extensions/panel/"
    with patch_curdoc(served), ThreadPoolExecutor(1) as background:
        root = pn.Column().get_root(served)
        background.submit(server._prerender_pages, [get_studies()["bci"]]).result()
    sheets = [sheet.url for sheet in root.select({"type": ImportedStyleSheet})]
    assert sheets and all(url.startswith("static/") for url in sheets)


def test_examples_are_prepared_in_another_process_that_ends_with_the_app(tmp_path):
    with start_app(warm_up=True, env={"WORKBENCH_HOME": str(tmp_path)}) as app:
        read_page(app)
        family = [child for child in psutil.Process().children(recursive=True) if child.status() != "zombie"]
        (preparing,) = (child for child in family if "prepare" in child.cmdline())
    assert not preparing.is_running()
    assert not list(tmp_path.glob("cache/predictive/*.nc"))


def test_a_password_login_keeps_the_requested_link_and_the_login_of_another_app(app, tab):
    with start_app(env={"WORKBENCH_PASSWORD": "a tést "}) as second_app:
        tab.goto(f"{second_app}/?theme=dark")
        tab.get_by_label("Password").fill("a tést")
        tab.get_by_role("button").click()
        expect(tab.get_by_text("That is not the password")).to_be_visible()
        tab.get_by_label("Password").fill("a tést ")
        tab.get_by_role("button").click()
        expect(tab.get_by_text(HOME_PAGE_TEXT)).to_be_visible()
        assert tab.url == f"{second_app}/?theme=dark"
        tab.goto(app)
        expect(tab.get_by_text(HOME_PAGE_TEXT)).to_be_visible()


def test_the_browser_logs_in_through_a_private_file_and_sigterm_ends_the_app(browser, tmp_path):
    (browser_program := tmp_path / "browser").write_text('#!/bin/sh\necho "$@" > "$0.arguments"\n')
    browser_program.chmod(0o700)
    arguments_path = tmp_path / "browser.arguments"
    command = [sys.executable, "-u", "-m", "workbench", "app", "--port=0", "--no-warm-up"]
    environment = os.environ | {"BROWSER": str(browser_program)}
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment) as process:
        try:
            token = re.search(r"token=(\w+)", process.stdout.readline())[1]
            opened_url = wait_until(lambda: arguments_path.exists() and arguments_path.read_text().strip())
            assert token not in opened_url
            redirect_path = Path(urlsplit(opened_url).path)
            assert stat.S_IMODE(redirect_path.parent.stat().st_mode) == 0o700
            with open_monitored_tab(browser, logged_in=False) as tab:
                tab.goto(opened_url, wait_until="commit")
                expect(tab.get_by_text(HOME_PAGE_TEXT)).to_be_visible()
                assert token not in tab.url and "login" not in tab.evaluate("document.cookie")
            process.stdout.close()  # as when the terminal or the reader of a pipe has gone
            process.terminate()
            assert process.wait(60) == 0
            assert not redirect_path.parent.exists()
        finally:
            process.kill()
