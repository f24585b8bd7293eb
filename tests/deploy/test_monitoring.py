"""The alerts and the dashboard, against what the code exports."""

import json
import re
from collections import defaultdict
from types import SimpleNamespace

import pytest
import yaml
from prometheus_client import generate_latest
from prometheus_client.parser import text_string_to_metric_families

from kvfence.audit.accounts import load_accounts
from kvfence.audit.options import AuditOptions
from kvfence.check.rules import release_timeouts
from kvfence.gateway.metrics import Counts, Gauges, Metrics
from kvfence.gateway.proof import RouteState
from kvfence.guard.counters import HITS
from kvfence.guard.metrics import exposition
from kvfence.guard.settings import Mode
from kvfence.watch.metrics import WatchCollector
from kvfence.watch.settings import WatchSettings
from kvfence.watch.watcher import Watcher
from kvfence.wire.endpoint import Endpoint
from tests.deploy.tools import DEPLOY, ROOT, needs, read_yaml, succeed

RULES_FILE = DEPLOY / "prometheus/alerts.yaml"
SERIES_FILE = DEPLOY / "prometheus/alerts.test.yaml"
RULES = [rule for group in read_yaml(RULES_FILE)["groups"] for rule in group["rules"]]
ALERTS = {rule["alert"] for rule in RULES if "alert" in rule}
PANELS = json.loads((DEPLOY / "grafana/dashboard.json").read_text())["panels"]
QUERIES = [target["expr"] for panel in PANELS for target in panel.get("targets", ())]
TARGET_LABELS = {"job", "instance"}


def gateway_text():
    counts = Counts()
    counts.request("chat", "forwarded", 1)
    prover = SimpleNamespace(states=lambda: [("model", "chat", "text", RouteState.OPEN)])
    admission = SimpleNamespace(limit=1, down=False, silent_nodes=0)
    backend = SimpleNamespace(name="router", not_ready="", admission=admission, prover=prover)
    tenants = SimpleNamespace(keys_age=1, problem=None)
    return Metrics(counts, lambda: Gauges([backend], True, 0, 0, tenants)).render().decode()


def watch_text():
    options = AuditOptions(
        Endpoint.parse("http://127.0.0.1:1"), load_accounts(salted=True), salted=True
    )
    return generate_latest(WatchCollector(Watcher(options, WatchSettings(), print))).decode()


@pytest.fixture(scope="module")
def exported():
    """Each metric's labels, with their values."""
    figures = defaultdict(float, {f"{HITS}1": 0})
    text = exposition(Mode.ENFORCE, figures) + gateway_text() + watch_text()
    metrics = {}
    for family in text_string_to_metric_families(text):
        for sample in family.samples:
            labels = metrics.setdefault(sample.name, {})
            for label, value in sample.labels.items():
                labels.setdefault(label, set()).add(value)
    metrics[release_timeouts._COUNTER] = {"outcome": {"drained", "timeout", "error"}}
    for rule in RULES:
        if "record" in rule:
            metrics[rule["record"]] = metrics[selectors(rule["expr"])[0][0]]
    return metrics


def selectors(query):
    return re.findall(r"\b((?:kvfence[_:]|sglang:|vllm:)[\w:]+)(?:\{([^}]*)\})?", query)


def unknown(query, exported):
    """The metrics, labels and label values in a query that nothing exports."""
    found, labels = [], set(TARGET_LABELS)
    for name, matchers in selectors(query):
        if name not in exported:
            found.append(name)
            continue
        labels |= exported[name].keys()
        for label, values in re.findall(r'(\w+)=~?"([^"]*)"', matchers):
            if label not in TARGET_LABELS:
                found += sorted(set(values.split("|")) - exported[name].get(label, set()))
    for group in re.findall(r"\b(?:by|on) \(([^)]*)\)", query):
        found += sorted(set(group.split(", ")) - labels)
    return found


def test_rules_and_panels_name_only_what_is_exported(exported):
    queries = [rule["expr"] for rule in RULES] + QUERIES
    assert all(selectors(query) or query.startswith("up{") for query in queries)
    assert {query: names for query in queries if (names := unknown(query, exported))} == {}


@pytest.mark.parametrize(
    ("query", "wrong"),
    [
        ("kvfence_guard_violation_total > 0", "kvfence_guard_violation_total"),
        ('kvfence_gateway_route_state{state=~"leaking|closed"}', "closed"),
        ("sum by (outcome) (kvfence_gateway_requests_total)", "outcome"),
    ],
)
def test_a_name_that_is_not_exported_is_noticed(exported, query, wrong):
    assert unknown(query, exported) == [wrong]


def test_each_alert_has_series_where_it_fires_and_where_it_does_not():
    fired = defaultdict(set)
    for test in read_yaml(SERIES_FILE)["tests"]:
        for check in test["promql_expr_test"]:
            fired[re.search(r'alertname="(\w+)"', check["expr"])[1]].add(bool(check["exp_samples"]))
    assert fired == {alert: {True, False} for alert in ALERTS}


def test_the_manual_lists_each_alert():
    page = (ROOT / "docs/guides/deploy.md").read_text()
    assert set(re.findall(r"`(Kvfence\w+)`", page)) == ALERTS


@needs("promtool")
def test_the_alerts_fire_on_their_series_and_no_others():
    succeed("promtool", "check", "rules", RULES_FILE)
    succeed("promtool", "test", "rules", SERIES_FILE)


@needs("promtool")
def test_the_panels_queries_are_promql(tmp_path):
    rules = [
        {"record": f"panel:{number}", "expr": query.replace("$__rate_interval", "5m")}
        for number, query in enumerate(QUERIES)
    ]
    path = tmp_path / "panels.yaml"
    path.write_text(yaml.safe_dump({"groups": [{"name": "panels", "rules": rules}]}))
    assert f"{len(QUERIES)} rules found" in succeed("promtool", "check", "rules", path)
