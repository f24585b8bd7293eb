"""The probes that are found in their package."""

from kvfence.audit.probes import PROBES

# A seeded audit repeats only while these are sent in this order. Others may come between.
SENT = ["cross-canary", "length-boundary", "prefix-sharing", "response-cache", "scope-bypass"]
SENT += ["continuation", "abort-race"]


def test_the_probes_are_sent_in_a_fixed_order():
    assert [name for name in PROBES if name in SENT] == SENT
