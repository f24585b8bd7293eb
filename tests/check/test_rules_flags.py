"""Flags that a rule declares in its own file."""

import pytest

from kvfence.check.facts import Program
from kvfence.check.rules.helpers.settings import Flag
from kvfence.check.run import CheckOptions, run_check
from tests.check.inventories import sglang, vllm


@pytest.mark.parametrize(
    ("default", "since", "node", "value"),
    [
        (False, "", sglang(new="true"), True),
        (1, "", sglang(new="2k"), 2000),
        ("a", "", sglang(new="b"), "b"),
        (False, "", sglang(version=None), False),
        (None, "", sglang(), None),
        (False, "", vllm(), None),
        (False, "", sglang(more={"all_flags": False}), None),
        (0, "0.5.23", sglang(), 0),
        (0, "0.5.23", sglang(version="0.5.19"), None),
        (0, "0.5.23", sglang(version="99"), 0),
        (0, "0.5.23", sglang(version=None), 0),
    ],
)
def test_a_default_holds_only_where_it_is_known_to(default, since, node, value):
    assert Flag(Program.SGLANG, "new", default, since).read(node).value == value


@pytest.mark.parametrize(("algorithm", "verdict"), [("xxhash", "fail"), ("sha256", "pass")])
def test_the_parser_knows_a_declared_flag_when_it_is_abbreviated(tmp_path, algorithm, verdict):
    (script := tmp_path / "run.sh").write_text(f"vllm serve m --prefix-caching-h {algorithm}\n")
    report = run_check(CheckOptions([str(script)], ["0.33.0"]))
    assert [f.verdict for f in report.findings if f.id == "weak-block-hash"] == [verdict]
