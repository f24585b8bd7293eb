"""One command at a time: programs, flags, images and containers."""

import pytest

from kvfence.check.facts import Fact, Position, Program, Role, Unresolved
from kvfence.check.sources import yaml_tree
from kvfence.check.sources.engine_config import read_engine_config
from kvfence.check.sources.env_dump import read_env
from kvfence.check.sources.shell import read_script
from kvfence.check.sources.shell.run import read_command

AT = Position("pod.yaml")
DYNAMO_MODE = "DYN_VLLM_DISAGGREGATION_MODE=prefill"


def read(text, **files):
    return read_script("run.sh", text, lambda p: (p, files[p[:-5]]) if p[:-5] in files else None)


def node(text, **files):
    (only,) = read(text, **files).nodes
    return only


def flags(text, **files):
    return {name: fact.value for name, fact in node(text, **files).flags.items()}


@pytest.mark.parametrize(
    ("command", "program"),
    [
        ("python3 -u -m sglang.launch_server --model m", Program.SGLANG),
        ("sudo -u svc timeout 5h numactl -N 0 /opt/bin/sglang serve m", Program.SGLANG),
        ("exec uv run --with vllm vllm serve m", Program.VLLM),
        ("nohup $PY -m vllm.entrypoints.openai.api_server > log 2>&1 &", Program.VLLM),
        ("ssh gpu1 'cd /srv && vllm serve m'", Program.VLLM),
        ("srun -N1 tini -- bash -lc 'python -m dynamo.sglang'", Program.SGLANG),
        ("python -m dynamo.frontend", Program.DYNAMO),
        ("smg launch --port 1", Program.OTHER_ROUTER),
        ("python -m smg.launch_router", Program.SMG),
        ("docker run lmsysorg/sglang-router:v0.3.2 smg launch", Program.SGLANG_ROUTER),
        ("vllm-router --port 1", Program.VLLM_ROUTER),
        ("kvfence gateway --config g.toml", Program.GATEWAY),
        ("docker run -itd vllm/vllm-openai org/m", Program.VLLM),
        ("docker run vllm/vllm-openai weights --port 1", Program.VLLM),
        ("podman run --entrypoint sglang mine:1 serve m", Program.SGLANG),
        ("ID=$(docker run -d ghcr.io/llm-d/llm-d-cuda:v0.4.0 --model m)", Program.VLLM),
    ],
)
def test_programs(command, program):
    assert node(command).program is program
    assert not read(command).unread


@pytest.mark.parametrize(
    "text",
    [
        "# vllm serve m",
        "echo vllm serve m",
        "pgrep -f sglang.launch_server",
        "pip install vllm-router",
        "vllm serve --help",
        "vllm bench serve --model m",
        "docker run -p 80:80 nginx",
        "if false; then vllm serve m; fi",
        "cat <<EOF\nusage: vllm serve m\nEOF",
    ],
)
def test_mentions_are_not_launches(text):
    assert (read(text).nodes, read(text).unread) == ([], [])


def test_spellings():
    assert flags("sglang serve m --tp 2 --tensor_parallel_size=4 --context-len 32k --odd x") == {
        "model_path": "m",
        "tp_size": "4",
        "context_length": 32_000,
        "odd": "x",
    }
    assert flags("vllm serve m -tp 2 --max-model-len 32K --no-enable-prefix-caching") == {
        "model": "m",
        "tensor_parallel_size": "2",
        "max_model_len": 32_768,
        "enable_prefix_caching": False,
    }


@pytest.mark.parametrize(
    ("command", "role"),
    [
        ("""vllm serve m --kv-transfer-config '{"kv_role": "kv_producer"}'""", Role.PREFILL),
        ("vllm serve m --kv-transfer-config.kv_role kv_consumer", Role.DECODE),
        ("vllm serve m --kv-transfer-config.kv_role=kv_both", None),
        ("python -m dynamo.vllm --is-prefill-worker", Role.PREFILL),
        ("python -m dynamo.vllm --disaggregation-mode pd", Role.SINGLE),
        ("DYN_VLLM_IS_DECODE_WORKER=1 python -m dynamo.vllm", Role.DECODE),
        ("DYN_VLLM_IS_DECODE_WORKER=0 python -m dynamo.vllm", None),
        (f"{DYNAMO_MODE} python -m dynamo.vllm", Role.PREFILL),
        (f"{DYNAMO_MODE} python -m dynamo.vllm --disaggregation-mode decode", Role.DECODE),
        (f"{DYNAMO_MODE} vllm serve m", None),
        ("sglang serve m --disaggregation-mode decode", Role.DECODE),
        ('sglang serve m --disaggregation-mode "$MODE"', None),
    ],
)
def test_roles(command, role):
    assert getattr(node(command).role, "value", None) is role


@pytest.mark.parametrize(
    ("image", "version"),
    [
        ("lmsysorg/sglang:v0.5.19-cu129", "0.5.19"),
        ("mirror.example:5000/hub/lmsysorg/sglang:v0.5.19.post1", "0.5.19.post1"),
        ("lmsysorg/sglang:latest", None),
        ("lmsysorg/sglang@sha256:0123", None),
        ("nvcr.io/nvidia/ai-dynamo/sglang-runtime:1.3.0", None),
        ("vllm/vllm-openai:v0.33.0", None),
    ],
)
def test_only_the_engines_own_image_gives_a_version(image, version):
    found = node(f"docker run {image} python3 -m sglang.launch_server")
    assert getattr(found.version, "value", None) == version


@pytest.mark.parametrize(
    ("arguments", "whole"),
    [
        ("--node-rank $RANK --nnodes=$SIZE --dist-init-addr $LEADER:5000", True),
        ("--node-rank $RANK $EXTRA", False),
        ("--node-rank 0$EXTRA", False),
        ("--node-rank $RANK$EXTRA", False),
        ("--model-path $MODEL", False),
    ],
)
def test_an_unquoted_rank_or_address_hides_no_flag(arguments, whole):
    assert node(f"sglang serve m {arguments}").all_flags is whole


def test_container_options():
    found = node("export A=1 B=2\ndocker run --gpus all -e A -e C=3 -p 80:8000 vllm/vllm-openai")
    assert {name: fact.value for name, fact in found.env.items()} == {"A": "1", "C": "3"}
    assert found.published
    assert found.device.value == "cuda"
    assert not node("docker run -p 127.0.0.1:80:8000 vllm/vllm-openai").published
    assert node("docker run --network host vllm/vllm-openai").published
    assert not node("docker run --net=host vllm/vllm-openai --host 127.0.0.1").published
    assert not node("docker run --env-file gone vllm/vllm-openai").all_env


def test_config_is_merged_under_the_command_line():
    config = "port: 1\nmax-model-len: 9\nenable-prefix-caching: false\n"
    found = flags("vllm serve m --port 2 --config c.yaml", c=config)
    assert (found["port"], found["max_model_len"]) == ("2", "9")
    assert found["enable_prefix_caching"] is False
    assert "port" not in flags("sglang serve m --config=c.yaml", c=config)
    missing = read("vllm serve m --config c.yaml")
    assert missing.unread
    assert not missing.nodes[0].all_flags


def test_unresolved_argument():
    words = [Fact(w, AT) for w in ("vllm", "serve", "m", "--api-key", Unresolved("a Secret"))]
    assert read_command(words, {}, name="n").nodes[0].all_flags
    assert not read_command([*words, words[-1]], {}, name="n").nodes[0].all_flags


def test_script_inside_yaml_keeps_its_lines():
    (tree,) = yaml_tree.load("pod.yaml", "run: |\n  vllm serve m \\\n    --port 80\n")
    words = [Fact("sh", AT), Fact("-c", AT), tree.get("run").fact]
    at = read_command(words, {}, name="n").nodes[0].flags["port"].at
    assert (at.line, at.text[at.start : at.end]) == (3, "--port 80")


def test_engine_config():
    (ours,) = yaml_tree.load("c.yaml", "model-path: m\ndisaggregation-mode: prefill\ntp-size: 2")
    (found,) = read_engine_config("c.yaml", ours).nodes
    assert (found.program, found.role.value) == (Program.SGLANG, Role.PREFILL)
    (foreign,) = yaml_tree.load("c.yaml", "model: m\nhost: h\nport: 1")
    assert not read_engine_config("c.yaml", foreign).nodes


def test_env_dumps():
    dump = read_env("environ", "PATH=/bin\0SGLANG_X=a b\0HF_TOKEN=hf_abc\0")
    assert (dump.nodes[0].all_env, dump.nodes[0].env["SGLANG_X"].value) == (True, "a b")
    assert dump.secrets == {"hf_abc"}
    (partial,) = read_env(".env", 'export VLLM_X="1" # why\r\n').nodes
    assert (partial.all_env, partial.env["VLLM_X"].value) == (False, "1")
    assert not read_env(".env", "EDITOR=vi\n").nodes
