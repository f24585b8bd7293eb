"""Drives SGLang for the guard's tests. It plays the router, to choose ids and the prefill node."""

import json
import random
import uuid
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

import pytest

from lab import plugins
from lab.faults.mailbox import Mailbox
from lab.loopback import HOST
from tests.engines.calls import PATIENCE, Reply, call, figure

TINY = "tiny-llama"
TOKEN_IDS = range(20, 256)  # ordinary tokens, in the tiny models and in SmolLM2


def rigged(layout, version=None, guard=None, settings=None, env=None, **options):
    """A fixture that runs a layout with the faults for a class, by default on its `version`.

    Unless told otherwise it serves the tiny Llama, with the forked start.
    """
    options = {"model": TINY, "fork": True, **options}

    @pytest.fixture(scope="class")
    @classmethod
    def rig(cls, tmp_path_factory):
        folder, logs = tmp_path_factory.mktemp("mailbox"), tmp_path_factory.mktemp("logs")
        variables = {**plugins.environment(guard, folder, **settings or {}), **(env or {})}
        # The threads outlast the nodes, whose end is what frees a request that hangs.
        with (
            ThreadPoolExecutor(32) as threads,
            layout(version or cls.version, env=variables, logs=logs, **options) as cluster,
        ):
            yield Rig(cluster, Mailbox(folder), threads)

    return rig


def new_id(prefix=""):
    return f"{prefix}{uuid.uuid4().hex[:12]}-watched"


def assert_refused(reply, reason):
    assert reply.status in range(400, 500), reply
    assert reason.message in reply.text


@dataclass
class Sent:
    rid: str
    halves: dict[str, Future]
    """By node. The last one decodes."""

    @property
    def reply(self):
        return [half.result() for half in self.halves.values()][-1]


class Rig:
    def __init__(self, cluster, mailbox, threads):
        self.cluster, self.mailbox, self._threads = cluster, mailbox, threads
        self.decoder = "decode" if "decode" in cluster.nodes else "engine"
        self._bootstrap = {
            name: json.loads(self.call(name, "/server_info").text)["disaggregation_bootstrap_port"]
            for name in cluster.nodes
            if name.startswith("prefill")
        }

    def call(self, node, path, body=None):
        try:
            return call(self.cluster.nodes[node] + path, body)
        except OSError as error:  # some tests kill a node
            return Reply(0, repr(error))

    def send(self, prompt=24, new=4, *, rid=None, prefill="prefill", **fields):
        """Start a request of so many tokens, which shares no prefix with any other."""
        rid = rid or new_id()
        words = random.Random(rid)
        body = {
            "rid": rid,
            "input_ids": [words.choice(TOKEN_IDS) for _ in range(prompt)],
            "cache_salt": rid,
            "sampling_params": {"max_new_tokens": new, "temperature": 0, "ignore_eos": True},
        }
        nodes = [self.decoder]
        if prefill in self._bootstrap:
            nodes.insert(0, prefill)
            body["bootstrap_host"], body["bootstrap_port"] = HOST, self._bootstrap[prefill]
            body["bootstrap_room"] = words.getrandbits(62)
        body |= fields
        return Sent(rid, {n: self._threads.submit(self.call, n, "/generate", body) for n in nodes})

    def send_delayed(self, prompt, fault="delay", **options):
        """Start a request, and return once the write that `fault` orders is waiting to land."""
        self.mailbox.put(fault, lands=True)
        sent = self.send(prompt, **options)
        self.mailbox.wait("delayed")
        return sent

    def land(self):
        self.mailbox.put("resume")
        assert self.mailbox.wait("landed")["status"] == 0

    def send_harmed(self, fault, prompt, new, *, kind="kv", slow=False, **fields):
        """Start a request that suffers `fault` after its first decode step."""
        rid = new_id()
        self.mailbox.put(f"{fault}-{rid}", kind=kind)
        if slow:
            self.mailbox.put(f"slow-{rid}")
        return self.send(prompt, new, rid=rid, **fields)

    def abort(self, sent):
        for node in reversed(sent.halves):
            self.call(node, "/abort_request", {"rid": sent.rid})
        sent.halves[self.decoder].result()

    def seen(self, sent):
        """The witness's last word on a request, or None if it never decoded."""
        sent.halves[self.decoder].result()
        return self.mailbox.take(f"seen-{sent.rid}")

    def reservation(self, sent, seconds=PATIENCE):
        try:
            return self.mailbox.wait(f"reserved-{sent.rid}", seconds)
        except TimeoutError:
            return None

    def assert_serves(self, **options):
        sent = self.send(**options)
        assert sent.reply.status == 200, sent.reply
        seen = self.seen(sent)
        assert (seen["wrong"], seen["changed"], seen["shared_with"]) == (0, 0, [])
        assert (seen["wrong_in"], seen["changed_in"]) == ([], [])

    def figure(self, name, node=None):
        return figure(self.cluster.nodes[node or self.decoder], f"kvfence_guard_{name}")

    def violations(self, reason):
        return self.figure(f'violations_total{{reason="{reason}"}}')

    def rejections(self, reason):
        return self.figure(f'rejections_total{{reason="{reason}"}}')

    def requests(self, outcome, node=None):
        return self.figure(f'requests_total{{outcome="{outcome}"}}', node)

    def log(self, node):
        return (self.cluster.logs / f"{node}.log").read_text()
