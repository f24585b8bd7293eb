"""Values files of two charts, read as the chart would render them."""

import json
import re
from collections.abc import Iterator

from kvfence.check.facts import Fact
from kvfence.check.sources.container import count
from kvfence.check.sources.kubernetes.builders import option, pod_of, variable, with_gpus, words
from kvfence.check.sources.kubernetes.patch import put
from kvfence.check.sources.kubernetes.pod import Workload
from kvfence.check.sources.yaml_tree import Tree

_VLLM_OPTIONS = (
    "maxModelLen",
    "dtype",
    "tensorParallelSize",
    "maxNumSeqs",
    "gpuMemoryUtilization",
    "maxLoras",
)
SECTIONS = frozenset(
    {"servingEngineSpec", "routerSpec", "cacheserverSpec", "prefill", "decode", "routing"}
)
_SWITCHES = ("enablePrefixCaching", "enableChunkedPrefill")


def charted(values: Tree) -> list[Workload]:
    """The workloads of a known chart's values; none if these are something else."""
    found = [*_production_stack(values)]
    if "modelArtifacts" in values or any("modelCommand" in c for c in _pools_containers(values)):
        found += _model_service(values)
    return found


def _pools_containers(values: Tree) -> list[Tree]:
    return values.get("prefill", "containers").items + values.get("decode", "containers").items


def _is_off(tree: Tree) -> bool:
    return tree.text.lower() in ("false", "no", "off")


def _flag(setting: str) -> str:
    return re.sub(r"[A-Z]", lambda letter: "-" + letter[0].lower(), setting)


def _image(spec: Tree, default: str) -> Tree:
    repository, tag = spec.get("repository"), spec.get("tag")
    return (tag or repository).holding(f"{repository.text or default}:{tag.text or 'latest'}")


def _exposure(spec: Tree) -> Fact[str] | None:
    if (kind := spec.get("serviceType")).text in ("LoadBalancer", "NodePort"):
        return Fact(f"a {kind.text} Service", kind.at)
    ingress = spec.get("ingress", "enabled")
    return Fact("an Ingress", ingress.at) if ingress.text == "true" else None


def _production_stack(values: Tree) -> Iterator[Workload]:
    engines, router = values.get("servingEngineSpec"), values.get("routerSpec")
    models = [] if _is_off(engines.get("enableEngine")) else engines.get("modelSpec").items
    for model in models:
        if _is_off(model.get("enabled")):
            continue
        env = [variable(name, value) for name, value in engines.get("configs").fields.items()]
        if key := engines.get("vllmApiKey"):
            env.append(variable("VLLM_API_KEY", key))
        fields = {
            "name": model.get("name"),
            "image": _image(model, "vllm/vllm-openai"),
            "command": model.holding(_vllm_command(model)),
            "env": model.holding(env + engines.get("env").items + model.get("env").items),
            "envFrom": model.get("envFrom"),
            "volumeMounts": model.get("extraVolumeMounts"),
        }
        gpus, kind = model.get("requestGPU"), model.get("requestGPUType")
        container = with_gpus(model.holding(fields), gpus, kind)
        pod = pod_of(container, volumes=model.get("extraVolumes"))
        replicas = count(model.get("replicaCount").text)
        yield Workload(model.get("name").text, [pod], replicas, published=_exposure(model))
    if router and engines and not _is_off(router.get("enableRouter")):
        image = _image(router, "lmcache/lmstack-router")
        pod = pod_of(router.holding({"image": image, "args": router.get("extraArgs")}))
        replicas = count(router.get("replicaCount").text)
        yield Workload("router", [pod], replicas, router=True, published=_exposure(router))


def vllm_runtime(name: str, spec: Tree) -> Iterator[Workload]:
    """The production stack's operator takes the chart's settings, in other places."""
    model, config, deployed = map(spec.get, ("model", "vllmConfig", "deploymentConfig"))
    model = put(model, "vllmConfig", config.holding(model.fields | config.fields))
    model = put(model, "lmcacheConfig", spec.get("lmCacheConfig"))
    fields = {
        "image": deployed.get("image", "name"),
        "command": model.holding(_vllm_command(model)),
        "env": config.get("env"),
    }
    yield Workload(name, [pod_of(spec.holding(fields))], count(deployed.get("replicas").text))


def _vllm_command(model: Tree) -> list[Tree]:
    config, cache, url = model.get("vllmConfig"), model.get("lmcacheConfig"), model.get("modelURL")
    command = [*words(model.get("name"), "vllm", "serve"), url, *words(url, "--host", "0.0.0.0")]
    for setting in _VLLM_OPTIONS:
        command += option(f"--{_flag(setting)}", config.get(setting))
    # What an absent switch means differs between the chart's releases, so the engine's default,
    # which is to cache, is assumed.
    for setting in _SWITCHES:
        if switch := config.get(setting):
            command += words(switch, f"--{'no-' * _is_off(switch)}{_flag(setting)}")
    command += config.get("extraArgs").items
    if (enabled := cache.get("enabled")) and not _is_off(enabled):
        role = cache.get("kvRole")
        transfer = {"kv_connector": "LMCacheConnectorV1", "kv_role": role.text or "kv_both"}
        command += words(role or enabled, "--kv-transfer-config", json.dumps(transfer))
    return command


def _model_service(values: Tree) -> Iterator[Workload]:
    """llm-d's modelservice chart."""
    model = values.get("modelArtifacts", "name") or values.get("modelArtifacts", "uri")
    pools = {role: values.get(role) for role in ("prefill", "decode")}
    for role, pool in pools.items():
        containers = pool.get("containers").items
        if not containers or _is_off(pool.get("create")):
            continue
        served = [_model_container(container, pool, model) for container in containers]
        proxy = values.get("routing", "proxy")
        if role == "decode" and model and not _is_off(proxy.get("enabled")):
            served.append(_routing_proxy(proxy or pool))
        pod = pod_of(*served, volumes=pool.get("volumes"))
        replicas = count(pool.get("replicas").text)
        # Without the model this is one of several values files.
        yield Workload(role, [pod], replicas, words(pool, role), whole=bool(model))


def _routing_proxy(cause: Tree) -> Tree:
    """The chart puts this in each decode pod unless told not to."""
    name, image = words(cause, "routing-proxy", "llm-d-routing-sidecar")
    return cause.holding({"name": name, "image": image})


def _model_container(container: Tree, pool: Tree, model: Tree) -> Tree:
    mode = container.get("modelCommand")
    if mode.text == "vllmServe":
        command = words(mode, "vllm", "serve") + ([model] if model else [])
    elif mode.text == "sglangServe":
        command = words(mode, "python3", "-m", "sglang.launch_server")
        command += option("--model-path", model)
    elif mode.text == "imageDefault":
        args = option("--model", model) + container.get("args").items
        return put(container, "args", mode.holding(args))
    else:
        return container
    command += option("--tensor-parallel-size", pool.get("parallelism", "tensor"))
    return put(container, "command", mode.holding(command))
