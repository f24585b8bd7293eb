"""What the tests of the guard on vLLM share."""

import os
import random
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

from lab import plugins
from lab.faults.mailbox import Mailbox
from lab.workload import WORDS
from tests.engines.calls import call, figure, until

VERSION = os.environ.get("KVFENCE_ENGINE_VLLM", "0.33.0")
BLOCK, POOL = 32, 20  # tokens, and blocks: sixteen requests at once do not fit
SMALL = (
    f"--block-size={BLOCK}",
    f"--num-gpu-blocks-override={POOL}",
    "--max-num-batched-tokens=128",
)
NEED_MORE_BLOCKS = ("tiny-gemma3", "tiny-nemotron-h", "tiny-mla")  # two groups, or blocks of 16
OF_THE_LAYOUT = {"model", "v2", "fork", "context", "prefill_flags", "decode_flags"}
COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"


@dataclass
class Rig:
    url: str
    nodes: dict
    logs: object
    mailbox: Mailbox
    model: str

    def log(self, node):
        return (self.logs / f"{node}.log").read_text()

    def figure(self, node, name):
        return figure(self.nodes[node], name)

    def in_use(self, node):
        return self.figure(node, "vllm:kv_cache_usage_perc")

    def wait_empty(self, node, seconds=20):
        until(lambda: self.in_use(node) == 0, f"{node} to free every block", seconds)

    def guard(self, node, name):
        return self.figure(node, f"kvfence_guard_{name}")


@contextmanager
def started(layout, folders, guard, *, version=VERSION, flags=(), env=None, **settings):
    """Each of `settings` goes to the layout if it is in `OF_THE_LAYOUT`, and else to the guard."""
    options = {"context": 512} | {key: settings.pop(key) for key in OF_THE_LAYOUT & set(settings)}
    mailbox = folders.mktemp("faults")
    pool = [f"--num-gpu-blocks-override={2 * POOL}"] * (options.get("model") in NEED_MORE_BLOCKS)
    flags = [*SMALL, *pool, *flags]
    variables = plugins.environment(guard, faults=mailbox, **settings)
    variables |= {"VLLM_SERVER_DEV_MODE": "1", **(env or {})}
    logs = folders.mktemp("logs")
    with layout(version, flags=flags, env=variables, logs=logs, **options) as engine:
        yield Rig(engine.url, engine.nodes, engine.logs, Mailbox(mailbox), engine.model)


tiny = partial(started, model="tiny-llama", fork=True)


def complete(url, prompt, salt, tokens=4, timeout=60, **more):
    """It names no model, so vLLM takes the one that it serves."""
    body = {"prompt": prompt, "max_tokens": tokens, "cache_salt": salt}
    body |= {"temperature": 0, "ignore_eos": True, "logprobs": 0, **more}
    return call(url + COMPLETIONS, body, timeout)


def words(seed, count):
    """A prompt of `count` tokens."""
    return "".join(f" {word}" for word in random.Random(seed).choices(WORDS, k=count))


def generated(answer):
    """A completion's text and the log probability of each of its tokens."""
    choice = answer.json["choices"][0]
    return choice["text"], choice["logprobs"]["token_logprobs"]


def use_after_free(rig, group=0):
    """A decoding request's block in the group is freed, and another tenant's request comes."""
    rig.mailbox.put("free", group=group)
    with ThreadPoolExecutor() as pool:
        victim = pool.submit(complete, rig.url, words("victim", 40), "victim", 40)
        rig.mailbox.wait("freed")
        other = complete(rig.url, words("other", 40), "other")
        return victim.result(), other, rig.mailbox.take("reused") is not None


def changed_while_decoding(rig, salt, **more):
    """A byte changes early in a reply of 60 tokens. Then the same prompt comes again."""
    rig.mailbox.put("change")
    prompt = words("changed", 40)
    answer = complete(rig.url, prompt, salt, 60, **more)
    change = rig.mailbox.wait("changed")
    assert change["differs"]
    return answer, change, complete(rig.url, prompt, salt)


def written_blocks(url):
    answer = call(url + "/collective_rpc", {"method": "lab_written_blocks"})
    return answer.json["results"][0]["blocks"]


def hook_share(rig, node):
    hooks, steps = (rig.guard(node, f"{name}_seconds_total") for name in ("hook", "step"))
    return f"{node}: hooks {hooks:.3f} s of {steps:.1f} s in steps, {hooks / steps:.2%}"
