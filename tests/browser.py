"""Headless Chromium, driven over WebDriver. It can reach nothing but loopback."""

import json
import os
import re
import shutil
import signal
import subprocess
from contextlib import contextmanager
from urllib.request import ProxyHandler, Request, build_opener

from swarm.child import tethered
from tests.support import require_programs

_FLAGS = [
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-dev-shm-usage",
    "--disable-sync",
    "--no-first-run",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]


def fetch(url, body=None, method=None):
    data = None if body is None else json.dumps(body).encode()
    with build_opener(ProxyHandler({})).open(Request(url, data, method=method), timeout=120) as response:
        return response.read().decode()


class Browser:
    def __init__(self, session_url):
        self._url = session_url

    def call(self, path, body=None):
        return json.loads(fetch(f"{self._url}/{path}", body))["value"]

    def evaluate(self, expression, *arguments):
        return self.call("execute/sync", {"script": f"return {expression}", "args": arguments})

    def texts(self, selector):
        return self.evaluate("[...document.querySelectorAll(arguments[0])].map(e => e.textContent)", selector)


@contextmanager
def open_browser(profile):
    require_programs("chromium", "chromedriver")
    argv = tethered([shutil.which("chromedriver"), "--port=0"], signal.SIGKILL)
    with subprocess.Popen(argv, stdout=subprocess.PIPE, text=True) as driver:
        try:
            port = next(found[1] for line in driver.stdout if (found := re.search(r"successfully on port (\d+)", line)))
            flags = [*_FLAGS, f"--user-data-dir={profile}", *(["--no-sandbox"] if os.geteuid() == 0 else [])]
            wanted = {"goog:chromeOptions": {"binary": shutil.which("chromium"), "args": flags}}
            wanted["goog:loggingPrefs"] = {"browser": "ALL"}
            sessions = f"http://127.0.0.1:{port}/session"
            session = json.loads(fetch(sessions, {"capabilities": {"alwaysMatch": wanted}}))["value"]["sessionId"]
            try:
                yield Browser(f"{sessions}/{session}")
            finally:
                fetch(f"{sessions}/{session}", method="DELETE")
        finally:
            os.killpg(driver.pid, signal.SIGKILL)
