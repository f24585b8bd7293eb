import random
import subprocess
import sys

import pytest

from kvfence.guard.errors import Reason
from kvfence.guard.monitor import RESTART_STATUS, Monitor
from kvfence.guard.settings import Mode, Settings
from kvfence.guard.transfers import Transfers

RANKS = ("rank 0", "rank 1")


class Worker:
    """A pool of 1,000 slots, of which 250 may be in quarantine, with holds of 30 seconds."""

    def __init__(self, mode=Mode.ENFORCE):
        self.now = 0.0
        monitor = Monitor(Settings(mode))
        self.counters = monitor.counters
        self.transfers = Transfers(monitor, 1000, 500, lambda: self.now)

    def hold(self, key, slots):
        assert self.transfers.reserve(key, slots, RANKS)
        assert self.transfers.abort(key)

    def wait(self, seconds):
        self.now += seconds
        overdue = self.transfers.overdue()
        for key in overdue:
            self.transfers.time_out(key)
        return overdue

    def acknowledge(self, key):
        return [self.transfers.acknowledged(key, rank) for rank in RANKS]

    def figures(self, names):
        return [self.counters[name] for name in names.split()]


def test_admission_ends_at_the_limit():
    transfers = Worker().transfers
    assert [transfers.rejection(500), transfers.rejection(501)] == [None, Reason.TOO_LONG]


@pytest.mark.parametrize("slots", [0, 10])
def test_a_sealed_transfer_commits_and_its_key_can_be_used_again(slots):
    transfers = Worker().transfers
    assert transfers.reserve("a", slots, RANKS)
    assert not transfers.reserve("a", slots, RANKS)
    assert transfers.arrived("a", sealed=True)
    assert not transfers.abort("a")
    assert transfers.reserve("a", slots, RANKS)


@pytest.mark.parametrize("slots", [0, 10])
def test_an_unsealed_transfer_neither_commits_nor_is_held(slots):
    transfers = Worker().transfers
    transfers.reserve("a", slots, RANKS)
    assert not transfers.arrived("a", sealed=False)
    assert "a" not in transfers


def test_a_hold_ends_when_each_of_its_ranks_has_answered():
    worker = Worker()
    worker.hold("a", 10)
    assert worker.transfers.abort("a")
    assert worker.figures("held_slots") == [10]
    for rank in ("stranger", "rank 0", "rank 0"):
        assert not worker.transfers.acknowledged("a", rank)
    assert worker.wait(29) == []
    assert worker.transfers.acknowledged("a", "rank 1")
    assert worker.figures("held_slots holds_acknowledged quarantined") == [0, 1, 0]


def test_time_alone_frees_nothing():
    worker = Worker()
    worker.hold("a", 10)
    assert [worker.wait(30), worker.wait(1), worker.wait(1e6)] == [["a"], [], ["a"]]
    assert worker.figures("held_slots quarantined_slots") == [10, 10]
    assert worker.figures("quarantined holds_timeout") == [1, 1]
    assert worker.acknowledge("a") == [False, True]
    assert worker.figures("held_slots quarantined_slots holds_acknowledged") == [0, 0, 0]


def test_a_held_transfer_that_arrives_is_not_read():
    worker = Worker()
    worker.hold("a", 10)
    assert not worker.transfers.arrived("a", sealed=True)
    assert "a" not in worker.transfers
    assert worker.figures("held_slots") == [0]


def test_past_the_budget_the_worker_drains_and_then_exits(exits):
    worker = Worker()
    transfers = worker.transfers
    worker.hold("a", 250)
    worker.wait(30)
    assert transfers.healthy
    worker.hold("b", 1)
    transfers.reserve("live", 10, RANKS)
    worker.wait(30)
    transfers.exit_if_drained()
    assert (transfers.healthy, exits, worker.counters["draining"]) == (False, [], 1)
    assert transfers.rejection(1) is Reason.DRAINING
    assert not transfers.reserve("new", 1, RANKS)
    assert transfers.arrived("live", sealed=True)
    for _ in range(2):
        transfers.exit_if_drained()
    assert len(exits) == 1


@pytest.mark.parametrize("last_act", ["None", "lambda: 1 / 0"])
def test_a_drained_worker_exits_with_no_further_call(last_act):
    code = f"""
import threading
from kvfence.guard import monitor, settings, transfers
transfers._LINGER = 0
node = transfers.Transfers(monitor.Monitor(settings.Settings(settings.Mode.ENFORCE)), 10, 10)
node.drain()
node.exit_if_drained({last_act})
threading.Event().wait(30)
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.returncode == RESTART_STATUS
    assert "kvfence guard stopping: drained" in done.stderr


def test_an_observer_never_drains():
    worker = Worker(Mode.OBSERVE)
    worker.hold("a", 900)
    assert worker.wait(30) == ["a"]
    assert worker.transfers.healthy


def test_the_held_slots_add_up_in_any_order_of_events():
    worker, draw, sizes = Worker(), random.Random(0), [1, 5, 20, 60]
    transfers = worker.transfers
    for _ in range(3000):
        key = draw.randrange(len(sizes))
        match draw.randrange(5):
            case 0:
                transfers.reserve(key, sizes[key], RANKS)
            case 1 if key in transfers:
                sealed, held = draw.random() < 0.5, transfers.is_held(key)
                assert transfers.arrived(key, sealed) == (sealed and not held)
            case 2:
                transfers.abort(key)
            case 3:
                transfers.acknowledged(key, draw.choice(RANKS))
            case _:
                worker.wait(10)
        held = sum(size for key, size in enumerate(sizes) if transfers.is_held(key))
        assert 0 <= worker.counters["quarantined_slots"] <= worker.counters["held_slots"] == held
