"""The app's login. A browser exchanges the token or the password for a cookie, which every page requires."""

import contextlib
import html
import os
import re
import secrets
import tempfile
import threading
import webbrowser
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import quote, unquote, urlencode

from bokeh.server.auth_provider import AuthProvider
from tornado.web import RequestHandler

_LINK_SECONDS = 300
_LOCAL_PATH = re.compile(r"/(?![/\\])[!-~]*")  # browsers read `//host` and `/\host` as another site


def _is_equal(given: str, expected: str) -> bool:
    return secrets.compare_digest(os.fsencode(given), os.fsencode(expected))


def _get_cookie_name(handler: RequestHandler) -> str:
    """Return a name that includes the port, because browsers share cookies between the ports of a host."""
    return "workbench-login-" + re.sub(r"[^A-Za-z0-9]", "-", handler.request.host)


class LoginProvider(AuthProvider):
    """Accepts `password`, or without one a random token. A login is valid until the process exits."""

    login_url = "/login"

    def __init__(self, password: str | None) -> None:
        self.uses_token = not password
        self._secret, self._cookie_value = password or secrets.token_hex(24), secrets.token_hex(32)
        super().__init__()

    @property
    def endpoints(self) -> list[tuple[str, type[RequestHandler]]]:
        return [(self.login_url, _LoginHandler)]

    @property
    def entry_path(self) -> str:
        """The path of the URL to print and open. With a token, it logs in."""
        return f"{self.login_url}?token={self._secret}" if self.uses_token else ""

    def get_user(self, handler: RequestHandler) -> str | None:
        cookie_value = handler.get_cookie(_get_cookie_name(handler)) or ""
        return "researcher" if _is_equal(cookie_value, self._cookie_value) else None

    def log_in(self, handler: RequestHandler, secret: str) -> bool:
        """Set the login cookie if `secret` is correct, and return whether it is."""
        if is_correct := _is_equal(secret.strip() if self.uses_token else secret, self._secret):
            handler.set_cookie(_get_cookie_name(handler), self._cookie_value, httponly=True, samesite="Lax")
        return is_correct


class _LoginHandler(RequestHandler):
    @property
    def _provider(self) -> LoginProvider:
        return self.application.auth_provider  # type: ignore[attr-defined]

    @property
    def _link_cookie_name(self) -> str:
        """The cookie that keeps the requested link, for a login through the printed URL."""
        return f"{_get_cookie_name(self)}-next"

    def _get_next_path(self) -> str:
        path = self.get_query_argument("next", unquote(self.get_cookie(self._link_cookie_name) or ""))
        return path if _LOCAL_PATH.fullmatch(path) else "/"

    def _redirect_to_link(self) -> None:
        if self.get_cookie(self._link_cookie_name):
            self.clear_cookie(self._link_cookie_name)
        self.redirect(self._get_next_path())

    def get(self) -> None:
        token = self.get_query_argument("token", "") if self._provider.uses_token else ""
        if self._provider.log_in(self, token) or self._provider.get_user(self):
            self._redirect_to_link()
            return
        if (path := self._get_next_path()) != "/":
            self.set_cookie(
                self._link_cookie_name, quote(path, safe=""), max_age=_LINK_SECONDS, httponly=True
            )
        has_failed = bool(token or self.get_query_argument("error", ""))
        self.render("login.html", uses_token=self._provider.uses_token, has_failed=has_failed)

    def post(self) -> None:
        if self._provider.log_in(self, self.get_body_argument("password", "", strip=False)):
            self._redirect_to_link()
        else:
            query = urlencode({"next": self._get_next_path(), "error": 1})
            self.redirect(f"{self._provider.login_url}?{query}")


@contextlib.contextmanager
def open_in_browser(url: str) -> Iterator[None]:
    """Open `url` through a private redirect file, because other users can read a browser's command line."""
    with tempfile.TemporaryDirectory(prefix="wb-") as directory:
        path = Path(directory, "open.html").absolute()
        path.write_text(f'<meta http-equiv="refresh" content="0;url={html.escape(url)}">', encoding="utf-8")
        threading.Thread(target=webbrowser.open, args=[path.as_uri()], daemon=True).start()
        yield
