"""`kvfence check --namespace`, with a script in kubectl's place. tests/cluster has the real one."""

import json
from pathlib import Path

import pytest
import yaml

from kvfence.check.namespace.snapshot import RESOURCES
from tests.check import pods
from tests.check.captures import capture
from tests.check.pods import findings, kube, leaking_log, pod, sound_log, subjects, unread
from tests.cli.conftest import kvfence  # noqa: F401

# It answers from files named after the request: NAME for output, NAME.error and NAME.hang.
KUBECTL = """#!/bin/sh
cd "${0%/*}"
echo "$*" >> calls
case "$1 $*" in
  logs*--previous=true*) file="${2#pod/}.${3#*=}.previous" ;;
  logs*) file="${2#pod/}.${3#*=}" ;;
  get*) file="${2%%/*}" ;;
  *) file=types ;;
esac
if [ -f "$file" ]; then /bin/cat "$file"; fi
if [ -f "$file.hang" ]; then exec /bin/sleep 60; fi
if [ -f "$file.error" ]; then /bin/cat "$file.error" >&2; exit 1; fi
"""
TYPES = {
    "Pod": "pods",
    "Service": "services",
    "ConfigMap": "configmaps",
    "Deployment": "deployments.apps",
    "Ingress": "ingresses.networking.k8s.io",
    "DynamoGraphDeployment": "dynamographdeployments.nvidia.com",
}
FORBIDDEN = 'Error from server (Forbidden): it is forbidden: User "you" cannot list it\n'
STARTED = "2026-12-25T04:00:00Z"
LWS = "leaderworkerset.sigs.k8s.io/"


class Namespace:
    """Holds a sound pair at first."""

    def __init__(self, folder, run):
        self.folder, self.run, self.objects = folder, run, []
        self.write("types", "\n".join(TYPES.values()))
        self.prefill = self.start(pod("prefill-0", "prefill"), sound_log("prefill"))
        self.decode = self.start(pod("decode-0", "decode"), sound_log("decode"))

    def write(self, name, text=""):
        (self.folder / name).write_text(text)
        return self.folder / name

    def start(self, item, log, previous=None, state="running"):
        name = item["metadata"]["name"]
        status = {"name": "engine", "state": {state: {"startedAt": STARTED}}, "restartCount": 0}
        self.write(f"{name}.engine", log)
        if previous is not None:
            status["restartCount"] = 1
            self.write(f"{name}.engine.previous", previous)
        self.objects.append(item | {"status": {"containerStatuses": [status]}})
        return self.objects[-1]

    def check(self, *more):
        for kind, name in TYPES.items():
            self.write(name, json.dumps({"items": [o for o in self.objects if o["kind"] == kind]}))
        return self.run("check", "--namespace=serving", "--format=json", *more)

    @property
    def calls(self):
        return [line.split() for line in (self.folder / "calls").read_text().splitlines()]


@pytest.fixture
def live(kvfence, tmp_path, monkeypatch):  # noqa: F811
    (tmp_path / "kubectl").write_text(KUBECTL)
    (tmp_path / "kubectl").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("KUBECONFIG", str(tmp_path / "none"))
    return Namespace(tmp_path, kvfence)


def names(result):
    return {node["name"] for node in result.json["target"]["nodes"]}


def rotated(log):
    return log[log.index("ready to roll!\n") :].partition("\n")[2]


def test_a_sound_pair_passes_and_is_only_read(live):
    secret = {"name": "HF_TOKEN", "valueFrom": {"secretKeyRef": {"name": "hub", "key": "token"}}}
    live.decode["spec"]["containers"][0]["env"] = [secret]
    result = live.check("--context=--kubeconfig=other")
    assert (result.status, result.verdicts) == (0, {"pass"}), result.out
    assert subjects(result, "pool-below-context", "pass") == {"prefill-0", "decode-0"}
    assert {call[0] for call in live.calls} == {"api-resources", "get", "logs"}
    assert {call[1] for call in live.calls if call[0] == "get"} < set(TYPES.values())
    assert all(call[-1] == "--context=--kubeconfig=other" for call in live.calls)


def test_each_replica_is_judged_by_its_own_log_and_image(live):
    live.start(pod("prefill-1", "prefill"), sound_log("prefill", pool=1024))
    live.start(pod("prefill-2", "prefill", "0.5.19"), leaking_log("prefill"))
    result = live.check()
    failed = findings(result, "pool-below-context", "fail")
    assert {f["subject"]: f["severity"] for f in failed} == {
        "prefill-1": "high",
        "prefill-2": "critical",
    }
    assert subjects(result, "past-exposure", "fail") == {"prefill-2"}


def test_each_replica_is_judged_by_its_own_environment(live):
    off = [{"name": pods.RELEASE, "value": "0"}]
    live.start(pod("decode-1", "decode", env=off), sound_log("decode"))
    assert subjects(live.check(), "deferred-release", "fail") == {"decode-1"}


@pytest.mark.parametrize("state", ["running", "waiting"])
def test_requests_before_a_restart_count_once(live, state):
    log = leaking_log("prefill")
    current = log if state == "waiting" else log.removesuffix(rotated(log))
    live.start(pod("prefill-1", "prefill", "0.5.19"), current, previous=log, state=state)
    (exposure,) = findings(live.check(), "past-exposure", "fail")
    assert len(exposure["evidence"]["requests"]) == log.count("self.rid=")


@pytest.mark.parametrize("previous", [None, sound_log("prefill")], ids=["first", "restarted"])
@pytest.mark.parametrize("quiet", [False, True])
def test_a_rotated_log_is_inconclusive(live, previous, quiet):
    log = "" if quiet else rotated(capture("sglang-0.5.23/prefill.log"))
    live.start(pod("prefill-1", "prefill"), log, previous)
    result = live.check()
    assert "prefill-1" not in subjects(result, "pool-below-context", "pass")
    assert "it was rotated" in unread(result)
    assert "prefill-1.log" in unread(result)


def test_a_saved_log_makes_up_for_a_rotated_one(live):
    live.write("prefill-0.engine")
    result = live.check(live.write("prefill-0.log", sound_log("prefill")))
    assert (result.status, names(result)) == (0, {"prefill-0", "decode-0"})


def test_a_saved_reply_makes_up_for_a_rotated_log(live):
    live.write("prefill-0.engine", rotated(capture("sglang-0.5.23/prefill.log")))
    reply = live.write("prefill-0.json", capture("sglang-0.5.23/prefill-server_info.json"))
    result = live.check(reply)
    assert subjects(result, "pool-below-context", "fail") == {"prefill-0"}
    assert not unread(result)


def test_files_from_before_a_restart_do_not_stand_for_the_pod(live):
    log = sound_log("prefill")
    live.write("prefill-0.engine")
    result = live.check(live.write("prefill-0.log", log.replace("2026-12-25", "2026-12-24")))
    assert "prefill-0" in subjects(result, "pool-below-context", "inconclusive")
    live.write("prefill-0.engine", log.replace("'random_seed': 3", "'random_seed': 4"))
    reply = live.write("prefill-0.json", capture("sglang-0.5.23/prefill-server_info.json"))
    assert "prefill-0" in subjects(live.check(reply), "pool-below-context", "pass")


def test_a_request_in_both_a_saved_and_a_live_log_counts_once(live):
    log = leaking_log("prefill")
    live.start(pod("prefill-1", "prefill", "0.5.19"), rotated(log))
    (exposure,) = findings(live.check(live.write("prefill-1.log", log)), "past-exposure", "fail")
    assert len(exposure["evidence"]["requests"]) == log.count("self.rid=")


def test_another_node_s_log_is_not_lent_to_a_pod(live):
    live.write("prefill-0.engine")
    result = live.check(live.write("staging.log", sound_log("prefill")))
    assert "prefill-0" in subjects(result, "pool-below-context", "inconclusive")


def test_an_engine_that_only_its_log_shows_is_found(live):
    opaque = pod("app-0", "", image="example.org/app:7", command=[], args=[])
    live.start(opaque, leaking_log("prefill"))
    live.start(pod("web-0", "", image="nginx", command=[], args=[]), "GET / 200\n")
    result = live.check()
    assert subjects(result, "pool-below-context", "fail") == {"app-0"}
    assert "web-0" not in names(result)


def test_such_an_engine_has_its_pod_s_variables_and_services(live):
    off = [{"name": pods.RELEASE, "value": "0"}]
    opaque = pod("app-0", "app", image="example.org/app:7", command=["/start"], args=[], env=off)
    live.start(opaque, sound_log("decode"))
    spec = {"type": "NodePort", "selector": {"role": "app"}, "ports": [{"port": 31223}]}
    live.objects.append(kube("Service", "app", spec=spec))
    result = live.check("--engine-version=0.5.23")
    assert subjects(result, "exposed-route", "fail") == {"app-0"}
    assert subjects(result, "deferred-release", "fail") == {"app-0"}


def test_each_container_has_its_own_log(live):
    second = pod("", "prefill", "0.5.19")["spec"]["containers"][0] | {"name": "second"}
    live.decode["spec"]["containers"].append(second)
    live.decode["status"]["containerStatuses"].append({"name": "second", "state": {"running": {}}})
    live.write("decode-0.second", leaking_log("prefill"))
    assert subjects(live.check(), "past-exposure", "fail") == {"decode-0/second"}


def test_two_engines_in_one_log_are_inconclusive(live):
    live.write("prefill-0.engine", sound_log("prefill") + sound_log("decode"))
    assert "Several engines" in unread(live.check())


def test_other_hosts_of_an_engine_take_its_pool(live):
    log = sound_log("prefill").replace("'dist_init_addr': None", "'dist_init_addr': 'p-0:5000'")
    live.write("prefill-0.engine", log)
    follower = log.replace("'node_rank': 0", "'node_rank': 1").replace("max_total_num_tokens=", "")
    live.start(pod("prefill-0-1", "prefill"), follower)
    ray = live.start(pod("prefill-0-2", "prefill", command=["ray", "start"], args=[]), "")
    for index, item in (("0", live.prefill), ("2", ray)):
        labels = {"name": "prefill", "group-index": "0", "worker-index": index}
        item["metadata"]["labels"] |= {LWS + key: value for key, value in labels.items()}
    result = live.check()
    assert (result.status, names(result)) == (0, {"prefill-0", "prefill-0-1", "decode-0"})


def test_a_workload_counts_only_for_what_no_pod_runs(live):
    for role, version in (("prefill", "0.5.23"), ("decode", "0.5.19")):
        workload = pods.deployment(role, pod("", role, version))
        workload["metadata"]["uid"] = role
        pods.own(workload, getattr(live, role))
        live.objects += [workload]
    live.objects += [pods.deployment("idle", pod("", "prefill"))]
    live.objects += [pod("evicted", "decode") | {"status": {"phase": "Failed"}}]
    assert names(live.check()) == {"prefill-0", "decode-0", "decode", "idle"}


def test_a_pod_that_has_not_started_is_inconclusive(live):
    live.objects.append(pod("prefill-1", "prefill") | {"status": {"phase": "Pending"}})
    assert "prefill-1 (container engine) has not finished starting" in unread(live.check())


@pytest.mark.parametrize(("time", "stale"), [(STARTED, False), ("2026-12-26T00:00:00Z", True)])
def test_a_config_map_is_read_and_doubted_once_changed(live, time, stale):
    settings = kube("ConfigMap", "settings", data={pods.RELEASE: "0"})
    settings["metadata"]["managedFields"] = [{"time": time, "fieldsV1": {"f:data": {}}}]
    live.objects.append(settings)
    sources = [{"configMapRef": {"name": name}} for name in ("--all,secrets", "settings")]
    live.decode["spec"]["containers"][0]["envFrom"] = sources
    result = live.check()
    assert subjects(result, "deferred-release", "fail") == {"decode-0"}
    assert ("ConfigMap settings changed" in unread(result)) is stale
    assert "secrets" not in str(live.calls)


@pytest.mark.parametrize(("kind", "status"), [("ClusterIP", 0), ("LoadBalancer", 1)])
def test_a_service_is_followed_to_its_pods(live, kind, status):
    spec = {"type": kind, "selector": {"role": "decode"}, "ports": [{"port": 31223}]}
    live.objects.append(kube("Service", "decode", spec=spec))
    result = live.check()
    assert result.status == status
    assert subjects(result, "exposed-route", "fail") == ({"decode-0"} if status else set())


def service(name, port, **more):
    return kube(
        "Service", name, spec={"selector": {"role": name}, "ports": [{"port": port}]} | more
    )


def add_router(live):
    command = ["python3", "-m", "sglang_router.launch_router", "--host=0.0.0.0", "--port=8000"]
    args = ["--pd-disaggregation", "--prefill=http://prefill:31123", "--decode=http://decode:31223"]
    live.start(pod("router-7f-a", "router", command=command, args=args), "")
    live.objects += [service("router", 8000), service("prefill", 31123), service("decode", 31223)]


def test_an_ingress_is_followed_through_a_router(live):
    add_router(live)
    assert not subjects(live.check(), "exposed-route", "fail")
    backend = {"service": {"name": "router", "port": {"number": 8000}}}
    spec = {"defaultBackend": backend}
    live.objects.append(kube("Ingress", "llm", api="networking.k8s.io/v1", spec=spec))
    assert subjects(live.check(), "exposed-route", "fail") >= {"prefill-0", "decode-0"}


def test_a_gateway_s_pods_clear_the_engines_behind_them(live):
    add_router(live)
    caching = ("'disable_radix_cache': True", "'disable_radix_cache': False")
    live.write("prefill-0.engine", sound_log("prefill").replace(*caching))
    assert subjects(live.check(), "unscoped-prefix-cache", "fail") == {"prefill-0"}
    settings = 'version = 1\nsecret_env = "SECRET"\n[[upstream]]\nurl = "http://router:8000"\n'
    live.objects.append(kube("ConfigMap", "gateway", data={"kvfence.toml": settings}))
    live.objects.append(service("gateway", 8080, type="LoadBalancer"))
    for name in ("gateway-6c-a", "gateway-6c-b"):
        args = ["gateway", "--config", "/etc/kvfence/kvfence.toml"]
        mounts = [{"name": "config", "mountPath": "/etc/kvfence"}]
        item = pod(name, "gateway", image="kvfence:1", command=[], args=args, volumeMounts=mounts)
        sources = [{"configMap": {"name": "gateway"}}, {"secret": {"name": "salts"}}]
        item["spec"]["volumes"] = [{"name": "config", "projected": {"sources": sources}}]
        live.start(item, "")
    result = live.check()
    assert not findings(result, "unscoped-prefix-cache", "fail")
    assert "prefill-0" in subjects(result, "unscoped-prefix-cache", "pass")
    assert not unread(result)


def test_an_operator_s_pairs_are_told_apart_by_their_owners(live):
    live.objects.clear()
    for name, context in (("short", 2048), ("long", 16384)):
        graph = kube("DynamoGraphDeployment", name, api="nvidia.com/v1alpha1", spec={})
        graph["metadata"]["uid"] = name
        live.objects.append(graph)
        for role in ("prefill", "decode"):
            log = sound_log(role, 2 * context).replace("context_len=2048", f"context_len={context}")
            live.start(pods.own(graph, pod(f"{role}-{name}", role)), log)
    assert len(subjects(live.check(), "pool-below-context", "pass")) == 4


@pytest.mark.parametrize(
    ("file", "text", "told"),
    [
        ("ingresses.networking.k8s.io.error", FORBIDDEN, "You may not read ingresses"),
        ("services.error", "error: etcd is \x1b[2Jdown", "services in namespace serving (error"),
        ("prefill-0.engine.error", FORBIDDEN, "You may not read pods/log"),
        ("prefill-0.engine.error", "error: unexpected EOF", "not read to its end"),
        ("prefill-0.engine", "unable to retrieve container logs for cri-o://1", "no longer has"),
        (
            "types.error",
            "error: unable to retrieve the complete list of server APIs: ray.io/v1: stale",
            "rayservices.ray.io",
        ),
    ],
)
def test_what_was_not_seen_forbids_a_pass(live, file, text, told):
    live.write(file, text)
    result = live.check()
    assert result.status != 0
    assert told in unread(result)
    assert "\x1b" not in unread(result)


def test_a_broken_api_of_no_concern_does_not_matter(live):
    broken = "error: unable to retrieve the complete list of server APIs: metrics.k8s.io/v1: stale"
    live.write("types.error", broken)
    assert live.check().status == 0


def test_a_log_that_never_ends_is_cut_and_still_judged(live):
    live.start(pod("prefill-1", "prefill", "0.5.19"), leaking_log("prefill"))
    live.write("prefill-1.engine.hang")
    result = live.check("--timeout=0.4")
    assert "took over 2.4 s" in unread(result)
    assert findings(result, "past-exposure", "fail")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--namespace=--all-namespaces"], "takes one name"),
        (["--namespace=a,b"], "takes one name"),
        (["--namespace="], "takes one name"),
        (["--namespace=a", "--context="], "--context is empty"),
        (["--context=a", "."], "--context needs --namespace"),
        ([], "or give --namespace"),
    ],
)
def test_bad_arguments_reach_no_kubectl(live, arguments, message):
    result = live.run("check", *arguments)
    assert result.status == 2
    assert message in result.err
    assert not (live.folder / "calls").exists()


def test_no_namespace_no_cluster_and_no_kubectl_are_errors(live):
    live.objects.clear()
    results = {"has no namespace serving": live.check()}
    live.write("types.error", "The connection to the server was refused")
    results["cannot read the cluster: The connection"] = live.check()
    (live.folder / "kubectl").unlink()
    results["kubectl, which is not on PATH"] = live.check()
    for message, result in results.items():
        assert result.status == 2
        assert message in result.err


def test_the_role_grants_just_what_is_read():
    role = yaml.safe_load((Path(__file__).parents[2] / "deploy/check-role.yaml").read_text())
    single, *lists = role["rules"]
    assert single["resources"] == ["pods", "pods/log", "configmaps", "namespaces"]
    assert [rule["verbs"] for rule in role["rules"]] == [["get"]] + [["list"]] * len(lists)
    assert {rule["apiGroups"][0]: " ".join(rule["resources"]) for rule in lists} == RESOURCES
