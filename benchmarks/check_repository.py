"""`kvfence check` on a large repository, against libyaml's parse of the same YAML.

    python -m benchmarks.check_repository [--keep FOLDER]

The repository is generated in the shape of KServe's: an install bundle for each release, with huge
CRDs around a few real objects; scripts with the same YAML in here-documents; a Helm chart of the
CRDs; OpenAPI documents, test data, images and thousands of small files. One bundle holds an exposed
engine, after its CRDs. Exits 1 if the check takes 15 s of CPU or 300 MB, or does not report that
engine on its own line.
"""

import argparse
import json
import random
import sys
import tempfile
import time
from pathlib import Path

import yaml

from benchmarks.check_logs import measure

BUNDLES, SCRIPTS, SMALL_FILES = 42, 12, 3000
MAX_SECONDS, MAX_MEGABYTES = 15, 300

RUNTIME = """\
apiVersion: serving.kserve.io/v1alpha1
kind: ClusterServingRuntime
metadata:
  name: runtime-{n}
spec:
  supportedModelFormats:
  - {{name: format-{n}, version: "1", autoSelect: true}}
  containers:
  - name: kserve-container
    image: {image}
    args: [--model=/mnt/models, --port=8080]
    resources:
      limits: {{cpu: "1", memory: 2Gi}}
"""
WORKLOAD = """\
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {name}
  namespace: system
  labels: {{app: {name}, tier: control}}
spec:
  selector:
    matchLabels: {{app: {name}}}
  template:
    metadata:
      labels: {{app: {name}}}
    spec:
      containers:
      - name: main
        image: {image}
        command: {command}
        env:
        - name: POD_NAMESPACE
          valueFrom:
            fieldRef: {{fieldPath: metadata.namespace}}
        ports:
        - {{containerPort: 8000, name: http}}
        resources:
          limits: {{cpu: 100m, memory: 300Mi}}
"""
SERVICE = """\
apiVersion: v1
kind: Service
metadata: {{name: {name}, namespace: system}}
spec:
  type: {type}
  selector: {{app: {name}}}
  ports:
  - {{port: 80, targetPort: 8000}}
"""
FUNCTION = """\
install_part_{n}() {{
    if kubectl get deployment part-{n} -n "${{NAMESPACE}}" &>/dev/null; then
        echo "Part {n} is there already"
        return 0
    fi
    helm upgrade -i part-{n} "oci://registry.example/part-{n}" --version "${{VERSION}}" --wait
    kubectl wait --timeout=2m -n "${{NAMESPACE}}" deployment/part-{n} --for=condition=Available
}}
"""
ENGINE = "vllm/vllm-openai:v0.20.0"


def schema(depth: int) -> dict[str, object]:
    if not depth:
        return {"type": "string", "description": "Passed to the runtime, such as vllm."}
    names = ("containers", "image", "args", "env", "command", "volumes")
    fields = {name: schema(depth - 1) for name in names}
    return {"type": "object", "x-kubernetes-patch-merge-key": "name", "properties": fields}


def definitions() -> str:
    body = yaml.dump(schema(4), Dumper=yaml.CSafeDumper).replace("\n", "\n        ").rstrip()
    return "---\n".join(
        "apiVersion: apiextensions.k8s.io/v1\nkind: CustomResourceDefinition\n"
        f"metadata:\n  name: kind{n}s.serving.example\nspec:\n  group: serving.example\n"
        f"  versions:\n  - name: v1\n    schema:\n      openAPIV3Schema:\n        {body}\n"
        "    served: true\n"
        for n in range(12)
    )


def role(name: str) -> str:
    rule = "- apiGroups:\n  - apps\n  resources:\n  - deployments\n  verbs:\n  - get\n  - list\n"
    head = "apiVersion: rbac.authorization.k8s.io/v1\nkind: ClusterRole\n"
    return f"{head}metadata:\n  name: {name}\nrules:\n{rule * 20}"


def controller(name: str) -> list[str]:
    workload = WORKLOAD.format(name=name, image="example/controller:v1", command="[/manager]")
    return [role(name), workload, SERVICE.format(name=name, type="ClusterIP")]


def write_repository(root: Path) -> tuple[Path, int]:
    """Return the file and the line of the exposed engine's image."""

    def write(name: str, content: str | bytes) -> Path:
        (path := root / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    crds, rng = definitions(), random.Random(0)
    images = [ENGINE.replace("20", "21"), *(f"example/server-{n}:v1" for n in range(11))]
    runtimes = [RUNTIME.format(n=n, image=image) for n, image in enumerate(images)]
    controllers = [document for n in range(8) for document in controller(f"controller-{n}")]
    bundle = "---\n".join([crds, *controllers, *runtimes])
    for n in range(BUNDLES):
        write(f"install/v0.{n}.0/bundle.yaml", bundle)
    parts = range(150)
    script = "#!/bin/bash\nset -e\n" + "".join(FUNCTION.format(n=n) for n in parts)
    script += f"manifests() {{\n    cat <<'MANIFESTS'\n{bundle}MANIFESTS\n}}\n"
    script += "".join(f"install_part_{n}\n" for n in parts) + "manifests | kubectl apply -f -\n"
    for n in range(SCRIPTS):
        write(f"install/v0.{n}.0/install.sh", script)
    for n in range(3):
        write(
            f"charts/crds-{n}/templates/crds.yaml",
            f"{{{{- if .Values.on }}}}\n{crds}{{{{- end }}}}\n",
        )
        api = {"swagger": "2.0", "info": {"title": "vllm"}, "paths": {}, "definitions": schema(5)}
        write(f"api/v{n}/swagger.json", json.dumps(api, indent=1))
    for n in range(10):
        pixels = [[rng.randrange(256) for _ in range(500)] for _ in range(500)]
        write(f"test/data/input-{n}.json", json.dumps({"instances": pixels}))
        write(f"docs/images/decode-{n}.png", b"\x89PNG\r\n\x1a\n\0" + rng.randbytes(10**6))
    for n in range(SMALL_FILES // 3):
        write(f"samples/{n // 10}/sample-{n}.yaml", controller(f"sample-{n}")[n % 3])
        write(f"pkg/{n // 10}/metrics_{n}.go", "package serving // vllm\n" * 200)
        write(f"python/{n // 10}/notes-{n}.txt", "numpy==2.0.0 \\\n    --hash=sha256:00\n" * 50)
    engine = WORKLOAD.format(name="chat", image=ENGINE, command="[vllm, serve, org/model]")
    text = "---\n".join([bundle, engine, SERVICE.format(name="chat", type="LoadBalancer")])
    return write("install/latest/bundle.yaml", text), text.count("\n", 0, text.index(ENGINE)) + 1


def parse_seconds(paths: list[Path]) -> float:
    """libyaml's time, with no Python object made for an event."""
    started = time.process_time()
    for path in paths:
        yaml.CSafeLoader(path.read_bytes()).raw_parse()
    return time.process_time() - started


def main() -> int:
    parser = argparse.ArgumentParser(description="Time kvfence check on a large repository.")
    parser.add_argument("--keep", type=Path, help="write the repository here, and leave it")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        root = options.keep or Path(folder)
        path, line = write_repository(root)
        sizes = {p: p.stat().st_size for p in root.rglob("*") if p.is_file()}
        manifests = [p for p in sizes if p.suffix == ".yaml"]
        peer = parse_seconds([p for p in manifests if "templates" not in p.parts])
        command = (sys.executable, "-m", "kvfence", "check", str(root), "--format", "json")
        seconds, memory, output = measure(*command)
    places = (place for f in json.loads(output)["findings"] for place in f["locations"])
    found = any(place["file"] == str(path) and abs(place["line"] - line) < 3 for place in places)
    in_yaml = sum(map(sizes.__getitem__, manifests))
    print(
        f"{len(sizes):,} files, {sum(sizes.values()) / 1e6:.0f} MB, {in_yaml / 1e6:.0f} MB of YAML"
    )
    print(f"libyaml        {peer:6.2f} s")
    print(f"kvfence check  {seconds:6.2f} s  {seconds / peer:.1f} times libyaml  {memory:.0f} MB")
    print(f"exposed engine {'reported' if found else 'NOT REPORTED'}")
    return 0 if found and seconds < MAX_SECONDS and memory < MAX_MEGABYTES else 1


if __name__ == "__main__":
    sys.exit(main())
