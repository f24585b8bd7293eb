"""The files that users keep for the guard, as the first release read them."""

from pathlib import Path

from kvfence.guard.vllm.prefixes import read_declarations

FORMATS = Path(__file__).parent.parent / "fixtures/formats"


def test_public_prefixes_of_version_1():
    assert read_declarations(FORMATS / "public-prefixes-1.json") == [
        {"messages": [{"role": "system", "content": "You are the help desk of a café."}]},
        {"text": "Translate into French:\n"},
        {"token_ids": [1, 9690, 198]},
    ]
