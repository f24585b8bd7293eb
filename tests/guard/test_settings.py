from pathlib import Path

import pytest

from kvfence.guard.errors import GuardError
from kvfence.guard.settings import Mode, Settings, read_mode, read_settings


@pytest.mark.parametrize(
    ("word", "mode"),
    [("", "off"), ("0", "off"), ("off", "off"), (" Enforce ", "enforce"), ("observe", "observe")],
)
def test_modes(word, mode):
    assert read_mode({"KVFENCE_GUARD": word}) is Mode(mode)


def test_unset_and_blank_variables_give_the_defaults():
    assert read_settings({"KVFENCE_GUARD_STRICT": " ", "OTHER": "1"}) == Settings()


def test_every_setting_is_read_and_the_key_is_not_shown():
    given = {
        "KEY": "sixteen letters!",
        "ADMISSION": "0",
        "REQUIRE_SALT": "1",
        "STRICT": "1",
        "WIPE": "1",
        "SWEEP_BYTES": "1e6",
        "HOLD_SECONDS": "0.5",
        "QUARANTINE_BUDGET": "1",
        "PUBLIC_PREFIXES": "prefixes.json",
    }
    settings = read_settings({f"KVFENCE_GUARD_{name}": value for name, value in given.items()})
    assert settings == Settings(
        Mode.OFF, b"sixteen letters!", False, True, True, True, 10**6, 0.5, 1, Path("prefixes.json")
    )
    assert "sixteen" not in repr(settings)


@pytest.mark.parametrize(
    ("suffix", "value"),
    [
        ("", "enforced"),
        ("_KEY", "hunter2"),
        ("_KEYS", "a key under a misspelt name"),
        ("_STRICT", "yes"),
        ("_SWEEP_BYTES", "-5"),
        ("_HOLD_SECONDS", "nan"),
        ("_HOLD_SECONDS", "soon"),
        ("_QUARANTINE_BUDGET", "25"),
        ("_PREFILL_HOSTS", "prefill:8998"),
        ("_PREFILL_HOSTS", "http://prefill"),
        ("_PREFILL_HOSTS", "*.prefill"),
        ("_PREFILL_HOSTS", "one two"),
        ("_PREFILL_HOSTS", "one,,two"),
        ("_PREFILL_HOSTS", "192.0.2.256"),
        ("_PREFILL_HOSTS", "192.0.2.1/8"),
    ],
)
def test_an_error_names_the_variable_but_not_its_value(suffix, value):
    with pytest.raises(GuardError, match=f"KVFENCE_GUARD{suffix}") as caught:
        read_settings({f"KVFENCE_GUARD{suffix}": value})
    assert value not in str(caught.value)


@pytest.mark.parametrize(
    ("host", "port", "allowed"),
    [
        ("prefill-0.test", 8998, True),
        ("PREFILL-0.test", 1, True),
        ("192.0.2.7", 8998, True),
        ("198.51.100.255", 8998, True),
        ("[2001:db8:0::1]", 8998, True),
        ("prefill-0.test.other.test", 8998, False),
        ("prefill-0", 8998, False),
        ("192.0.2.70", 8998, False),
        ("198.51.101.0", 8998, False),
        ("2001:db8::2", 8998, False),
        ("2001:db8::1%@other.test", 8998, False),
        ("192.0.2.7@other.test", 8998, False),
        ("192.0.2.7", "1@other.test", False),
    ],
)
def test_only_listed_prefill_hosts_are_allowed(host, port, allowed):
    listed = "Prefill-0.test, 192.0.2.7,198.51.100.0/24, [2001:db8::1]"
    hosts = read_settings({"KVFENCE_GUARD_PREFILL_HOSTS": listed}).prefill_hosts
    assert hosts.allow(host, port) is allowed
