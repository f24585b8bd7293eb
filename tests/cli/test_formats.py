from xml.etree import ElementTree

from kvfence.sim import Fault


def test_an_audit_and_its_history_give_sarif_and_junit(audit, kvfence, serve, tmp_path):
    history = tmp_path / "history.jsonl"
    url = serve(faults=frozenset({Fault.SHARED_CACHE}))
    result = audit(url, "--probe=prefix-sharing", "--format=sarif", "--history", history)
    alerts = result.json["runs"][0]["results"]
    assert result.status == 1
    assert "prefix-sharing" in {alert["ruleId"] for alert in alerts}
    judged = kvfence("judge", history, "--format=junit")
    suites = ElementTree.fromstring(judged.out.encode())
    assert judged.status == 1
    assert int(suites.get("failures")) + int(suites.get("errors")) == len(alerts)
