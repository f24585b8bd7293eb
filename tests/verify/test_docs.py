from pathlib import Path

from docgen.pages import refresh
from kvfence.protocol import transitions
from kvfence.protocol.transitions import Event, State
from kvfence.verify.claims import CLAIMS
from kvfence.verify.invariant import THEOREM

PAGE = (Path(__file__).parents[2] / "docs/internals/protocol.md").read_text(encoding="utf-8")


def test_the_page_is_current():
    assert refresh(PAGE) == PAGE
    assert PAGE.count("stateDiagram-v2") == 4


def test_a_changed_transition_dates_the_page(monkeypatch):
    monkeypatch.setitem(transitions.TRANSFER, (State.HELD, Event.TIME_OUT), State.ENDED)
    assert "held --> quarantined" in PAGE
    assert "held --> quarantined" not in refresh(PAGE)


def test_the_page_states_the_theorem_and_every_finding():
    assert THEOREM in PAGE.replace("\n> ", " ")
    assert [claim for claim in CLAIMS if f"`{claim}`" not in PAGE] == []
