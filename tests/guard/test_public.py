"""Public prefixes, as far as they need no engine."""

import asyncio
import json
import random
from types import SimpleNamespace

import pytest

from kvfence.guard import counters
from kvfence.guard.errors import GuardError
from kvfence.guard.metrics import exposition
from kvfence.guard.monitor import Monitor
from kvfence.guard.public import rendering
from kvfence.guard.public.declarations import read_declarations
from kvfence.guard.public.declared import Declared
from kvfence.guard.public.matching import PublicPrefixes
from kvfence.guard.settings import Mode, Settings

SYSTEM = {"role": "system", "content": "Be brief"}


def document(*prefixes, version=2):
    return json.dumps({"version": version, "prefixes": prefixes}).encode()


@pytest.fixture
def path(tmp_path):
    return tmp_path / "public.json"


class TestFile:
    def test_a_bom_and_crlf(self, path):
        path.write_bytes('\ufeff{"version": 1,\r\n"prefixes": [{"text": "é\\n"}]}\r\n'.encode())
        assert read_declarations(path) == [{"text": "é\n"}]

    def test_tools_alone_and_a_call_with_no_content(self, path):
        call = {"role": "assistant", "tool_calls": [{"id": "1"}]}
        path.write_bytes(document({"messages": [], "tools": [{}]}, {"messages": [call]}))
        assert len(read_declarations(path)) == 2

    @pytest.mark.parametrize(
        ("content", "cause"),
        [
            (None, "cannot read"),
            (b"", "not JSON at line 1"),
            (b'{"version": "\xff"}', "UTF-8"),
            (b"[" * 100_000, "not JSON"),
            (b'{"prefixes": []}', "only"),
            (document(version=3), "must be 1 or 2"),
            (b'{"version": 1, "prefixes": {}}', "must be a list"),
            (document({"txt": "a"}), "prefix 1 must be"),
            (document({"text": "a", "token_ids": [1]}), "with one of"),
            (b'{"version": 1, "prefixes": [{"text": "a", "text": "b"}]}', "twice"),
            (document({"text": "a"}, {"text": ""}), "prefix 2: text"),
            (document({"token_ids": [True]}), "whole numbers"),
            (document({"messages": []}), "not empty"),
            (document({"messages": [{"role": "x"}]}), "content"),
            (
                document({"messages": [{"role": "x", "content": [{"type": "image_url"}]}]}),
                "text as",
            ),
            (document({"messages": [SYSTEM], "tools": [{}]}, version=1), 'needs "version": 2'),
            (document({"messages": [SYSTEM], "tool": []}), "unknown field, 'tool'"),
            (document({"messages": [SYSTEM], "tools": ["a"]}), "list of objects"),
            (document({"text": "a", "tools": [{}]}), "only with messages"),
            (document({"text": "a", "name": 'a"} 1\n'}), "name must be"),
            (document({"text": "a", "name": "2"}, {"text": "b"}), "name must be"),
            (document({"text": "a", "name": "a"}, {"text": "b", "name": "a"}), "the same name"),
        ],
        ids=lambda value: value if isinstance(value, str) else "",
    )
    def test_a_bad_file_names_the_cause(self, path, content, cause):
        if content is not None:
            path.write_bytes(content)
        with pytest.raises(GuardError, match=f"KVFENCE_GUARD_PUBLIC_PREFIXES: .*{cause}"):
            read_declarations(path)


class TestMatching:
    @pytest.mark.parametrize(
        ("prompt", "pages", "hits"),
        [
            ([1, 2, 3, 4, 5, 6], 2, [0]),
            ([1, 2, 3], 1, []),
            ([1, 2, 7, 8], 2, [1]),
            ([1, 2, 7, 9], 1, [1]),
            ([9, 9], 0, []),
            ([], 0, []),
        ],
    )
    def test_only_whole_leading_pages_are_public(self, prompt, pages, hits):
        prefixes = PublicPrefixes([[1, 2, 3, 4, 5], [1, 2, 7, 8], [9], [1 << 70]], 2)
        assert (prefixes.pages, prefixes.leading_pages(prompt)) == (3, pages)
        assert prefixes.hits(prompt) == hits

    def test_it_agrees_with_comparing_each_prefix(self):
        chance = random.Random(0)

        def tokens():
            return chance.choices([0, 1, 256], k=chance.randrange(9))

        for _ in range(500):
            page, ahead = chance.randint(1, 3), chance.randrange(3)
            declared, prompt = [tokens() for _ in range(chance.randrange(12))], tokens()
            public = {
                tuple(each[: end + ahead])
                for each in declared
                for end in range(page, len(each) - ahead + 1, page)
            }
            prefixes = PublicPrefixes(declared, page, ahead)
            assert prefixes.pages == len(public)
            leading = sum(tuple(prompt[: len(each)]) == each for each in public)
            assert prefixes.leading_pages(prompt) == leading


def plain(request):
    turns = "".join(f"<{each['role']}>{each['content']}." for each in request["messages"])
    return f"{request.get('tools', '')}{turns}<assistant>"


def merges_the_system_prompt(request):
    system, first, *_ = request["messages"]
    if first["role"] != "user":
        raise ValueError("roles must alternate")
    return f"<user>{system['content']}: {first['content']}"


def moves_it_to_the_last_turn(request):
    system, *turns, last = (each["content"] for each in request["messages"])
    return f"[{'.'.join([*turns, system, last])}"


def served(template):
    async def render(request):
        return list(template(request).encode())

    return render


class TestRendering:
    @pytest.mark.parametrize(
        ("template", "declared", "text"),
        [
            (plain, {"messages": [SYSTEM]}, "<system>Be brief.<"),
            (plain, {"messages": [SYSTEM], "tools": [{}]}, "[{}]<system>Be brief.<"),
            (merges_the_system_prompt, {"messages": [SYSTEM]}, "<user>Be brief: "),
            (moves_it_to_the_last_turn, {"messages": [SYSTEM]}, "["),
        ],
    )
    def test_a_chat_is_what_every_continuation_begins_with(self, template, declared, text):
        chats = asyncio.run(rendering.by_server([{"text": "a"}, declared], served(template)))
        assert chats == {1: list(text.encode())}

    def test_a_chat_that_the_server_rejects_is_named_and_not_quoted(self):
        def rejects(request):
            raise ValueError(request)

        with pytest.raises(GuardError, match=r"cannot render prefix desk \(ValueError\)") as error:
            asyncio.run(
                rendering.by_server([{"name": "desk", "messages": [SYSTEM]}], served(rejects))
            )
        assert "brief" not in str(error.value)

    def test_with_no_server_the_tokenizer_renders(self, capsys):
        tokenizer = SimpleNamespace(
            encode=lambda text, add_special_tokens: [1] * add_special_tokens + list(text.encode()),
            apply_chat_template=lambda messages, **_: plain({"messages": messages}),
        )
        declarations = [{"text": "a"}, {"messages": [SYSTEM]}]
        assert rendering.by_tokenizer(declarations, tokenizer) == [
            [1, 97],
            list(b"<system>Be brief.<"),
        ]
        assert rendering.by_tokenizer(declarations[1:], None) == [[]]
        assert "prefix 1 needs a server" in capsys.readouterr().err
        with pytest.raises(GuardError, match="give prefix 1 as token_ids"):
            rendering.by_tokenizer(declarations, None)

    def test_a_template_that_writes_the_date_is_rendered_again(self, path, monkeypatch):
        path.write_bytes(document({"messages": [SYSTEM]}))
        days, sent = iter("aaab"), []
        monitor = Monitor(Settings(Mode.OBSERVE, public_prefixes=path))
        clock = SimpleNamespace(day="")

        def today():
            clock.day = next(days, "b")
            return clock.day

        async def send(chats):
            sent.append(bytes(chats[0][:2]))
            monitor.broken = len(sent) == 2

        async def serve():
            render = served(lambda request: clock.day + plain(request))
            await asyncio.wait_for(await rendering.declare_chats(monitor, render, send), 5)

        monkeypatch.setattr(rendering, "_today", today)
        monkeypatch.setattr(rendering, "_CLOCK_SECONDS", 0)
        asyncio.run(serve())
        assert sent == [b"a<", b"b<"]


class TestHits:
    def declared(self, path, mode):
        path.write_bytes(
            document({"token_ids": [1, 2, 3, 4, 5]}, {"name": "desk", "messages": [SYSTEM]})
        )
        return Declared(Monitor(Settings(mode)), path, None, 2, 0)

    def hits(self):
        lines = exposition(Mode.ENFORCE, counters.totals()).splitlines()
        name = "kvfence_guard_public_prefix_hits_total"
        return [line.removeprefix(name) for line in lines if line.startswith(name)]

    def test_they_start_at_zero_and_add_up_over_processes(self, path):
        assert self.hits() == []
        first, second = (self.declared(path, Mode.ENFORCE) for _ in range(2))
        assert self.hits() == ['{prefix="1"} 0.0', '{prefix="desk"} 0.0']
        for _ in range(10):
            assert [each.public_pages([1, 2, 3, 4, 9]) for each in (first, second)] == [2, 2]
        assert first.public_pages([1, 2, 9, 9]) == 1
        second.replace({1: [7, 7, 7]})
        assert (first.public_pages([7, 7]), second.public_pages([7, 7])) == (0, 1)
        assert self.hits() == ['{prefix="1"} 20.0', '{prefix="desk"} 1.0']

    def test_observing_counts_them_and_shares_nothing(self, path):
        assert self.declared(path, Mode.OBSERVE).public_pages([1, 2, 3, 4]) == 0
        assert self.hits()[0] == '{prefix="1"} 1.0'
