"""What the tests of the guard on vLLM share."""

import json
import random
import time
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass

from lab import model, plugins
from lab.faults.mailbox import Mailbox
from lab.workload import WORDS, metrics

VERSION = "0.33.0"
BLOCK, POOL = 32, 20  # tokens, and blocks: sixteen requests at once do not fit
SMALL = (
    f"--block-size={BLOCK}",
    f"--num-gpu-blocks-override={POOL}",
    "--max-num-batched-tokens=128",
)
COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"


@dataclass
class Answer:
    status: int
    text: str

    @property
    def json(self):
        return json.loads(self.text)

    @property
    def cached(self):
        return (self.json["usage"].get("prompt_tokens_details") or {}).get("cached_tokens", 0)

    @property
    def reply(self):
        choice = self.json["choices"][0]
        return choice["text"], choice["logprobs"]["token_logprobs"]

    def refused(self, reason):
        return self.status == 400 and reason.message in self.text


@dataclass
class Lab:
    url: str
    nodes: dict
    logs: object
    mailbox: Mailbox

    def log(self, node):
        return (self.logs / f"{node}.log").read_text()

    def figure(self, node, name):
        """The sum of the samples whose name and labels begin so."""
        found = [v for key, v in metrics(self.nodes[node]).items() if key.startswith(name)]
        assert found, f"no metric {name}"
        return sum(found)

    def guard(self, node, name):
        return self.figure(node, f"kvfence_guard_{name}")


@contextmanager
def started(layout, folders, guard, *, flags=(), env=None, **settings):
    mailbox = folders.mktemp("faults")
    variables = plugins.environment(guard, faults=mailbox, **settings)
    variables |= {"VLLM_SERVER_DEV_MODE": "1", **(env or {})}
    logs = folders.mktemp("logs")
    with layout(VERSION, context=512, flags=[*SMALL, *flags], env=variables, logs=logs) as engine:
        yield Lab(engine.url, engine.nodes, engine.logs, Mailbox(mailbox))


def send(url, path, body=None, timeout=60):
    data = None if body is None else json.dumps(body).encode()
    request = urllib.request.Request(url + path, data, {"Content-Type": "application/json"})
    try:
        with urllib.request.urlopen(request, timeout=timeout) as response:
            return Answer(response.status, response.read().decode())
    except urllib.error.HTTPError as error:
        with error:
            return Answer(error.code, error.read().decode())


def complete(url, prompt, salt, tokens=4, timeout=60, **more):
    body = {"model": model.NAME, "prompt": prompt, "max_tokens": tokens, "cache_salt": salt}
    body |= {"temperature": 0, "ignore_eos": True, "logprobs": 0, **more}
    return send(url, COMPLETIONS, body, timeout)


def words(seed, count):
    """A prompt of `count` tokens."""
    return "".join(f" {word}" for word in random.Random(seed).choices(WORDS, k=count))


def eventually(condition, seconds=20):
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.05)
    return True


def use_after_free(lab):
    """A decoding request's first block is freed, and another tenant's request comes."""
    lab.mailbox.put("free")
    with ThreadPoolExecutor() as pool:
        victim = pool.submit(complete, lab.url, words("victim", 40), "victim", 40)
        lab.mailbox.wait("freed")
        other = complete(lab.url, words("other", 40), "other")
        return victim.result(), other, lab.mailbox.take("reused") is not None


def changed_while_decoding(lab, salt, **more):
    """A byte changes early in a reply of 60 tokens. Then the same prompt comes again."""
    lab.mailbox.put("change")
    prompt = words("changed", 40)
    answer = complete(lab.url, prompt, salt, 60, **more)
    change = lab.mailbox.wait("changed")
    assert change["differs"]
    return answer, change, complete(lab.url, prompt, salt)


def written_blocks(url):
    answer = send(url, "/collective_rpc", {"method": "lab_written_blocks"})
    return answer.json["results"][0]["blocks"]


def hook_share(lab, node):
    hooks, steps = (lab.guard(node, f"{name}_seconds_total") for name in ("hook", "step"))
    return f"{node}: hooks {hooks:.3f} s of {steps:.1f} s in steps, {hooks / steps:.2%}"
