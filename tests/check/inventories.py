"""Inventories built straight from nodes, for the rules' tests."""

from kvfence.check.facts import Event, EventKind, Fact, Node, Origin, Position, Program, Role
from kvfence.check.inventory import Deployment, Inventory
from kvfence.check.rules import judge

AT = Position("input", 1, "a line", 0, 1)
GUARD = Event(EventKind.GUARD_ACTIVE, Position("log", 2, "kvfence guard active: mode=enforce"))


def fact(value):
    return None if value is None else Fact(value, AT)


def node(
    program, role, version, *, env=None, pool=None, context=None, limit=None, more=None, **flags
):
    """Declared in full. A pool makes it a started node with a log; `more` sets other fields."""
    built = Node(
        role or "node",
        AT,
        {Origin.LOG if pool else Origin.DECLARED},
        program and Program(program),
        fact(role and Role(role)),
        fact(version),
        flags={name: Fact(value, AT) for name, value in flags.items()},
        env={name: Fact(value, AT) for name, value in (env or {}).items()},
        all_flags=True,
        all_env=True,
        pool_tokens=fact(pool),
        context_length=fact(context),
        max_input_tokens=fact(limit),
        started="2026-01-01 00:00:00" if pool else None,
    )
    vars(built).update(more or {})
    return built


def sglang(role="single", version="0.5.23", **rest):
    return node("sglang", role, version, **rest)


def vllm(role="single", version="0.33.0", **rest):
    return node("vllm", role, version, **rest)


def router(program="sglang-router", version="0.3.2", **rest):
    return node(program, "router", version, **rest)


def gateway(limit=None):
    return node("kvfence-gateway", "gateway", None, limit=limit)


def inventory(*nodes, salted=False):
    def having(role):
        return [n for n in nodes if n.role and n.role.value is role]

    engines = [n for n in nodes if n.program is None or n.program.is_engine]
    return Inventory(
        [Deployment("m", engines, having(Role.ROUTER), having(Role.GATEWAY))], [], salted
    )


def findings(rule, *nodes, salted=False):
    found = judge(inventory(*nodes, salted=salted), [rule])
    assert not any("crashed" in finding.summary for finding in found)
    return found


def worst(rule, *nodes, salted=False):
    order = ["fail", "inconclusive", "pass", "skipped"]
    return min(findings(rule, *nodes, salted=salted), key=lambda f: order.index(f.verdict))
