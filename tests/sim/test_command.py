"""`kvfence sim` and the checks on its settings."""

import signal
import socket
import subprocess
import sys
from functools import partial
from urllib.request import ProxyHandler, build_opener

import pytest

from kvfence.sim import Fault
from tests.cli.conftest import kvfence  # noqa: F401


@pytest.fixture
def sim(kvfence, monkeypatch):  # noqa: F811
    monkeypatch.setenv("KEY_A", "k")
    monkeypatch.setenv("KEY_B", "k")
    monkeypatch.delenv("KEY_C", raising=False)
    return partial(kvfence, "sim")


def refusal(result):
    assert (result.status, result.out) == (2, "")
    [line] = result.err.splitlines()
    return line


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--fault leak", "unknown fault 'leak': choose from stale-pages"),
        ("--fault hang --fault truncate", "choose one"),
        ("--salt-dropped-on nowhere", "unknown route"),
        ("--route nowhere", "unknown route"),
        ("--smallest-prefix -1", "smallest_prefix must be from 0"),
        ("--organisation KEY_A=one", "given to --key-env too"),
        ("--key-env KEY_A --organisation KEY_A", "takes VAR=NAME"),
        ("--key-env KEY_A --organisation KEY_A=one --organisation KEY_A=two", "two organisations"),
        ("--context-length 0", "context_length must be from 1"),
        ("--decode-pool 999999999999", "decode_pool must be from 1"),
        ("--prefill-seconds-per-token nan", "must be finite"),
        ("--port 70000", "port must be from 0"),
        ("--key-env KEY_C", "KEY_C is not set, or is empty"),
        ("--key-env KEY_A --key-env KEY_B", "hold the same key"),
    ],
)
def test_a_bad_value_gets_one_line(sim, arguments, message):
    assert message in refusal(sim(*arguments.split()))


def test_a_key_given_in_place_of_its_variable_is_not_shown(sim):
    assert "sk-live" not in refusal(sim("--key-env", "sk-live-0123456789"))


def test_options_reach_the_settings(sim, monkeypatch):
    served = []

    async def serve(config, host, port):
        served.append(config)

    monkeypatch.setattr(sys.modules["kvfence.cli.sim"], "_serve", serve)
    switches = ["whole_prompt_only", "server_time_header", "multimodal"]
    switches += ["restamp_replies", "store_only_greedy", "guard"]
    arguments = "--key-env KEY_A --organisation KEY_A=one --route chat --smallest-prefix 64"
    sim(*arguments.split(), *("--" + name.replace("_", "-") for name in switches))
    [config] = served
    assert all(getattr(config, name) for name in switches)
    assert config.organisations == {"KEY_A": "one"}
    assert (config.routes, config.smallest_prefix) == ({"chat"}, 64)


def test_a_busy_port_gets_one_line(sim):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "already in use" in refusal(sim("--port", taken.getsockname()[1]))


def test_every_fault_is_listed_with_its_effect(sim):
    result = sim("--list-faults")
    assert result.status == 0
    assert [line.split(maxsplit=1) for line in result.out.splitlines()] == [
        [fault, fault.effect] for fault in Fault
    ]


@pytest.mark.parametrize("signum", [signal.SIGINT, signal.SIGTERM])
def test_it_prints_its_url_and_stops_on_a_signal(signum):
    command = [sys.executable, "-m", "kvfence", "sim", "--port", "0"]
    pipe = subprocess.PIPE
    with subprocess.Popen(command, stdout=pipe, stderr=pipe, text=True) as process:
        try:
            url = process.stdout.readline().strip()
            with build_opener(ProxyHandler({})).open(f"{url}/health", timeout=30) as response:
                assert response.status == 200
            process.send_signal(signum)
            _, errors = process.communicate(timeout=30)
        finally:
            process.kill()
    assert process.returncode == 0
    assert "Traceback" not in errors
