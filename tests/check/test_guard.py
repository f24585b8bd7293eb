"""The rules against the text that the guard itself writes."""

import sys

import pytest

from kvfence.check.run import CheckOptions, run_check
from kvfence.check.sources.metrics import read_metrics
from kvfence.guard import counters
from kvfence.guard.checks import STAND_ALONE, Check
from kvfence.guard.errors import GuardError, Reason
from kvfence.guard.metrics import exposition
from kvfence.guard.monitor import Monitor
from kvfence.guard.settings import Mode, Settings
from kvfence.guard.transfers import Transfers
from tests.check.captures import capture
from tests.check.inventories import router, sglang, worst
from tests.check.test_log import only

READY = "The server is fired up and ready to roll!"
SGLANG = 'sglang:num_requests_total{{engine_type="unified",model_name="m"}} {}\n'
VLLM = 'vllm:request_success_total{{engine="0",finished_reason="{}"}} 3.0\n'


@pytest.fixture
def monitor(tmp_path, monkeypatch):
    (tmp_path / "counters").mkdir()
    monkeypatch.setenv(counters._FOLDER, str(tmp_path / "counters"))
    return lambda mode=Mode.ENFORCE, **settings: Monitor(Settings(mode, **settings))


@pytest.fixture
def logged(capsys):
    """A real log, with the guard's lines where it would write them."""

    def text(role="prefill", late=False):
        lines = capture(f"sglang-0.5.19/{role}.log").splitlines(keepends=True)
        mark = READY if late else "max_total_num_tokens="
        at = next(n for n, line in enumerate(lines) if mark in line) + 1
        return "".join([*lines[:at], capsys.readouterr().err, *lines[at:]])

    return text


@pytest.fixture
def check(tmp_path):
    def run(rule, **files):
        paths = [tmp_path / name.replace("_", ".") for name in files]
        for path, text in zip(paths, files.values(), strict=True):
            path.write_text(text)
        found = run_check(CheckOptions(list(map(str, paths)))).findings
        return next(finding for finding in found if finding.id == rule)

    return run


def page(mode=Mode.ENFORCE, own=None):
    return (own or SGLANG.format(0.0)) + exposition(mode, counters.totals())


def test_the_bare_line_counts_at_start_up_and_not_once_callers_can_write(monitor, logged, check):
    for late, verdict in ((False, "pass"), (True, "fail")):
        monitor().activate({})
        assert check("kv-canary", prefill_log=logged(late=late)).verdict == verdict


@pytest.mark.parametrize("embedded", [False, True])
def test_so_it_does_on_vllm_and_only_for_its_own_run(monitor, capsys, check, embedded):
    lines = capture("vllm-0.33.0/single.log").splitlines(keepends=True)
    if embedded:
        lines = [line for line in lines if line.startswith(("(EngineCore", "(Worker"))]
    at = next(n for n, line in enumerate(lines) if "init engine (" in line) + 1
    monitor().activate({})
    active, plain = capsys.readouterr().err, "".join(lines)
    guarded = "".join([*lines[:at], active, *lines[at:]])

    def passes(log):
        found = check("guard-inactive", node_log=log, node_env="KVFENCE_GUARD=enforce\n")
        return found.verdict == "pass"

    assert passes(guarded)
    assert passes(plain + guarded)
    assert not passes(guarded + plain)
    assert not passes(plain + "a caller's text\n" * 20 + active)


def test_a_failure_outranks_the_active_line_and_zeroes_the_gauge(monitor, logged, check):
    guard = monitor(Mode.OBSERVE)
    guard.activate({})
    assert check("guard-inactive", a_metrics=page(Mode.OBSERVE)).verdict == "pass"
    guard.fail(GuardError("no hook"))
    assert check("guard-inactive", prefill_log=logged()).verdict == "fail"
    assert check("guard-inactive", a_metrics=page(Mode.OBSERVE)).verdict == "fail"


def test_observe_is_not_in_force(monitor, logged, check):
    monitor(Mode.OBSERVE).activate({"require_salt": 1})
    log = logged()
    assert check("guard-inactive", prefill_log=log).verdict == "pass"
    for rule in ("kv-canary", "kv-checksum", "unscoped-prefix-cache"):
        assert check(rule, prefill_log=log).verdict == "fail"
    asked = "KVFENCE_GUARD=enforce\n"
    assert check("guard-inactive", prefill_log=log, prefill_env=asked).verdict == "fail"


@pytest.mark.parametrize(
    ("own", "figure", "verdict"),
    [
        (SGLANG.format(40.0), "steps", "fail"),
        (SGLANG.format(40.0), "verified", "pass"),
        (SGLANG.format(40.0), "refused", "pass"),
        (SGLANG.format(1.0), "steps", "pass"),
        (VLLM.format("length"), "steps", "fail"),
        (VLLM.format("abort"), "steps", "pass"),
    ],
)
def test_serving_with_nothing_verified(monitor, check, own, figure, verdict):
    guard = monitor()
    guard.activate({})
    guard.count(figure)
    assert check("guard-inactive", a_metrics=page(own=own)).verdict == verdict


def test_the_guards_metrics_are_read_without_the_engines(monitor):
    monitor().activate({})
    (node,) = read_metrics("f", exposition(Mode.ENFORCE, counters.totals())).nodes
    assert (node.program, node.counters["kvfence_guard_active{mode=enforce}"].value) == (None, 1)


@pytest.mark.parametrize(("required", "verdict"), [(1, "pass"), (0, "fail")])
def test_the_logged_require_salt_outranks_the_variable(monitor, logged, check, required, verdict):
    monitor(require_salt=required).activate({})
    env = f"KVFENCE_GUARD_REQUIRE_SALT={1 - required}\n"
    assert check("unscoped-prefix-cache", prefill_log=logged(), prefill_env=env).verdict == verdict


@pytest.mark.parametrize(
    ("admission", "verdict", "severity"), [(1, "pass", "low"), (0, "fail", "critical")]
)
def test_credit_for_admission(monitor, logged, admission, verdict, severity):
    monitor(admission=admission).activate({})
    more = {"events": only(logged()).events}
    prefill = sglang("prefill", "0.5.19", pool=512, context=2048, more=more)
    decode = sglang("decode", "0.5.19", pool=4096, context=2048, more=more)
    assert worst("router-pair-cancel", prefill, decode, router()).verdict == verdict
    assert worst("pool-below-context", prefill, decode).severity == severity
    unguarded = sglang("decode", "0.5.19", pool=4096, context=2048)
    assert worst("pool-below-context", prefill, unguarded).severity == "critical"


@pytest.mark.parametrize("reason", [r for r in Reason if r is not Reason.DRAINING])
@pytest.mark.parametrize(
    ("mode", "severity"), [(Mode.ENFORCE, "medium"), (Mode.OBSERVE, "critical")]
)
def test_only_violations_raise_an_alarm(monitor, logged, check, reason, mode, severity):
    guard = monitor(mode)
    guard.activate({})
    guard.refuses("a': bad_seal\n", reason)
    for files in ({"prefill_log": logged()}, {"a_metrics": page(mode)}):
        found = check("guard-alarm", **files)
        assert found.verdict == ("fail" if reason.is_violation else "pass")
        assert found.severity == (severity if reason.is_violation else "medium")


def test_draining(monitor, logged, check):
    guard = monitor(quarantine_budget=0)
    guard.activate({})
    transfers = Transfers(guard, 64, 64)
    transfers.reserve("a", 8, [0])
    transfers.abort("a")
    transfers.time_out("a")
    for files in ({"decode_log": logged("decode")}, {"a_metrics": page()}):
        assert "past its budget" in check("guard-alarm", **files).summary


def test_a_page_of_only_the_guards_metrics_joins_its_nodes_log(monitor, logged, check):
    monitor().activate({})
    off = exposition(Mode.ENFORCE, counters.totals() | {"active": 0})
    assert check("guard-inactive", prefill_log=logged(), prefill_metrics=off).verdict == "fail"


@pytest.mark.parametrize(
    ("mode", "verdict"), [(Mode.ENFORCE, "pass"), (Mode.OBSERVE, "inconclusive")]
)
def test_credit_on_transfers_from_the_logs_alone(monitor, logged, check, mode, verdict):
    logs = {}
    for role in ("prefill", "decode"):
        monitor(mode).activate({"version": "0.5.19", "admission": 1})
        logs[f"{role}_log"] = logged(role)
    for rule in ("deferred-release", "past-exposure"):
        assert check(rule, **logs).verdict == verdict


DESCRIPTION = {"engine": "sglang", "version": "0.5.19", "role": "decode", "layout": "mha"}
DESCRIPTION |= {"dtype": "bfloat16", "page_size": 64, "ranks": 8, "overlap": 1, "max_prompt": 9999}
EARLIER_LINE = (
    "kvfence guard active: mode=enforce engine=sglang version=0.5.19 role=decode layout=mha "
    "dtype=float32 page_size=1 ranks=1 overlap=0 max_prompt=505 admission=1 tags=1 seals=1 "
    "quarantine=1 sweep=1 strict=0 wipe=0 require_salt=0 prefill_hosts=0"
)
EARLIER_METRICS = SGLANG.format(0.0) + 'kvfence_guard_active{mode="enforce"} 1\n'
ON_PAGES = ("deferred-release", "truncated-transfer", "kv-checksum", "kv-canary")


def cleared(**more):
    """The rules on pages that pass for a pair with these facts on both halves."""
    flags = {"pool": 512, "allow_auto_truncate": True, "more": more}
    pair = [sglang(role, "0.5.19", **flags) for role in ("prefill", "decode")]
    return tuple(rule for rule in ON_PAGES if worst(rule, *pair).verdict == "pass")


def counted(text):
    return read_metrics("f", text).nodes[0].counters


@pytest.mark.parametrize(("checks", "rules"), [(None, ON_PAGES), (STAND_ALONE, ())])
def test_only_a_check_that_is_in_force_clears_a_rule(monitor, logged, checks, rules):
    monitor(checks=checks).activate(DESCRIPTION)
    assert cleared(events=only(logged()).events) == rules
    assert cleared(counters=counted(page())) == rules


def test_the_earlier_releases_log_and_metrics_still_clear_them(logged):
    print(EARLIER_LINE, file=sys.stderr)
    assert cleared(events=only(logged()).events) == ON_PAGES
    assert cleared(counters=counted(EARLIER_METRICS)) == ON_PAGES


def test_a_line_or_metrics_without_the_checks_clear_nothing(logged):
    print(EARLIER_LINE.partition(" admission")[0], file=sys.stderr)
    assert cleared(events=only(logged()).events) == ()
    assert cleared(counters=counted(f"{EARLIER_METRICS}kvfence_guard_screened_total 0\n")) == ()


def test_a_log_does_not_clear_what_the_environment_now_leaves_out(monitor, logged, check):
    for named, verdict in (("admission,tags", "pass"), ("admission", "fail")):
        monitor().activate(DESCRIPTION)
        env = f"KVFENCE_GUARD_CHECKS={named}\n"
        assert check("kv-canary", prefill_log=logged(), prefill_env=env).verdict == verdict


@pytest.mark.parametrize(
    ("named", "verdict", "words"),
    [
        ("admission", "pass", "checks off: tags, seals, quarantine."),
        ("admission,tags", "fail", "was asked for tags,"),
    ],
)
def test_says_which_checks_are_off(monitor, logged, check, named, verdict, words):
    monitor(checks=frozenset({Check.ADMISSION})).activate(DESCRIPTION)
    env = f"KVFENCE_GUARD_CHECKS={named}\n"
    found = check("guard-inactive", prefill_log=logged(), prefill_env=env)
    assert (found.verdict, words in found.summary) == (verdict, True)


@pytest.mark.parametrize(
    ("checks", "screened", "verdict"),
    [(STAND_ALONE, 99, "pass"), (STAND_ALONE, 0, "fail"), (None, 99, "fail")],
)
def test_with_no_tags_a_guard_need_only_have_seen_requests(
    monitor, check, checks, screened, verdict
):
    guard = monitor(checks=checks)
    guard.activate({})
    guard.count("screened", screened)
    assert check("guard-inactive", a_metrics=page(own=SGLANG.format(99.0))).verdict == verdict
