"""The small worlds in which every state of the guard's hand-over is searched."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Scenario:
    """A run's bounds. A request has one page on each decode rank, in parts by rank and chunk."""

    name: str
    rooms: tuple[int, ...] = (1,)  # of each request
    prefill_ranks: int = 1
    decode_ranks: int = 1
    chunks: int = 1
    pages: int = 1
    budget: int = 0  # pages in quarantine
    too_long: tuple[int, ...] = ()  # the requests over prefill's limit
    calm: tuple[int, ...] = ()  # the requests that meet no fault of their own
    # Each of these keeps a search small when it is off.
    opens: bool = True  # or else every Open is lost
    gives_up: bool = True  # or else prefill ends a request only when a write fails
    warns: bool = True  # or else every Failed and Refused is lost


SCENARIOS = (
    Scenario("reused-room", rooms=(1, 1), calm=(1,), opens=False),
    Scenario("two-decode-ranks", decode_ranks=2, budget=1, opens=False, gives_up=False),
    Scenario(
        "two-prefill-ranks", prefill_ranks=2, budget=1, opens=False, gives_up=False, warns=False
    ),
    Scenario("chunks", chunks=2),
    Scenario("over-prefill-limit", too_long=(0,)),
)
