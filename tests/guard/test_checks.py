"""Naming the guard's checks, and the refusal when some are not covered."""

import re

import pytest

from kvfence.guard.checks import ON_PAGES, ON_TRANSFERS, Check, listed
from kvfence.guard.errors import GuardError
from kvfence.guard.settings import read_settings


def read(**given):
    return read_settings({f"KVFENCE_GUARD_{name.upper()}": value for name, value in given.items()})


@pytest.mark.parametrize(
    ("given", "wanted"),
    [
        ({}, "admission,tags,seals,quarantine,sweep,tier_salt"),
        (
            {"admission": "0", "sweep_bytes": "0", "wipe": "1"},
            "tags,seals,quarantine,wipe,tier_salt",
        ),
        (
            {"strict": "1", "sweep_bytes": "0"},
            "admission,tags,seals,quarantine,sweep,strict,tier_salt",
        ),
        ({"checks": " Require_Salt , admission"}, "admission,require_salt"),
        ({"checks": "prefill_hosts", "prefill_hosts": "a", "wipe": "0"}, "prefill_hosts"),
        ({"checks": "tags,sweep,strict", "sweep_bytes": "0"}, "tags,sweep,strict"),
    ],
)
def test_the_checks_and_the_switches_agree(given, wanted):
    settings = read(**given)
    assert listed(settings.wanted) == wanted
    for switch in ("admission", "require_salt", "strict", "wipe"):
        assert getattr(settings, switch) is (switch in wanted)
    assert "sweep" in wanted or not settings.sweep_bytes


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ({"checks": "admision"}, "must list"),
        ({"checks": "admission,"}, "must list"),
        ({"checks": "sweep"}, "names sweep, which needs tags"),
        ({"checks": "tags,seals"}, "names seals, which needs quarantine"),
        ({"checks": "prefill_hosts"}, "needs KVFENCE_GUARD_PREFILL_HOSTS"),
        ({"checks": "admission", "admission": "0"}, "ADMISSION turns admission off"),
        ({"checks": "admission", "require_salt": "1"}, "SALT turns require_salt on"),
        ({"checks": "admission", "prefill_hosts": "a"}, "HOSTS turns prefill_hosts on"),
        ({"checks": "tags,sweep", "sweep_bytes": "0"}, "BYTES turns sweep off"),
        ({"metrics_address": "9400"}, "must be HOST:PORT"),
        ({"metrics_address": "localhost:65536"}, "must be HOST:PORT"),
    ],
)
def test_a_contradiction_or_a_lack_is_an_error(given, words):
    with pytest.raises(GuardError, match=words):
        read(**given)


@pytest.mark.parametrize(
    ("given", "stopped", "left"),
    [
        ({"require_salt": "1", "wipe": "1"}, ON_PAGES, "admission,require_salt,tier_salt"),
        ({"sweep_bytes": "9"}, {Check.TAGS}, "admission,tier_salt"),
        ({}, ON_TRANSFERS, "admission,tags,sweep,tier_salt"),
        ({"checks": "tags,sweep,strict"}, {Check.SWEEP}, "tags"),
    ],
)
def test_a_refusal_gives_a_setting_that_starts(given, stopped, left):
    uncovered, settings = dict.fromkeys(stopped, "the cause"), read(**given)
    with pytest.raises(GuardError, match=rf"^the cause \(stops .*CHECKS={left}( |$)") as caught:
        settings.require_covered(settings.wanted, uncovered)
    unset = re.findall(r"unset KVFENCE_GUARD_(\w+)", str(caught.value))
    advised = read(**{n: v for n, v in given.items() if n.upper() not in unset} | {"checks": left})
    advised.require_covered(advised.wanted, uncovered)


def test_no_setting_is_offered_if_no_check_would_be_left():
    settings = read(checks="tags")
    with pytest.raises(GuardError, match="None of the checks"):
        settings.require_covered(settings.wanted, {Check.TAGS: "the cause"})
