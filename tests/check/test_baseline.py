import pytest

from kvfence.check.baseline import save_baseline
from kvfence.check.facts import Fact, Node, Origin, Position, Program, Role, Unresolved
from kvfence.check.inventory import Deployment, Inventory
from kvfence.check.rules.capacity_drift import capacity_drift
from kvfence.errors import InputError


def node(name="a", role=Role.PREFILL, pool=100_000, all_flags=True, **flags):
    at = Position(name, 3, "line")
    flags = {"model_path": "org/m", "mem_fraction_static": 0.8, **flags}
    return Node(
        name,
        at,
        {Origin.LOG},
        Program.SGLANG,
        role and Fact(role, at),
        flags={flag: Fact(value, at) for flag, value in flags.items()},
        all_flags=all_flags,
        pool_tokens=pool and Fact(pool, at),
    )


def inventory(*nodes):
    return Inventory([Deployment(nodes[0].flags["model_path"].value, list(nodes))])


@pytest.fixture
def saved(tmp_path):
    save_baseline(inventory(node()), tmp_path / "b.json")
    return tmp_path / "b.json"


@pytest.mark.parametrize(
    ("nodes", "verdicts", "words"),
    [
        ([node("renamed"), node("scaled-up", pool=99_100)], "pass", "match"),
        ([node(tp_size="1", mem_fraction_static="0.80", quantization=None)], "pass", "match"),
        ([node(), node("b", pool=98_900)], "fail", "pool from 100000 to 100000 or 98900"),
        ([node(tp_size=2, pool=None)], "fail", "tensor parallelism from 1 to 2"),
        ([node(model_path="org/n")], "fail", "weights from org/m to org/n"),
        ([node(kv_cache_dtype="fp8")], "fail", "KV dtype"),
        ([node(), node("b", pool=None)], "inconclusive", "pool"),
        ([node(tp_size=Unresolved("unset"))], "inconclusive", "tensor"),
        ([node(mem_fraction_static=None)], "inconclusive", "memory fraction"),
        ([node(all_flags=False)], "inconclusive", "quantisation"),
        ([node(role=None)], "inconclusive inconclusive", "the input has none"),
        ([node(role=Role.SINGLE)], "fail fail", "the input has none"),
        ([node(), node("b", Role.DECODE)], "pass fail", "match"),
    ],
)
def test_drift(saved, nodes, verdicts, words):
    findings = capacity_drift(inventory(*nodes), saved)
    assert [finding.verdict for finding in findings] == verdicts.split()
    assert words in findings[0].summary


def test_no_baseline_is_skipped():
    assert [f.verdict for f in capacity_drift(inventory(node()), None)] == ["skipped"]


def test_a_baseline_is_replaced_and_holds_no_credential(saved):
    save_baseline(inventory(node(model_path="s3://me:hush@b/m?sig=hush", api_key="hush")), saved)
    assert "s3://b/m" in saved.read_text()
    assert "hush" not in saved.read_text()
    assert list(saved.parent.iterdir()) == [saved]


@pytest.mark.parametrize(
    "text", ["notes", "{}", "[" * 9999, '{"kind": "kvfence-baseline", "version": 2}']
)
def test_another_file_is_neither_read_nor_replaced(saved, text):
    saved.write_text(text)
    for use in (save_baseline, capacity_drift):
        with pytest.raises(InputError, match="not a baseline"):
            use(inventory(node()), saved)
    assert saved.read_text() == text
