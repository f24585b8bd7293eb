"""The tables have a rule for every field of the installed SDKs."""

from typing import Literal, TypedDict

import pytest

from tests.clients.request_models import compare, unclassified


@pytest.mark.parametrize("sdk", ["openai", "anthropic"])
def test_every_field_has_a_rule(sdk):
    assert unclassified(sdk) == []


def test_a_new_field_type_or_value_is_named():
    class Part(TypedDict):
        type: Literal["hologram"]

    class Message(TypedDict):
        role: Literal["user", "narrator"]
        content: str | list[Part]
        mood: str

    class Request(TypedDict):
        messages: list[Message]
        priority: int

    assert sorted(compare(Request, "chat", set())) == [
        "chat_message.mood",
        "chat_message.role: the value 'narrator'",
        "chat_part: the type 'hologram'",
    ]
