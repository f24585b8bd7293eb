"""The init container that brings kvfence to an engine's stock image."""

import json
import shutil
import sys
import venv

import pytest
import yaml

from tests.deploy.tools import DEPLOY, needs, read_yaml, run, succeed

PATCH = DEPLOY / "engines/stock-image.yaml"
POD = read_yaml(PATCH)["spec"]["template"]["spec"]
LOAD = """
import json, sys
from importlib.metadata import entry_points
groups = ("sglang.srt.plugins", "vllm.general_plugins")
found = [point.load() for group in groups for point in entry_points(group=group)]
print(json.dumps([[function.__code__.co_filename for function in found], sys.path]))
"""


def copy_step(volume):
    """The init container's own command, with `volume` for its mount."""
    (container,) = POD["initContainers"]
    _, *words, target = container["command"]
    assert container["volumeMounts"][0]["mountPath"] == target
    assert POD["containers"][0]["volumeMounts"][0]["mountPath"] == target
    return run(sys.executable, *words, volume)


@pytest.fixture(scope="module")
def volume(tmp_path_factory):
    folder = tmp_path_factory.mktemp("volume")
    for _ in range(2):  # a restarted pod keeps its volume
        assert copy_step(folder).returncode == 0
    return folder


def test_only_kvfence_is_copied_and_each_mount_has_its_file(volume):
    assert {path.name.partition("-")[0] for path in (volume / "lib").iterdir()} == {"kvfence"}
    _, *files = POD["containers"][0]["volumeMounts"]
    assert [(volume / mount["subPath"]).is_file() for mount in files] == [True, True]


def test_a_bare_python_loads_the_plugins_and_keeps_its_own_path_first(volume, tmp_path):
    venv.create(tmp_path / "image", symlinks=True)
    python, env = tmp_path / "image/bin/python", {"PYTHONPATH": str(tmp_path / "own")}
    plugins, before = json.loads(succeed(python, "-Bc", LOAD, env=env, cwd=tmp_path))
    assert (plugins, env["PYTHONPATH"] in before) == ([], True)
    shutil.copy(volume / "kvfence.pth", *tmp_path.glob("image/lib/*/site-packages"))
    plugins, after = json.loads(succeed(python, "-Bc", LOAD, env=env, cwd=tmp_path))
    assert plugins == [str(volume / "lib/kvfence/guard/plugin.py")] * 2
    assert after == [*before, str(volume / "lib")]


def test_a_volume_that_is_not_mounted_stops_the_pod(tmp_path):
    done = copy_step(tmp_path / "absent")
    assert (done.returncode, done.stderr.count("\n")) == (1, 1)


@needs("kustomize")
def test_check_finds_one_guarded_engine_in_the_patched_manifest(tmp_path):
    head = {"apiVersion": "apps/v1", "kind": "Deployment", "metadata": {"name": "chat"}}
    engine = {
        "name": "sglang",
        "image": "lmsysorg/sglang:v0.5.23",
        "command": ["python3", "-m", "sglang.launch_server", "--model-path=m"],
    }
    guard = read_yaml(DEPLOY / "engines/sglang.yaml")
    del guard["spec"]["template"]["spec"]["containers"][0]["image"]
    patches = [{"patch": json.dumps(head | patch)} for patch in (read_yaml(PATCH), guard)]
    files = {
        "chat.yaml": head | {"spec": {"template": {"spec": {"containers": [engine]}}}},
        "kustomization.yaml": {"resources": ["chat.yaml"], "patches": patches},
    }
    for name, content in files.items():
        (tmp_path / name).write_text(yaml.safe_dump(content))
    (tmp_path / "patched.yaml").write_text(succeed("kustomize", "build", tmp_path))
    done = run(sys.executable, "-m", "kvfence", "check", tmp_path / "patched.yaml", "--format=json")
    findings = json.loads(done.stdout)["findings"]
    # A manifest shows that the guard was asked for. Only a log or metrics show that it loaded.
    (asked,) = (finding for finding in findings if finding["id"] == "guard-inactive")
    assert asked["verdict"] == "inconclusive"
    assert {f["subject"] for f in findings if f["verdict"] != "skipped"} == {asked["subject"]}
