import base64
import json

import pytest
import yaml

from kvfence.check.sources.manifest import read_manifests

VLLM, SGLANG = "vllm/vllm-openai:v0.22.0", "lmsysorg/sglang:v0.5.19"
SERVE = "vllm serve m --max-model-len 7"


def read(*documents):
    text = "---\n".join(d if isinstance(d, str) else yaml.safe_dump(d) for d in documents)
    return read_manifests([("f.yaml", text)], lambda _: lambda path: None)["f.yaml"]


def thing(kind, name="a", **fields):
    return {"kind": kind, "metadata": {"name": name}, **fields}


def pod(**container):
    return thing("Pod", "p", spec={"containers": [{"name": "main", "image": VLLM} | container]})


def roles(reading):
    return [(node.name, node.role and node.role.value) for node in reading.nodes]


def runner(mode):
    script = (
        f"python3 -m sglang.launch_server --model-path $MODEL_PATH --disaggregation-mode {mode}"
    )
    return {"runner": {"name": "c", "image": SGLANG, "command": ["sh", "-c", script]}}


OME = thing(
    "ClusterServingRuntime",
    "rt",
    spec={
        "engineConfig": {"leader": runner("prefill"), "worker": runner("prefill")},
        "decoderConfig": runner("decode"),
        "routerConfig": {"runner": {"name": "r", "image": "hub.example/front:1"}},
    },
)


def test_an_ome_runtime_is_read_though_other_services_are_there():
    other = thing("InferenceService", spec={"predictor": {"model": {"runtime": "sklearn"}}})
    reading = read(OME, other)
    assert roles(reading) == [
        ("rt-engine", "prefill"),
        ("rt-decoder", "decode"),
        ("rt-router", "router"),
    ]
    assert (reading.unread, reading.nodes[0].all_flags) == ([], True)


def test_an_ome_service_overrides_its_runtime_or_is_unread():
    engine = {"leader": {"runner": {"image": "lmsysorg/sglang:v0.5.23"}}}
    spec = {"model": {"name": "m"}, "runtime": {"name": "rt"}, "engine": engine}
    service = thing("InferenceService", "s", spec=spec)
    engines = [(n.name, n.version.value) for n in read(OME, service).nodes if n.is_engine]
    assert engines == [("s-engine", "0.5.23"), ("s-decoder", "0.5.19")]
    assert read(service).unread


def test_a_kserve_preset_is_read_once():
    template = {"containers": [{"name": "main", "image": VLLM, "command": SERVE.split()}]}
    preset = thing("LLMInferenceServiceConfig", "pre", spec={"prefill": {"template": template}})
    assert roles(read(preset)) == [("pre-prefill", "prefill")]
    assert len(read(preset, thing("LLMInferenceService", spec={})).nodes) == 2
    user = thing("LLMInferenceService", spec={"baseRefs": [{"name": "pre"}]})
    assert roles(read(preset, user)) == [("a", "decode"), ("a-prefill", "prefill")]


def llm(**kwargs):
    return {"model_loading_config": {"model_id": "m"}, "engine_kwargs": kwargs}


def serve_config(path="ray.serve.llm:build_openai_app", **args):
    return {"applications": [{"name": "app", "import_path": path, "args": args}]}


def ray_service(config):
    head = {"template": {"spec": {"containers": [{"image": "rayproject/ray-llm:2.50.0"}]}}}
    spec = {"serveConfigV2": yaml.safe_dump(config), "rayClusterConfig": {"headGroupSpec": head}}
    return thing("RayService", spec=spec)


@pytest.mark.parametrize("wrap", [ray_service, dict])
def test_ray_serve(wrap):
    configs = [llm(enable_prefix_caching=False), llm(enable_prefix_caching=True)]
    reading = read(wrap(serve_config(llm_configs=configs)))
    caching = [(n.flags["enable_prefix_caching"].value, n.all_flags) for n in reading.nodes]
    assert (caching, reading.unread) == ([(False, True), (True, True)], [])
    assert reading.nodes[0].version is None

    half = llm(kv_transfer_config={"kv_connector": "NixlConnector", "kv_role": "kv_both"})
    pair = read(wrap(serve_config(prefill_config=half, decode_config=llm())))
    assert [role for _, role in roles(pair)] == ["decode", "prefill"]

    [own] = read(wrap(serve_config("mine:app", llm_configs=[llm()]))).nodes
    assert not own.all_flags
    assert read(wrap(serve_config(llm_configs=[llm(), "models/other.yaml"]))).unread


STACK = {"servingEngineSpec": {"modelSpec": [{"modelURL": "m", "vllmConfig": {"maxModelLen": 7}}]}}
ECS = {"image": VLLM, "command": ["--model", "m", "--max-model-len", "7"], "environment": []}


@pytest.mark.parametrize(
    "document",
    [
        {"resources": {"image_id": f"docker:{VLLM}"}, "envs": {"N": 7}, "run": SERVE[:-1] + "$N"},
        {"type": "service", "image": VLLM, "commands": ["pip list", SERVE]},
        json.dumps({"family": "llm", "containerDefinitions": [ECS]}),
        [{"hosts": "gpu", "tasks": [{"docker_container": {"image": VLLM, "command": SERVE}}]}],
        {"image": {"repository": "vllm/vllm-openai", "tag": "v0.22.0"}, "command": SERVE.split()},
        {"model": {"start": SERVE.split()}},
        thing("ConfigMap", data={"start.sh": f"#!/bin/sh\nset -e\nexec {SERVE}\n"}),
        thing("ConfigMap", data={"pod.yaml": yaml.safe_dump(pod(command=SERVE.split()))}),
        thing("HelmRelease", spec={"values": STACK}),
        thing("InferenceService", spec={"predictor": {}, "transformer": {"containers": [ECS]}}),
        thing("Application", spec={"source": {"helm": {"values": yaml.safe_dump(STACK)}}}),
        thing(
            "Work", spec={"items": [ray_service(serve_config(llm_configs=[llm(max_model_len=7)]))]}
        ),
        thing("ServingRuntime", spec={"novel": {"image": VLLM, "command": SERVE.split()}}),
    ],
)
def test_an_engine_is_read_wherever_it_stands(document):
    reading = read(document)
    [node] = reading.nodes
    flag = node.flags["max_model_len"]
    assert (node.program, flag.value, flag.at.file, reading.unread) == ("vllm", "7", "f.yaml", [])


@pytest.mark.parametrize(
    "document",
    [
        thing("Model", spec={"engine": "VLLM", "url": "hf://m"}),
        thing("Novelty", spec={"base": "hub.example/ml/sglang:v0.5.19"}),
        thing("Novelty", spec={"more": ["--kv-transfer-config", "{}"]}),
        thing("Novelty", spec={"tuning": {"gpuMemoryUtilization": 0.9}}),
        thing("ClusterServingRuntime", spec={"novel": {"image": SGLANG}}),
        thing("ConfigMap", data={"ARGS": "--port 1 --enable-prefix-caching"}),
        thing("ConfigMap", data={"app.py": "from vllm import LLM\n"}),
        thing("ConfigMap", data={"v.yaml": f"image: {VLLM}\n\tbroken: ["}),
        thing("ConfigMap", data={"v.yaml": f"image: {VLLM}\nname: {{{{ x }}}}\n"}),
        thing("Secret", data={"run": base64.b64encode(SERVE.encode()).decode()}),
        thing("Secret", stringData={"values.yaml": f"image: {VLLM}\n"}),
        thing(
            "Novelty", spec={"web": {"containers": [{"image": "nginx"}]}, "llm": {"image": VLLM}}
        ),
        {"steps": [{"run": "my-launcher --run='vllm serve m'"}]},
        {"userData": "echo 'vllm serve m' > /run.sh\nsystemctl start llm\n"},
    ],
)
def test_a_sign_that_cannot_be_read_is_unread(document):
    assert read(document).unread


def shell(script):
    return pod(command=["bash", "-lc", "--"], args=[script])


@pytest.mark.parametrize(
    "document",
    [
        shell("ulimit -n 65536; ray start --block --address=head:6379"),
        shell("bash /vllm-workspace/examples/multi-node-serving.sh worker --ray_address=a"),
        shell("pip install x && hf download m"),
        pod(command=["python3", "benchmarks/benchmark_serving.py", "--model", "m"]),
        thing("RayCluster", spec={"headGroupSpec": {"template": pod()}}),
        thing("CustomResourceDefinition", spec={"default": {"image": VLLM}}),
        {"$schema": "https://json-schema.org/draft-07/schema", "properties": {"image": VLLM}},
        thing("ConfigMap", data={"board.json": json.dumps({"expr": "vllm:num_requests_running"})}),
        thing("Service", spec={"selector": {"app": "vllm", "engine": "vllm"}}),
        thing("Scaler", spec={"target": {"kind": "LLMInferenceService", "name": "a"}}),
        {"routes": [{"model": "hosted_vllm/org/m:free", "api_base": "http://vllm:8000/v1"}]},
        {"dependencies": [{"name": "vllm", "repository": "https://charts.example/vllm"}]},
        {"image": {"repository": "hub.example/vllm-operator"}, "description": f"Runs {SERVE}"},
    ],
)
def test_what_is_plainly_no_engine_gives_nothing(document):
    reading = read(document)
    assert (reading.nodes, reading.unread) == ([], [])


@pytest.mark.parametrize("chore", ["ray start --head", "hf download m"])
def test_a_chore_does_not_hide_what_follows_it(chore):
    [node] = read(shell(f"{chore} && python3 /app/main.py")).nodes
    assert (node.program, node.all_flags) == ("vllm", False)


def test_a_switch_of_one_router_may_take_a_value_in_another():
    reading = read(pod(image="lmcache/lmstack-router", args=["--service-discovery", "static"]))
    assert (roles(reading), reading.unread) == ([("p", "router")], [])


def test_a_config_map_that_a_pod_uses_is_read_once():
    user = pod(command=["sh", "/s/run.sh"], volumeMounts=[{"name": "v", "mountPath": "/s"}])
    user["spec"]["volumes"] = [{"name": "v", "configMap": {"name": "a"}}]
    reading = read(thing("ConfigMap", data={"run.sh": SERVE}), user)
    assert (roles(reading), reading.unread) == ([("p", "single")], [])


def test_arguments_in_a_variable_show_an_engine_in_any_image():
    def nodes(value):
        return read(pod(image="hub.example/own:1", env=[{"name": "ARGS", "value": value}])).nodes

    assert [(node.program, node.all_flags) for node in nodes(SERVE)] == [("vllm", False)]
    assert not nodes("--port 1")


def test_a_key_on_the_line_of_a_sign_is_known_to_be_secret():
    text = json.dumps({"image": VLLM, "apiKey": "hunter2222"}, separators=(",", ":"))
    reading = read(thing("ConfigMap", data={"values.json": text}))
    assert (len(reading.unread), reading.secrets) == (1, {"hunter2222"})
