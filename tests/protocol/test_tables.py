import random

from kvfence.protocol import DECODE, ROUTER, State
from kvfence.protocol.transitions import PAIR, RANK, TRANSFER, WORKER, Machine
from tests.protocol.cluster import Cluster


def wander(rng):
    """Three requests, with calls, deliveries and faults in a random order."""
    cluster = Cluster(limit=3, prefill_limit=2, budget=rng.choice([0, 9]), batch=1)
    node, sizes = cluster.decode, rng.choices([1, 1, 2, 3, 4], k=3)
    for size in sizes:
        cluster.do(ROUTER, "open", "same id", size, cluster.ranks)
    for _ in range(60):
        ticket, dice = rng.randrange(3), rng.random()
        pages = tuple(range(4 * ticket, 4 * ticket + sizes[ticket]))
        if node.state is State.RESTARTING:
            node.fenced()
        elif dice < 0.1:
            cluster.do(*rng.choice([(ROUTER, "cancel"), (DECODE, "abort"), ("r0", "fail")]), ticket)
        elif dice < 0.2:
            cluster.do(DECODE, rng.choice(["time_out", "finish"]), ticket)
        elif node.state_of(ticket) is State.ADMITTED and dice < 0.8:
            cluster.do(DECODE, "reserve", ticket, pages, cluster.ranks, "a")
        elif cluster.ranks["r0"].to_compute(ticket) and dice < 0.8:
            cluster.do("r0", "computed", ticket, pages)
        elif cluster.writes and dice < 0.5:
            cluster.settle(rng.choice(cluster.writes))
        elif cluster.network:
            message = cluster.network.pop(rng.randrange(len(cluster.network)))
            cluster.do(message.to, "receive", message)


def test_the_classes_take_every_row_of_every_table(monkeypatch):
    untaken = {id(table): set(table) for table in (TRANSFER, WORKER, RANK, PAIR)}
    move = Machine.move

    def recorded(machine, event):
        untaken[id(machine.table)].discard((machine.state, event))
        return move(machine, event)

    monkeypatch.setattr(Machine, "move", recorded)
    for seed in range(500):
        wander(random.Random(seed))
    assert list(untaken.values()) == [set()] * 4
