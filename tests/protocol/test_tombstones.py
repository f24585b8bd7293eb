import random

from kvfence.protocol import DECODE, ROUTER, Cancel, DecodeNode, Open, State
from kvfence.protocol.tombstones import Tombstones
from tests.protocol.cluster import Cluster


def test_memory_is_bounded_and_no_ended_ticket_looks_new():
    tickets = random.Random(0).sample(range(300), 200)
    stones = Tombstones(limit=8)
    for count, ticket in enumerate(tickets, 1):
        stones.add(ticket)
        assert all(each in stones for each in tickets[:count])
        assert len(stones._ended) <= 8
    assert max(tickets) + 1 not in stones


def test_below_its_limit_it_is_exact():
    stones = Tombstones(floor=2)
    stones.add(4)
    assert [ticket for ticket in range(6) if ticket in stones] == [0, 1, 4]


def test_a_live_ticket_outlasts_the_floor():
    cluster = Cluster()
    ticket = cluster.start()
    for party in (cluster.decode, cluster.ranks["r0"]):
        party._ended = Tombstones(limit=2)
    for _ in range(5):
        cluster.do(ROUTER, "cancel", cluster.open(1))
        cluster.deliver()
    assert ticket in cluster.decode._ended
    assert ticket in cluster.ranks["r0"]._ended
    cluster.run()
    assert cluster.decode.may_read(ticket)
    cluster.do(DECODE, "finish", ticket)
    cluster.run()
    assert cluster.is_idle()


def test_a_new_worker_admits_neither_an_old_ticket_nor_a_cancelled_one():
    node = DecodeNode(8, 8, floor=5)
    node.receive(Cancel(6, DECODE))
    for ticket in (4, 5, 6):
        node.receive(Open(ticket, DECODE, 1))
    assert list(map(node.state_of, (4, 5, 6))) == [State.ENDED, State.ADMITTED, State.ENDED]
