"""`salt-dropped` on Dynamo's front end."""

import pytest

from kvfence.check.run import CheckOptions, run_check
from tests.check import inventories
from tests.check.test_deployments import compose, gateway, obj

IMAGE = "nvcr.io/nvidia/ai-dynamo/vllm-runtime:1.6.1"
PROVING = gateway("http://127.0.0.1:8000")
TRUSTING = PROVING + "verify_salt = false\n"
BY_HEADER = TRUSTING + 'salt_header = "x-tenant-id"\n'


def script(release="==1.6.1", worker="vllm", flags=""):
    return {
        "run.sh": f"""#!/bin/sh
pip install 'ai-dynamo[{worker}]{release}'
python -m dynamo.{worker} --model org/m &
python -m dynamo.frontend --http-host 127.0.0.1 {flags}
"""
    }


def composed(image=IMAGE, **more):
    commands = {"front": "python -m dynamo.frontend", "worker": "python -m dynamo.vllm --model m"}
    services = {n: {"image": image, "command": c, **more} for n, c in commands.items()}
    return {"a.yaml": compose(**services)}


def graph():
    def part(kind, **main):
        return {"componentType": kind, "extraPodSpec": {"mainContainer": {"image": IMAGE, **main}}}

    worker = part("worker", command=["python3", "-m", "dynamo.vllm"], args=["--model", "m"])
    spec = {"services": {"Frontend": part("frontend"), "Worker": worker}}
    return {"a.yaml": obj("DynamoGraphDeployment", "g", "prod", spec=spec)}


@pytest.fixture
def front_end(tmp_path):
    def run(files, *versions):
        for name, text in files.items():
            (tmp_path / name).write_text(text)
        options = CheckOptions([str(tmp_path)], ["vllm=0.31.0", *versions], salted=True)
        report = run_check(options)
        (name,) = (node["name"] for node in report.target["nodes"] if node["program"] == "router")
        (found,) = (f for f in report.findings if f.id == "salt-dropped" and name in f.names)
        return found

    return run


@pytest.mark.parametrize("files", [script(), composed(), graph(), script() | {"g.toml": TRUSTING}])
def test_a_salt_in_the_body_alone_fails(front_end, files):
    finding = front_end(files)
    assert finding.verdict == "fail"
    assert finding.evidence["routes"] == ["/v1/responses", "/v1/messages"]
    assert "x-tenant-id" in finding.summary


def test_the_version_can_be_given(front_end):
    assert front_end(script(""), "dynamo=1.6.1").verdict == "fail"


@pytest.mark.parametrize("settings", [PROVING, BY_HEADER])
def test_a_gateway_that_proves_the_salt_or_sends_the_header_passes(front_end, settings):
    assert front_end(script() | {"g.toml": settings}).verdict == "pass"


@pytest.mark.parametrize(
    "files",
    [
        script(""),
        script("==1.6.0"),
        script("==1.6.1.post1"),
        script("==1.6.2"),
        script(worker="sglang"),
        script(flags="--dyn-chat-processor vllm"),
        composed("acme/vllm-runtime:1.6.1"),
        script("==1.6.2") | {"g.toml": BY_HEADER},
        script(flags='"$@" --http-host 127.0.0.1') | {"g.toml": BY_HEADER},
        script(flags="--http-host 0.0.0.0") | {"g.toml": BY_HEADER},
    ],
)
def test_what_was_not_measured_is_inconclusive(front_end, files):
    assert front_end(files).verdict == "inconclusive"


@pytest.mark.parametrize(("more", "verdict"), [({}, "pass"), ({"env_file": "x"}, "inconclusive")])
def test_the_header_counts_only_if_the_environment_is_known(front_end, more, verdict):
    settings = {"g.toml": BY_HEADER.replace("127.0.0.1", "front")}
    assert front_end(composed(**more) | settings).verdict == verdict


@pytest.mark.parametrize(("program", "verdict"), [("dynamo", "inconclusive"), ("smg", "pass")])
def test_a_guard_that_requires_a_salt_cannot_tell_whose_it_is(program, verdict):
    env = {"KVFENCE_GUARD_REQUIRE_SALT": "1"}
    worker = inventories.vllm(env=env, more={"events": [inventories.GUARD]})
    router = inventories.router(program, "1.6.1")
    assert inventories.worst("salt-dropped", worker, router).verdict == verdict
