"""`check` against kustomize and Compose: whatever it claims to know is in their output."""

import json
import os
import random

import yaml

from kvfence.check.inputs import read_inputs
from tests.deploy.tools import needs, run

SEEDS = int(os.environ.get("KVFENCE_SEEDS", "60"))
IMAGE = "vllm/vllm-openai"
CONTAINER = "/spec/template/spec/containers/0"
TARGETS = {
    "kind": ["Deployment", "Deploy", "Deployment|StatefulSet"],
    "name": ["a", "b", "a|b", "p-.*", "p-a", "[ab]", ".", "(a)+"],
    "namespace": ["prod", "default", "staging", "pro.*"],
    "group": ["apps", "batch"],
    "version": ["v1", "v2"],
    "labelSelector": ["app=a", "app!=a", "app in (a, c)", "app notin (b)", "!tier", "tier,app==b"],
    "annotationSelector": ["note=a", "note"],
}


def some(rng, choices, chance):
    return {key: rng.choice(values) for key, values in choices.items() if rng.random() < chance}


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(content if isinstance(content, str) else json.dumps(content))


def claims(node):
    """The host flag, the version and three variables. None where it is unknown."""
    host = node.flags["host"].value if "host" in node.flags else node.all_flags and "unset"
    env = [node.env[v].value if v in node.env else node.all_env and "unset" for v in "ABC"]
    found = [host, node.version and node.version.value, *env]
    return [value if isinstance(value, str) else None for value in found]


def compare(folder, real, files):
    """Whether each value was known, after asserting that the known ones are right."""
    nodes = {node.name: node for node in read_inputs([str(folder)])[0].nodes}
    known = []
    for name, (words, image, env) in real.items():
        host = words[words.index("--host") + 1] if "--host" in words else "unset"
        truth = [host, image.rpartition(":v")[2], *(env.get(v, "unset") for v in "ABC")]
        claimed = claims(nodes[name]) if name in nodes else [None] * 5
        assert all(c in (None, t) for c, t in zip(claimed, truth, strict=True)), (
            f"{name}: {claimed} {truth}\n{files}"
        )
        known += [claim is not None for claim in claimed]
    return known


def workload(name, namespace, container, **metadata):
    metadata |= {"name": name} | ({"namespace": namespace} if namespace else {})
    spec = {"template": {"spec": {"containers": [{"name": "main", **container}]}}}
    return {"apiVersion": "apps/v1", "kind": "Deployment", "metadata": metadata, "spec": spec}


def patch(rng, namespace):
    value, variable = f"x{rng.randrange(99)}", rng.choice("ABC")
    entry = rng.choice([{"value": value}, {"value": value}, {"$patch": "delete"}])
    env = [{"name": variable, **entry}]
    change = rng.choice([{"args": ["--model=m", "--host", value]}, {"env": env}, {"env": []}])
    merge = workload(rng.choice("ab"), namespace, change, labels=some(rng, {"tier": ["1"]}, 0.3))
    operation = rng.choice(
        [{"op": "replace", "path": f"{CONTAINER}/args/2", "value": value}] * 4
        + [{"op": "add", "path": f"{CONTAINER}/env/0/value", "value": value}] * 3
        + [{"op": "remove", "path": f"{CONTAINER}/env/0"}]
        + [{"op": "copy", "from": "/metadata/name", "path": f"{CONTAINER}/args/2"}]
    )
    target = {"target": {"kind": "Deployment"} | some(rng, TARGETS, 0.2)}
    body, extra = rng.choice([(merge, {}), (merge, target), ([operation], target)])
    return {"patch": yaml.safe_dump(body), **extra}


def layer(rng, namespace):
    generator = {"name": "settings", "namespace": namespace, "literals": ["C='new'"]}
    target = {"kind": "Deployment", "name": rng.choice(["a", "p-a"])} | some(rng, TARGETS, 0.2)
    late = json.dumps([{"op": "replace", "path": f"{CONTAINER}/args/2", "value": "late"}])
    replacement = {
        "source": {"kind": "ConfigMap", "fieldPath": "kind"},
        "targets": [
            {
                "select": {"kind": "Deployment"},
                "fieldPaths": ["spec.template.spec.containers.0.args.2"],
            }
        ],
    }
    fields = {
        "namespace": ["staging", "prod"],
        "namePrefix": ["p-"],
        "nameSuffix": ["-s"],
        "commonLabels": [{"tier": "1"}, {"app": "c"}],
        "labels": [[{"pairs": {"app": "b"}}]],
        "commonAnnotations": [{"note": "a"}],
        "images": [[{"name": n, "newTag": "v0.12.0"}] for n in (IMAGE, "vllm", f"{IMAGE}:v0.11.0")],
        "configMapGenerator": [[generator | {"behavior": b}] for b in ("merge", "replace")],
        "patchesJson6902": [[{"target": target, "patch": late}]],
    }
    patches = {"patches": [patch(rng, namespace) for _ in range(rng.randrange(3))]}
    return some(rng, fields, 0.25) | patches | some(rng, {"replacements": [[replacement]]}, 0.04)


def overlays(rng):
    namespace = rng.choice(["", "prod"])
    engine = {
        "image": f"{IMAGE}:v0.11.0",
        "args": ["--model=m", "--host", "base"],
        "env": [{"name": "A", "value": "a"}, {"name": "B", "value": "b"}],
        "envFrom": [{"configMapRef": {"name": "settings"}}],
    }
    metadata = {"name": "settings"} | ({"namespace": namespace} if namespace else {})
    settings = {"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": {"C": "c"}}
    component = {"apiVersion": "kustomize.config.k8s.io/v1alpha1", "kind": "Component"}
    resources = {f"{n}.yaml": workload(n, namespace, engine, labels={"app": n}) for n in "ab"}
    resources["settings.yaml"] = settings
    top = {"resources": ["../base"], "components": ["../part"]}
    return {f"base/{name}": content for name, content in resources.items()} | {
        "base/kustomization.yaml": {"resources": list(resources)} | layer(rng, namespace),
        "part/kustomization.yaml": component | layer(rng, namespace),
        "top/kustomization.yaml": top | layer(rng, namespace),
    }


@needs("kustomize")
def test_overlays_agree_with_kustomize(tmp_path):
    known = []
    for seed in range(SEEDS):
        write(tmp_path, files := overlays(random.Random(seed)))
        built = list(yaml.safe_load_all(run("kustomize", "build", tmp_path / "top").stdout))
        stores = {item["metadata"]["name"]: item["data"] for item in built if "data" in item}
        real = {}
        for item in (item for item in built if item["kind"] == "Deployment"):
            [main] = item["spec"]["template"]["spec"]["containers"]
            env = stores[main["envFrom"][0]["configMapRef"]["name"]]
            env = env | {entry["name"]: entry.get("value", "") for entry in main.get("env", [])}
            real[item["metadata"]["name"]] = (main["args"], main["image"], env)
        known += compare(tmp_path, real, files)
    assert sum(known) > len(known) * 0.6 > SEEDS * 3


VALUES = ["x", "y", "${A}", "$B", "${A:-d}", "${B-d}", "${A:+p}", "${Z:-${B:-n}}", "$$A", "${A}-$C"]
LINES = ["{}={}"] * 6 + ['{}="{}"', "{}='{}'", "export {}={} # note", "{} = {}", "# {}={}"] * 2
LINES += ["{}: {}", '{}="{}\\n"', 'Z="\n{}={}\n"', "{}=", "{}={}#tail"]


def env_file(rng):
    lines = (rng.choice(LINES).format(rng.choice("ABC"), rng.choice(VALUES)) for _ in range(3))
    return "\n".join(lines) + "\n"


def service(rng):
    value, variable = rng.choice(VALUES), rng.choice("ABC")
    lines = [f"--model m --host '{value}'", f"--model m ; --host {value}", "!reset null"]
    fields = {
        "command": [*lines, json.dumps(["--model=m", "--host", value])],
        "environment": [
            *(f'{tag} {{{variable}: "{value}"}}' for tag in ("", "", "!override")),
            *[f'["{variable}={value}"]', f"[{variable}]", f"{{{variable}: !reset null}}"],
            "!reset {}",
        ],
        "env_file": ["one.env", "[two.env]", "[two.env, one.env]", "!override [one.env]", "[]"],
        "image": [f"{IMAGE}:v0.12.0", f"{IMAGE}:${{TAG:-v0.13.0}}"],
    }
    return some(rng, fields, 0.5)


def services(**named):
    lines = ["services:"]
    for name, fields in named.items():
        lines += [f"  {name}:", "    init: true", *(f"    {k}: {v}" for k, v in fields.items())]
    return "\n".join(lines)


def project(rng):
    image = {"image": f"{IMAGE}:v0.11.0"}
    parents = ["first", "{file: common.txt, service: p}", "{file: sub/common.txt, service: p}"]
    second = image | service(rng) | some(rng, {"extends": parents}, 0.7)
    files = {
        name: env_file(rng) for name in (".env", "one.env", "two.env", "sub/one.env", "sub/two.env")
    }
    files["compose.yaml"] = services(first=image | service(rng), second=second)
    files["common.txt"] = files["sub/common.txt"] = services(p=image | service(rng))
    if rng.random() < 0.5:
        changed = {rng.choice(["first", "first", "second"]): service(rng) | {"ports": "[]"}}
        files[rng.choice(["", "", "", "docker-"]) + "compose.override.yaml"] = services(**changed)
    return files


@needs("docker-compose")
def test_projects_agree_with_compose(tmp_path):
    known = []
    for seed in range(SEEDS):
        write(folder := tmp_path / f"p{seed}", files := project(random.Random(seed)))
        env = {"PATH": os.environ["PATH"], "HOME": str(tmp_path)}
        output = run("docker-compose", "config", cwd=folder, env=env).stdout.replace("$$", "$")
        real = {
            name: (found.get("command") or [], found["image"], found.get("environment", {}))
            for name, found in yaml.safe_load(output or "services: {}")["services"].items()
        }
        known += compare(folder, real, files)
    assert sum(known) > len(known) * 0.4 > SEEDS * 2
