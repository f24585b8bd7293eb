import json

import pytest

from kvfence.check.facts import Fact, Position, Presumed, Program
from kvfence.check.run import CheckOptions, run_check
from kvfence.check.sources.programs import image_version


@pytest.mark.parametrize(
    ("program", "image", "version", "presumed"),
    [
        ("vllm", "vllm/vllm-openai:v0.22.0-cu129@sha256:0a", "0.22.0", False),
        ("sglang", "lmsysorg/sglang:v0.5.20-rc1", "0.5.20.rc1", False),
        ("vllm", "hub.example:5000/ml/vllm-openai:v0.22.0@sha256:0a", "0.22.0", True),
        ("vllm", "hub.example/team/patched-vllm:0.21.1-rocm", "0.21.1", True),
        ("vllm", "rocm/vllm:rocm7.0.0_vllm_0.11.1_20251103", "0.11.1", True),
        ("sglang", "hub.example/our-sgl:v0.4.10.post2.6e42e96-cu126", "0.4.10.post2", True),
        ("sglang-router", "hub.example/sgl-router:0.2.1", "0.2.1", True),
        ("sglang", "hub.example/sgl-router:0.2.1", None, False),
        ("sglang", "hub.example/mirror/sglang-runtime:0.8.1", None, False),
        ("sglang", "nvcr.io/nvidia/sglang:25.10-py3", None, False),
        ("sglang", "hub.example/vllm-openai:v0.5.4", None, False),
        ("vllm", "hub.example/lmcache/vllm-openai:v0.3.9", None, False),
        ("vllm", "ghcr.io/llm-d/llm-d-cuda:v0.5.0", None, False),
        ("vllm", "rayproject/ray-llm:2.50.0", None, False),
        ("vllm", "hub.example/vllm:3.2.2", None, False),
        ("vllm", "hub.example/vllm/server:0.2.0", None, False),
        ("vllm", "hub.example/vllm:0.22.0.dev4", None, False),
    ],
)
def test_a_tag_gives_the_engines_release_and_no_other_products(program, image, version, presumed):
    found = image_version(Fact(image, Position("f")), Program(program))
    assert (found and found.value, isinstance(found, Presumed)) == (version, presumed)


def check(folder, tags, *versions):
    for tag in tags:
        container = {"image": f"hub.example/vllm:{tag}", "command": ["vllm", "serve", "m"]}
        pod = {"kind": "Pod", "metadata": {"name": tag}, "spec": {"containers": [container]}}
        (folder / f"{tag}.json").write_text(json.dumps(pod))
    report = run_check(CheckOptions([str(folder)], versions))
    return report, {
        n["name"]: (n["version"], n["version_presumed"]) for n in report.target["nodes"]
    }


def test_the_report_says_that_it_presumed(tmp_path):
    report, nodes = check(tmp_path, ["v0.8.0"])
    assert nodes == {"v0.8.0": ("0.8.0", True)}
    [finding] = [f for f in report.findings if f.id == "engine-advisory"]
    assert (finding.verdict, "presumed" in finding.summary) == ("fail", True)


def test_a_given_version_corrects_a_presumed_one_unless_another_node_needs_it(tmp_path):
    assert check(tmp_path, ["v0.8.0"], "0.33.0")[1] == {"v0.8.0": ("0.33.0", False)}
    _, nodes = check(tmp_path, ["latest"], "0.33.0")
    assert nodes == {"v0.8.0": ("0.8.0", True), "latest": ("0.33.0", False)}


@pytest.mark.parametrize(("name", "version"), [("vllm-openai", "0.9.1"), ("vllm-mock", None)])
def test_aibrix_tags_its_engine_with_the_engines_release(name, version):
    image = Fact(f"aibrix.example/aibrix/{name}:v0.9.1", None)
    found = image_version(image, Program.VLLM)
    assert (found and found.value) == version
