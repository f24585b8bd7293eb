"""The images, and the patches for engines' pods."""

import re
import tomllib

import pytest

from kvfence.guard.settings import Mode, read_settings
from tests.deploy.tools import DEPLOY, ROOT, parse, read_yaml


@pytest.fixture(params=["sglang", "vllm"])
def engine(request):
    patch = read_yaml(DEPLOY / f"engines/{request.param}.yaml")
    (container,) = patch["spec"]["template"]["spec"]["containers"]
    return container


def test_the_guard_accepts_a_patchs_variables(engine):
    secret = "from-a-secret-of-the-cluster"
    settings = read_settings({item["name"]: item.get("value", secret) for item in engine["env"]})
    assert (settings.mode, settings.key) == (Mode.ENFORCE, secret.encode())


def test_a_patchs_gate_asks_its_own_node_once(engine):
    program, *words = engine["startupProbe"]["exec"]["command"]
    given = parse(words)
    assert (program, words[0], given["wait"]) == ("kvfence", "gate", 0)
    assert given["url"] == f"http://127.0.0.1:{engine['ports'][0]['containerPort']}"


def test_a_patchs_probes_have_one_handler_and_no_directive(engine):
    # With `$patch: replace`, kubectl silently drops a probe that the pod does not already have.
    for probe in (engine["startupProbe"], engine["readinessProbe"]):
        assert "$patch" not in probe
        assert sum(probe[handler] is not None for handler in ("exec", "httpGet", "tcpSocket")) == 1


def test_the_images_context_has_all_that_the_wheel_needs_and_no_more():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    lines = (ROOT / ".dockerignore").read_text().splitlines()
    kept = {line[1:] for line in lines if line.startswith("!")}
    assert "*" in lines
    assert kept == {"src", "pyproject.toml", "constraints.txt", "LICENSE", project["readme"]}


def test_the_image_runs_as_the_charts_user():
    (user,) = re.findall(r"^USER ([1-9]\d*):", (ROOT / "Dockerfile").read_text(), re.MULTILINE)
    assert read_yaml(DEPLOY / "helm/kvfence/values.yaml")["userId"] == int(user)
