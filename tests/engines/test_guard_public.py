"""Public prefixes on real SGLang and vLLM, judged by the cached tokens that each reply reports."""

import json
import random
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import pytest

from lab import LabError, plugins, sglang, vllm
from lab.deployment import Deployment
from lab.tiny import tokenizer
from lab.workload import WORDS
from tests.engines.calls import call, figure, until
from tests.engines.vllm_rig import CHAT, COMPLETIONS, words

pytestmark = pytest.mark.engine

NEWEST, TINY = "1.0.1", "tiny-llama"
TEXT, SYSTEM = words("public", 150), words("system", 100).strip()
LEAD = random.Random(0).choices(WORDS[5:], k=150)  # a token each
TOKENS = [tokenizer.TOKENS.index(f"\u0120{word}") for word in LEAD]
TOOLS = [
    {
        "type": "function",
        "function": {"name": "find", "description": words("tool", 40), "parameters": {}},
    }
]
DESK = {"messages": [{"role": "system", "content": SYSTEM}], "tools": TOOLS}
PREFIXES = [
    {"text": TEXT},
    {"name": "ids", "token_ids": TOKENS},
    {"name": "desk", **DESK},
    {"name": "unused", "messages": [{"role": "system", "content": words("unused", 100)}]},
]
# Unlike the model's own, it writes the tools, and shows whether a content came as a list of parts.
TEMPLATE = (
    "{{ greeting }}{% if tools %}Tools: {{ tools | tojson }}\n{% endif %}"
    "{% for message in messages %}[{{ message.role }}]"
    "{% if message['content'] is string %}{{ message['content'] }}{% else %}"
    "{% for part in message['content'] %}(part){{ part['text'] }}{% endfor %}{% endif %}\n"
    "{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% endif %}"
)
KWARGS = '--default-chat-template-kwargs={"greeting": "Good day. "}'


@dataclass
class Served:
    deployment: Deployment
    node: str  # the one that computes prompts

    def post(self, path, salt, **body):
        body |= {"model": self.deployment.model, "temperature": 0, "ignore_eos": True}
        reply = call(self.deployment.url + path, {"max_tokens": 3, "cache_salt": salt} | body)
        assert reply.status == 200, reply
        return reply

    def cached(self, tokens, *salts):
        prompt = "".join(f" {word}" for word in tokens)  # a router takes only text
        return [self.post(COMPLETIONS, salt, prompt=prompt).cached for salt in salts]

    def figure(self, name):
        return figure(self.deployment.nodes[self.node], f"kvfence_guard_{name}")

    def hits(self, label):
        return self.figure(f'public_prefix_hits_total{{prefix="{label}"}}')

    @property
    def log(self):
        return (self.deployment.logs / f"{self.node}.log").read_text()


def declared(folder, prefixes=PREFIXES):
    (path := folder / "public.json").write_text(json.dumps({"version": 2, "prefixes": prefixes}))
    return plugins.environment("enforce", public_prefixes=path)


def serving(layout, version, *flags, template=False, model=TINY, **options):
    @pytest.fixture(scope="class")
    @classmethod
    def served(cls, tmp_path_factory):
        folder, given = tmp_path_factory.mktemp("public"), list(flags)
        if template:
            (folder / "chat.jinja").write_text(TEMPLATE)
            given.append(f"--chat-template={folder / 'chat.jinja'}")
        with layout(
            version,
            model=model,
            fork=True,
            flags=given,
            env=declared(folder),
            logs=folder,
            **options,
        ) as deployment:
            found = Served(deployment, "prefill" if "prefill" in deployment.nodes else "engine")
            until(lambda: "as the server renders it" in found.log, "the server's rendering")
            yield found

    return served


class Sharing:
    """`page` is in tokens, and `ahead` is how many tokens a draft model reads past a page."""

    page, ahead = 1, 0

    def whole(self, tokens):
        return (tokens - self.ahead) // self.page * self.page

    def test_salts_share_a_prefix_and_nothing_after_it(self, served):
        prompt = LEAD + ["of"] * 70
        first, *others, again = served.cached(prompt, "a", "b", None, "c", "a")
        assert (first, others) == (0, [self.whole(150)] * 3)
        assert again >= self.whole(219)
        assert (served.hits("ids"), served.hits("unused")) == (5, 0)

    def test_a_prompt_that_leaves_the_prefix_shares_only_so_far(self, served):
        served.cached(LEAD + ["and"] * 9, "a")
        hits = served.hits("ids")
        assert served.cached(LEAD[:70] + ["of"] * 140, "d", "e") == [self.whole(70)] * 2
        assert served.hits("ids") == hits

    def test_what_is_not_declared_is_not_shared(self, served):
        assert served.cached(["to"] * 140, "a", "b", None) == [0, 0, 0]

    def test_replies_are_those_of_a_cold_cache(self, served):
        replies = [served.post(COMPLETIONS, salt, prompt=TEXT + " the end") for salt in "ab"]
        assert replies[1].cached - replies[0].cached == self.whole(150)
        assert len({reply.json["choices"][0]["text"] for reply in replies}) == 1

    def test_a_crowd_that_fills_the_pool_raises_no_false_alarm(self, served):
        def send(number):
            kept = random.Random(number).choice([150, 150, 100, 3])
            return served.cached(LEAD[:kept] + ["in"] * 90, f"crowd-{number}")[0], kept

        with ThreadPoolExecutor(8) as threads:
            found = list(threads.map(send, range(32)))
        assert all(cached <= max(0, self.whole(kept)) for cached, kept in found)
        assert any(cached for cached, _ in found)
        nodes = served.deployment.nodes.values()
        assert not any(figure(url, "kvfence_guard_violations_total") for url in nodes)


class Chats:
    """`least` is how many tokens the template must have written for the declared chat."""

    least, tool_choice = 240, "auto"

    def test_a_chat_with_tools_is_shared_up_to_where_chats_can_differ(self, served):
        def chat(salt, *turns):
            body = DESK | {"messages": [*DESK["messages"], *turns], "tool_choice": self.tool_choice}
            return served.post(CHAT, salt, **body)

        question = {"role": "user", "content": words("question", 80)}
        greeting = {"role": "assistant", "content": "Hello"}
        chat("a", question)
        # The same salt shows where the server's own prompts for two continuations part.
        common = chat("a", greeting, question).cached
        assert common >= self.least
        assert [chat(salt, question).cached for salt in "bc"] == [common, common]
        assert (served.hits("desk"), served.hits("unused")) == (4, 0)
        assert SYSTEM[:40] not in served.log


class Audited:
    def test_the_audit_passes(self, served, kvfence_audit):
        routes = "--route", "chat", "--route", "completions"
        status, report = kvfence_audit(
            served.deployment.url, "--salted", "--probe", "prefix-sharing", *routes
        )
        assert (status, [each["verdict"] for each in report["findings"]]) == (0, ["pass"] * 2)


SMALL = "--chunked-prefill-size=64", "--schedule-policy=lpm"


class TestSglang(Sharing, Chats):
    served = serving(sglang.single, NEWEST, *SMALL, KWARGS, template=True, pool=2048)

    def test_a_callers_extra_key_is_not_public(self, served):
        fields = {"prompt": TOKENS, "extra_key": "x"}
        assert [served.post(COMPLETIONS, salt, **fields).cached for salt in "ab"] == [0, 0]


class TestSglangOwnTemplate(Chats, Audited):
    """Every chat begins with some of this template's tokens, so all share those."""

    least = 100
    served = serving(sglang.single, NEWEST)


class TestSglangNamedTemplate(Sharing, Chats):
    page, least = 16, 96
    served = serving(
        sglang.single, "0.5.23", *SMALL, "--page-size=16", "--chat-template=vicuna_v1.1", pool=2048
    )


class TestSglangOldest(Sharing, Chats):
    served = serving(sglang.single, "0.5.19", *SMALL, template=True, pool=2048)


class TestSglangEagle(Sharing):
    ahead = 1
    served = serving(sglang.single, NEWEST, *SMALL, modes=["eagle"], pool=2048)


class TestSglangPair(Sharing):
    page = 16
    served = serving(sglang.pair, NEWEST, "--page-size=16", prefill_pool=2048)

    def test_decode_shows_no_hits_that_would_stay_at_zero(self, served):
        assert "public_prefix" not in call(served.deployment.nodes["decode"] + "/metrics").text


class TestSglangHostTierAndRanks(Sharing, Chats):
    least = 100
    served = serving(sglang.single, NEWEST, modes=["hicache", "tp2"], pool=1024, context=1024)


class TestSglangStagesAndTokenizerWorkers(Chats):
    """Each worker tells every stage how it renders the chat."""

    least = 100
    served = serving(sglang.single, NEWEST, modes=["pp2", "tokenizers2"])


class Hybrid:
    """A window or a state is kept only at some places, so a hit may come late or be short."""

    def test_salts_share_a_prefix_and_nothing_after_it(self, served):
        found = served.cached(LEAD + ["of"] * 140, *"abcd")
        print(f"\ncached: {found}")
        assert found[0] == 0
        assert 128 <= found[-1] == max(found) <= 150
        assert served.figure("violations_total") == 0


class TestSglangWindows(Hybrid):
    served = serving(sglang.single, NEWEST, model="tiny-gemma3")


class TestSglangRecurrentState(Hybrid):
    served = serving(sglang.single, NEWEST, "--chunked-prefill-size=64", model="tiny-qwen3-next")


def test_sglang_does_not_start_with_a_storage_tier(tmp_path):
    options = {"modes": ["hicache"], "flags": ["--hicache-storage-backend=file"], "logs": tmp_path}
    with (
        pytest.raises(LabError),
        sglang.single(NEWEST, model=TINY, fork=True, env=declared(tmp_path), **options),
    ):
        pass
    assert "not covered with --hicache-storage-backend" in (tmp_path / "engine.log").read_text()


class TestVllm(Sharing, Chats, Audited):
    page, tool_choice = 32, "none"
    served = serving(
        vllm.single,
        "0.33.0",
        *("--block-size=32", "--num-gpu-blocks-override=70", KWARGS),
        template=True,
    )
