"""Talking to the page as a browser would, over a real connection."""

import http.client
import re
import urllib.parse
from pathlib import Path
from typing import NamedTuple

from helpers import wait_until

APP_OPTIONS = ("--port", "0", "--no-browser", "--workspace", "work", "--device", "cpu", "train.num_workers=0")


class Answer(NamedTuple):
    status: int
    text: str
    location: str | None


class Client:
    def __init__(self, port, token):
        self.port = port
        self.address = f"http://127.0.0.1:{port}/?token={token}"
        self.headers = {"Cookie": f"dinov2_win_{port}={token}", "Origin": f"http://127.0.0.1:{port}"}

    @classmethod
    def of(cls, log):
        """Wait for a server to print its address."""
        return cls(
            *wait_until(lambda: re.search(r"127\.0\.0\.1:(\d+)/\?token=(\S+)\s", Path(log).read_text())).groups()
        )

    def send(self, method, target, body=None, headers=None):
        """A header whose value is None is left out."""
        connection = http.client.HTTPConnection("127.0.0.1", int(self.port), timeout=60)
        sent = self.headers | {"Content-Type": "application/x-www-form-urlencoded"} | (headers or {})
        connection.request(method, target, body, {name: value for name, value in sent.items() if value is not None})
        response = connection.getresponse()
        answer = Answer(response.status, response.read().decode(errors="replace"), response.getheader("Location"))
        connection.close()
        return answer

    def get(self, target, **query):
        return self.send("GET", f"{target}?{urllib.parse.urlencode(query)}" if query else target)

    def post(self, target, **form):
        return self.send("POST", target, urllib.parse.urlencode(form, doseq=True))
