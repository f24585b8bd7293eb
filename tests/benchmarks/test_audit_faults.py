from collections import Counter

import pytest

from benchmarks.audit_faults import Row, measure
from kvfence.findings import ExitStatus


def test_each_fault_is_located_and_counted():
    names = ["stale-pages", "hang"]
    rows = [(r.name, r.statuses, r.wrong_seeds) for r in measure(names, runs=2, whole=False)]
    assert rows == [(name, {ExitStatus.FAILED: 2}, []) for name in names]


@pytest.mark.parametrize(
    ("name", "failed", "holds"),
    [("hang", 99, True), ("hang", 98, False), ("sound", 0, True), ("sound", 1, False)],
)
def test_the_bar(name, failed, holds):
    statuses = Counter({ExitStatus.FAILED: failed, ExitStatus.INCONCLUSIVE: 100 - failed})
    assert Row(name, "", statuses, [], 0).holds is holds
