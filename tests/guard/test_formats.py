"""The files that users keep for the guard, as the first release read them."""

from pathlib import Path

from kvfence.guard.public.declarations import labels, read_declarations

FORMATS = Path(__file__).parent.parent / "fixtures/formats"


def test_public_prefixes_of_version_1():
    assert read_declarations(FORMATS / "public-prefixes-1.json") == [
        {"messages": [{"role": "system", "content": "You are the help desk of a café."}]},
        {"text": "Translate into French:\n"},
        {"token_ids": [1, 9690, 198]},
    ]


def test_public_prefixes_of_version_2():
    chat, text, ids = declarations = read_declarations(FORMATS / "public-prefixes-2.json")
    assert labels(declarations) == ["help-desk", "2", "ids.v2"]
    assert chat["messages"][0]["content"] == [{"type": "text", "text": "You help a café."}]
    assert chat["tools"] == [{"type": "function", "function": {"name": "find_order"}}]
    assert chat["chat_template_kwargs"] == {"enable_thinking": False}
    assert (text, ids["token_ids"]) == ({"text": "Translate into French:\n"}, [1, 9690, 198])
