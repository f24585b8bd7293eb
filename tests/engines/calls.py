"""Plain HTTP calls to an engine, and waiting for it."""

import json
import time
import urllib.error
import urllib.request
from dataclasses import dataclass

from lab.workload import metrics

PATIENCE = 90  # seconds; only a hang takes so long
_OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}))


@dataclass
class Reply:
    status: int
    text: str

    @property
    def json(self):
        return json.loads(self.text)

    @property
    def cached(self):
        return (self.json["usage"].get("prompt_tokens_details") or {}).get("cached_tokens", 0)

    def refused(self, reason):
        return self.status == 400 and reason.message in self.text


def call(url, body=None, timeout=PATIENCE, key=None, headers=None):
    data = None if body is None else json.dumps(body).encode()
    headers = {"Content-Type": "application/json", **(headers or {})}
    headers |= {"Authorization": f"Bearer {key}"} if key else {}
    try:
        with _OPENER.open(urllib.request.Request(url, data, headers), timeout=timeout) as response:
            return Reply(response.status, response.read().decode())
    except urllib.error.HTTPError as error:
        with error:
            return Reply(error.code, error.read().decode())


def until(condition, what, seconds=PATIENCE):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"waited in vain for {what}"
        time.sleep(0.05)
    return result


def figure(url, name):
    """The sum of a node's samples whose name and labels begin so."""
    found = [value for key, value in metrics(url).items() if key.startswith(name)]
    assert found, f"the node has no metric {name}"
    return sum(found)
