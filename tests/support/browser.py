import contextlib
import os
import shutil

import flask
import pytest
import requests
from playwright.sync_api import sync_playwright

from ray_on_spark_server.http.serving import BackgroundServer

# The browser looks up no name, and so calls no one.
_OFFLINE = ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1", "--no-proxy-server"]


@contextlib.contextmanager
def browser_page():
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    if not chromium:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("Chromium is not installed")
    with (
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=chromium, args=_OFFLINE) as browser,
    ):
        yield browser.new_page(viewport={"width": 1120, "height": 800})


@contextlib.contextmanager
def prefixing_proxy(url):
    """Gives the address under which `url` is served, as a notebook platform would serve it."""
    app = flask.Flask(__name__)

    @app.get("/driver-proxy/1234/", defaults={"path": ""})
    @app.get("/driver-proxy/1234/<path:path>")
    def forward(path):
        """It passes on no cookie, since a platform's proxy may not."""
        headers = {"X-Forwarded-For": "192.0.2.1", "Accept-Encoding": "identity"}
        reply = requests.get(
            f"{url.rstrip('/')}/{path}", flask.request.args, headers=headers, allow_redirects=False
        )
        kept = {name: it for name, it in reply.headers.items() if name != "Transfer-Encoding"}
        return reply.content, reply.status_code, kept

    with contextlib.closing(BackgroundServer(app, "127.0.0.1")) as proxy:
        yield f"http://127.0.0.1:{proxy.port}/driver-proxy/1234"
