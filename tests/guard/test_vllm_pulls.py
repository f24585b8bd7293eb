"""Decode's pulls on vLLM while the node drains."""

from types import SimpleNamespace

import pytest

from kvfence.guard.errors import GuardError
from kvfence.guard.monitor import Monitor
from kvfence.guard.settings import Mode, Settings
from kvfence.guard.transfers import Transfers
from kvfence.guard.vllm.pulls import Pulls


@pytest.fixture
def node():
    """With one pull under way. Any hold is at once past the quarantine's budget."""
    monitor = Monitor(Settings(Mode.ENFORCE, hold_seconds=0, quarantine_budget=0))
    transfers = Transfers(monitor, 100, 100)
    pulls = Pulls(monitor, transfers, sealer=None)
    pulls.begin("first", [range(1)], 10)

    def step(running, ended=()):
        output = SimpleNamespace(finished_recving=set(ended), failed_recving=())
        if pulls.need_review(output):
            pulls.reads_ended(output)
            pulls.keep_time(SimpleNamespace(get_num_unfinished_requests=lambda: running))

    return SimpleNamespace(pulls=pulls, transfers=transfers, step=step)


def test_a_pull_that_cannot_be_reserved_does_not_begin(node):
    node.pulls.begin("second", [range(1)], 10)
    with pytest.raises(GuardError, match="a second for one request"):
        node.pulls.begin("second", [range(1)], 10)
    node.transfers.drain()
    with pytest.raises(GuardError, match="while draining"):
        node.pulls.begin("third", [range(1)], 10)
    assert ("second" in node.pulls, "third" in node.pulls) == (True, False)


@pytest.mark.parametrize("ended", [[], ["first"]], ids=["still held", "no pull left"])
def test_a_draining_node_exits_after_its_last_request(node, exits, ended):
    node.pulls.request_finished("first")
    node.step(running=1)
    node.step(running=1, ended=ended)
    assert (node.transfers.healthy, exits) == (False, [])
    node.step(running=0)
    assert len(exits) == 1


def test_a_healthy_node_stays_up_when_idle(node, exits):
    node.step(running=0, ended=["first"])
    assert ("first" in node.pulls, exits) == (False, [])
