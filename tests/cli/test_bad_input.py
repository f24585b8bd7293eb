import itertools
import socket

import pytest

from kvfence.sim.api.base import MODEL_NAME
from tests.wire.helpers import HTML, SSE, WORD, answering, cut, endless, fixed

BAD_REPLIES = [
    (fixed(HTML, kind="text/html"), "HTML page"),
    (fixed(HTML, 502, "text/html"), "HTML page"),
    (fixed(b"data: {oops\n\n", kind=SSE), "not valid JSON"),
    (fixed(WORD, kind=SSE), "stopped before its end"),
    (cut, "connection broke"),
    (endless, "past max_tokens"),
    (fixed(b"", 302, headers={"Location": "/login"}), "redirect"),
    (fixed({"error": "slow down"}, 429, headers={"Retry-After": "0"}), "slow down"),
    (fixed({"error": "key revoked"}, 401), "key revoked"),
]


def assert_refused(result, says):
    assert (result.status, result.out) == (2, "")
    assert says in result.err


def test_an_unreachable_host_leaves_the_last_history(audit, tmp_path):
    history = tmp_path / "history.jsonl"
    history.write_text("kvfence-history")
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        result = audit(f"http://127.0.0.1:{closed.getsockname()[1]}", "--history", history)
    assert_refused(result, "cannot reach http://127.0.0.1")
    assert history.read_text() == "kvfence-history"


@pytest.mark.parametrize("more", [[], ["--model", MODEL_NAME]])
@pytest.mark.parametrize("account", "AB")
def test_a_wrong_key(serve, audit, monkeypatch, account, more):
    monkeypatch.setenv(f"KEY_{account}", "sk-wrong-key")
    assert_refused(audit(serve(), *more), f"rejects account {account}")


def test_the_same_key_twice(serve, audit, keys, monkeypatch):
    monkeypatch.setenv("KEY_B", keys["KEY_A"] + "\n")
    assert_refused(audit(serve()), "two different keys")


@pytest.mark.parametrize("status", [200, 502])
def test_a_web_site_in_place_of_an_api(serve, audit, status):
    assert_refused(audit(serve(answering(fixed(HTML, status, "text/html")))), "HTML page")


@pytest.mark.parametrize(("respond", "says"), BAD_REPLIES)
def test_an_endpoint_that_never_answers_well(serve, audit, respond, says):
    assert_refused(audit(serve(answering(respond, lambda r: r.method == "POST"))), says)


@pytest.mark.parametrize("good", [2, 7])
@pytest.mark.parametrize(("respond", "says"), BAD_REPLIES)
def test_an_endpoint_that_goes_bad(serve, audit, respond, says, good):
    turns = itertools.count()
    url = serve(answering(respond, lambda r: r.method == "POST" and next(turns) >= good))
    result = audit(url, "--route=completions", "--format=json")
    assert (result.status, result.verdicts) == (3, {"inconclusive"})
    assert says in result.out


@pytest.mark.parametrize(
    ("arguments", "says"),
    [
        (["--probe=nothing"], "cross-canary"),
        (["--route=nothing"], "completions"),
        (["--timeout=nan"], "--timeout"),
        (["--budget=0"], "--budget"),
        (["--context-length=1"], "--context-length"),
        (["--model=caf\udce9"], "--model"),
        (["--output=."], "folder"),
        (["--output=absent/report"], "no such folder"),
        (["--output=notes/report"], "no such folder"),
        (["--output=same", "--history=./same"], "named twice"),
        (["--history=notes"], "not a history"),
    ],
)
def test_bad_usage_sends_nothing(serve, audit, tmp_path, monkeypatch, arguments, says):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "notes").write_text("mine")
    seen = []
    assert_refused(audit(serve(answering(None, seen.append)), *arguments), says)
    assert not seen
    assert (tmp_path / "notes").read_text() == "mine"


def test_judge_refuses_what_is_not_a_history(kvfence, tmp_path):
    assert_refused(kvfence("judge", tmp_path / "absent"), "cannot read")
    assert_refused(kvfence("judge", __file__), "not a history")
