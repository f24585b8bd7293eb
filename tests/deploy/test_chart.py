"""The Helm chart: what it renders must be what kvfence reads."""

import hashlib
import json
import re
from datetime import datetime

import pytest
import yaml
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from kvfence import __version__
from kvfence.gateway.config import load
from kvfence.gateway.settings import ConfigFile
from kvfence.watch.settings import parse_address, parse_duration
from tests.deploy.tools import DEPLOY, needs, parse, read_yaml, run, succeed

CHART = DEPLOY / "helm/kvfence"
EXAMPLE = DEPLOY / "helm/example-values.yaml"
SECRETS = {"secret": b"the-current-secret-of-salts", "old": b"the-previous-secret-of-salts"}
EVERYTHING = {
    "image": {"pullSecrets": ["pull"]},
    "gateway": {
        "previousSecret": {"name": "kvfence-gateway", "key": "old"},
        "tlsSecret": "certificate",
        "secretEnv": {"ROUTER_KEY": {"name": "router", "key": "key"}},
        "volumes": [{"name": "tokenizer", "emptyDir": {}}],
        "volumeMounts": [{"name": "tokenizer", "mountPath": "/tokenizer"}],
        "config": {
            "rotate_days": 0.5,
            "classes": {"pii.eu": "no-reuse"},
            "limits": {"bytes_in_flight": 2**33, "shutdown_seconds": 120},
            "upstream": [{"url": "http://router:1", "key_env": "ROUTER_KEY", "verify_salt": False}],
            "tenant": [{"id": 'ä "b" <c> \\', "key": [{"sha256": "a" * 64, "class": "pii.eu"}]}],
        },
    },
    "watch": {"url": "https://llm.example", "historyClaim": "kept", "extraArgs": ["--route=chat"]},
}
SCRAPER = {"namespace": "monitoring", "labels": {"app": "prometheus"}}
NOTES = {"annotations": {"on": "deployment"}, "podAnnotations": {"on": "pod"}}
ZONE = {"key": "zone", "operator": "In", "values": ["a"]}
NODES = {"nodeSelectorTerms": [{"matchExpressions": [ZONE]}]}
AFFINITY = {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": NODES}}
OPERATED = {
    "userId": "platform",
    "gateway": {
        **NOTES,
        "affinity": AFFINITY,
        "autoscaling": {"enabled": True, "maxReplicas": 5},
        "service": {"annotations": {"on": "service"}},
        "topologySpreadConstraints": [
            {"maxSkew": 1, "topologyKey": "zone", "whenUnsatisfiable": "DoNotSchedule"}
        ],
    },
    "watch": {**NOTES, "affinity": AFFINITY},
    "networkPolicy": {
        "engines": {
            "namespace": "models",
            "pods": [{"app": "router"}, {"app": "sglang"}],
            "admit": [SCRAPER],
        }
    },
}


def template(folder, values):
    """Render the example, with real hashes for its stand-ins, and `values` on top."""
    example = re.sub(
        r"HASH_OF_\w+",
        lambda name: hashlib.sha256(name[0].encode()).hexdigest(),
        EXAMPLE.read_text(),
    )
    (folder / "example.yaml").write_text(example)
    (folder / "more.json").write_text(json.dumps(values))
    return run("helm", "template", "kv", CHART, "-f", "example.yaml", "-f", "more.json", cwd=folder)


def render(folder, values):
    done = template(folder, values)
    assert done.returncode == 0, done.stderr
    return {(o["kind"], o["metadata"]["name"]): o for o in yaml.safe_load_all(done.stdout) if o}


def pod(objects, part):
    return objects["Deployment", f"kv-{part}"]["spec"]["template"]["spec"]


def start_gateway(objects, folder, secrets):
    """Lay out the pod's volume as the kubelet would, and load what its command line names."""
    spec = pod(objects, "gateway")
    for source in spec["volumes"][0]["projected"]["sources"]:
        if "configMap" in source:
            for name, text in objects["ConfigMap", source["configMap"]["name"]]["data"].items():
                (folder / name).write_text(text)
        else:
            for item in source["secret"]["items"]:
                (folder / item["path"]).write_bytes(secrets[item["key"]])
    (container,) = spec["containers"]
    path = str(parse(container["args"])["config"])
    return load(folder / path.removeprefix(container["volumeMounts"][0]["mountPath"] + "/"))


def certificate():
    key, name, day = ec.generate_private_key(ec.SECP256R1()), x509.Name([]), datetime(2026, 1, 1)
    signed = x509.CertificateBuilder(name, name, key.public_key(), 1, day, day)
    pem, form = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8
    return {
        "tls.crt": signed.sign(key, hashes.SHA256()).public_bytes(pem),
        "tls.key": key.private_bytes(pem, form, serialization.NoEncryption()),
    }


@pytest.fixture(scope="module")
def example(tmp_path_factory):
    return render(tmp_path_factory.mktemp("example"), {})


@pytest.fixture(scope="module")
def everything(tmp_path_factory):
    return render(tmp_path_factory.mktemp("everything"), EVERYTHING)


@pytest.fixture(scope="module")
def operated(tmp_path_factory):
    return render(tmp_path_factory.mktemp("operated"), OPERATED)


def test_the_chart_is_for_this_release():
    assert read_yaml(CHART / "Chart.yaml")["appVersion"] == __version__


def test_each_gateway_setting_is_the_users_or_the_charts():
    schema = json.loads((CHART / "values.schema.json").read_text())
    users = schema["properties"]["gateway"]["properties"]["config"]["properties"].keys()
    charts = {"version", "listen", "metrics_listen", "workers", "tls"}
    assert users == {name for name in ConfigFile.__struct_fields__ if "secret" not in name} - charts


@needs("helm")
def test_helm_lints_the_chart():
    assert "0 chart(s) failed" in succeed("helm", "lint", "--strict", CHART, "-f", EXAMPLE)


@needs("helm")
def test_the_examples_gateway_loads_and_listens_on_its_ports(example, tmp_path):
    config = start_gateway(example, tmp_path, SECRETS)
    ports = {
        p["name"]: p["containerPort"] for p in pod(example, "gateway")["containers"][0]["ports"]
    }
    assert config.listen == ("0.0.0.0", ports["http"])
    assert config.metrics_listen == ("0.0.0.0", ports["metrics"])
    assert (config.secret, config.previous_secret, config.ssl) == (SECRETS["secret"], None, None)
    assert [tenant.id for tenant in config.settings.tenant] == ["acme", "watch-a", "watch-b"]


@needs("helm")
def test_every_kind_of_value_reaches_the_gateway(everything, tmp_path, monkeypatch):
    spec = pod(everything, "gateway")
    (container,) = spec["containers"]
    monkeypatch.setenv(container["env"][0]["name"], "the-routers-key")
    config = start_gateway(everything, tmp_path, SECRETS | certificate())
    settings = config.settings
    assert config.previous_secret == SECRETS["old"]
    assert config.upstream_keys == {"router:1": "the-routers-key"}
    assert (settings.limits.bytes_in_flight, settings.rotate_days) == (2**33, 0.5)
    assert (settings.tenant[0].id, settings.upstream[0].verify_salt) == ('ä "b" <c> \\', False)
    assert config.ssl
    assert container["readinessProbe"]["httpGet"]["scheme"] == "HTTPS"
    assert spec["terminationGracePeriodSeconds"] > settings.limits.shutdown_seconds


@needs("helm")
def test_the_watch_audits_through_the_gateway(example):
    spec = pod(example, "watch")
    (container,) = spec["containers"]
    given = parse(container["args"])
    port = example["Service", "kv-gateway"]["spec"]["ports"][0]["port"]
    assert given["url"] == f"http://kv-gateway:{port}/v1"
    assert spec["initContainers"][0]["command"][-1] == f"http://kv-gateway:{port}/readyz"
    assert list(given["key_env"]) == [item["name"] for item in container["env"]]
    assert parse_address(given["listen"]) == ("0.0.0.0", container["ports"][0]["containerPort"])
    assert (parse_duration("--every", given["every"]), given["daily_budget"]) == (21_600, 5_000_000)


@needs("helm")
def test_a_watch_of_another_url_keeps_histories_on_its_volume(everything):
    spec = pod(everything, "watch")
    (container,) = spec["containers"]
    given = parse(container["args"])
    assert (given["url"], list(given["route"])) == ("https://llm.example", ["chat"])
    assert str(given["history_dir"]) == container["volumeMounts"][0]["mountPath"]
    assert "initContainers" not in spec


@needs("helm")
@pytest.mark.parametrize("part", ["gateway", "watch"])
def test_pods_have_no_privilege_and_private_metrics(example, part):
    spec = pod(example, part)
    assert spec["securityContext"]["runAsNonRoot"]
    assert not spec["automountServiceAccountToken"]
    for container in spec["containers"] + spec.get("initContainers", []):
        assert container["securityContext"] == {
            "allowPrivilegeEscalation": False,
            "readOnlyRootFilesystem": True,
            "capabilities": {"drop": ["ALL"]},
        }
    rules = example["NetworkPolicy", f"kv-{part}"]["spec"]["ingress"]
    assert all(rule["ports"] == [{"port": "http"}] for rule in rules if "from" not in rule)


@needs("helm")
@pytest.mark.parametrize("part", ["gateway", "watch"])
def test_placement_annotations_and_the_user_reach_each_pod(example, operated, part):
    deployment = operated["Deployment", f"kv-{part}"]
    assert deployment["metadata"]["annotations"] == {"on": "deployment"}
    assert deployment["spec"]["template"]["metadata"]["annotations"]["on"] == "pod"
    assert pod(operated, part)["affinity"] == AFFINITY
    assert pod(operated, part)["securityContext"].keys() == {"runAsNonRoot", "seccompProfile"}
    assert pod(example, part)["securityContext"]["runAsUser"] == 65532


@needs("helm")
def test_an_autoscaler_owns_the_count_of_gateways(example, operated):
    deployment = operated["Deployment", "kv-gateway"]["spec"]
    scaler = operated["HorizontalPodAutoscaler", "kv-gateway"]["spec"]
    assert (scaler["minReplicas"], scaler["maxReplicas"]) == (2, 5)
    assert "replicas" not in deployment
    assert ("HorizontalPodAutoscaler", "kv-gateway") not in example
    (spread,) = pod(operated, "gateway")["topologySpreadConstraints"]
    assert spread["labelSelector"] == deployment["selector"]


@needs("helm")
def test_engines_admit_the_gateway_each_other_and_the_scraper_only(example, operated):
    gateway = operated["Deployment", "kv-gateway"]
    engines = OPERATED["networkPolicy"]["engines"]["pods"]
    for index, labels in enumerate(engines):
        policy = operated["NetworkPolicy", f"kv-engines-{index}"]
        assert policy["metadata"]["namespace"] == "models"
        assert policy["spec"]["podSelector"] == {"matchLabels": labels}
        (rule,) = policy["spec"]["ingress"]
        assert "ports" not in rule
        assert [
            (*peer["namespaceSelector"]["matchLabels"].values(), peer["podSelector"]["matchLabels"])
            for peer in rule["from"]
        ] == [
            (gateway["metadata"]["namespace"], gateway["spec"]["template"]["metadata"]["labels"]),
            *(("models", each) for each in engines),
            tuple(SCRAPER.values()),
        ]
    assert ("NetworkPolicy", "kv-engines-0") not in example


@needs("helm")
@pytest.mark.parametrize(
    ("values", "named"),
    [
        ({"image": {"repository": ""}}, "repository"),
        ({"gateway": {"replica": 3}}, "replica"),
        ({"gateway": {"config": {"secret_env": "SECRET"}}}, "secret_env"),
        ({"gateway": {"config": {"upstream": []}}}, "set gateway.config.upstream"),
        ({"gateway": {"secret": None}}, "set gateway.secret"),
        ({"gateway": {"enabled": False}}, "set watch.url"),
        ({"watch": {"keys": ["sk-not-a-reference"]}}, "keys"),
        ({"watch": {"keys": []}}, "set watch.keys"),
        ({"userId": 0}, "userId"),
        ({"gateway": {"autoscaling": {"enabled": True, "minReplicas": 9}}}, "above maxReplicas"),
        ({"networkPolicy": {"engines": {"pods": [{}]}}}, "pods"),
        ({"networkPolicy": {"engines": {"admit": [SCRAPER]}}}, "set networkPolicy.engines.pods"),
        ({"networkPolicy": OPERATED["networkPolicy"] | {"enabled": False}}, "needs networkPolicy"),
    ],
)
def test_bad_values_are_refused_by_name(tmp_path, values, named):
    done = template(tmp_path, values)
    assert done.returncode != 0
    assert named in done.stderr
