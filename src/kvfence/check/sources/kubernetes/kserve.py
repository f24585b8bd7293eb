"""KServe's kinds, whose commands its controller writes."""

from collections.abc import Iterator
from functools import lru_cache

from kvfence.check.facts import Fact
from kvfence.check.sources.container import count
from kvfence.check.sources.kubernetes.builders import line, option, words
from kvfence.check.sources.kubernetes.objects import Cluster, Object
from kvfence.check.sources.kubernetes.patch import merge, put
from kvfence.check.sources.kubernetes.pod import Workload
from kvfence.check.sources.yaml_tree import Tree

_EXTRA = "VLLM_ADDITIONAL_ARGS"


def llm_service(item: Object, cluster: Cluster) -> Iterator[Workload]:
    own = item.tree.get("spec")
    is_preset = item.kind != "LLMInferenceService"
    spec, whole = own.holding(None), not is_preset
    for reference in own.get("baseRefs").items:
        base = cluster.find("LLMInferenceServiceConfig", reference.get("name").text, item)
        spec = merge(spec, base.tree.get("spec")) if base else spec
        whole &= base is not None
    spec = merge(spec, own)
    prefill = spec.get("prefill")
    pools = [("", "decode" if "prefill" in spec else "", spec)]
    if "prefill" in spec:
        pools.append(("-prefill", "prefill", prefill))
    for suffix, role, pool in pools:
        pod = pool.get("template") or pool.get("worker")
        if is_preset and not pod:
            continue
        containers = pod.get("containers").items or [pool.holding(None)]
        main = next((c for c in containers if c.get("name").text == "main"), containers[0])
        served = [_served(c, spec.get("model")) if c is main else c for c in containers]
        template = pod.holding({"spec": put(pod, "containers", pod.holding(served))})
        labels = {"app.kubernetes.io/name": item.name, "kserve.io/component": "workload"}
        replicas = count(pool.get("replicas").text)
        hints = words(prefill, role) if role else []
        workload = Workload(
            item.name + suffix, [template], replicas, hints, labels, whole, bool(role)
        )
        if not suffix and "route" in spec.get("router"):
            at = spec.get("router").get("route").fact.at
            workload.published = Fact("the route that KServe makes for it", at)
        yield workload


def _served(container: Tree, model: Tree) -> Tree:
    if container.get("command"):
        return container
    name = model.get("name") or model.get("uri")
    command = words(container.get("name") or container, "vllm", "serve")
    command += words(name, name.text or "/mnt/models") + option("--served-model-name", name)
    for entry in container.get("env").items:
        if entry.get("name").text == _EXTRA:
            value = entry.get("value")
            command.append(line(value if "value" in entry else entry.holding(f"$({_EXTRA})")))
    return put(container, "command", container.holding(command))


def inference_service(item: Object, cluster: Cluster) -> Iterator[Workload]:
    predictor = item.tree.get("spec", "predictor")
    replicas = count(predictor.get("minReplicas").text)
    labels = {"serving.kserve.io/inferenceservice": item.name, "component": "predictor"}
    pod, whole = predictor, True
    if model := predictor.get("model"):
        name, kind = model.get("runtime"), model.get("modelFormat", "name")
        found = find_runtime(name.text, item, cluster)
        base = found.tree.get("spec") if found else model.holding(None)
        main = next(iter(base.get("containers").items), model.holding(None))
        args = main.get("args").items + model.get("args").items
        main = put(merge(main, model), "args", model.holding(args))
        signs = f"{name.text} {kind.text}".lower()
        if not found and "sglang" in signs:
            main = put(main, "command", model.holding(words(model, "sglang", "serve")))
        elif not found and ("vllm" in signs or "huggingface" in signs):
            main = put(main, "command", model.holding(words(model, "vllm", "serve")))
        pod, whole = put(merge(base, predictor), "containers", model.holding([main])), bool(found)
    template = pod.holding({"spec": pod})
    yield Workload(f"{item.name}-predictor", [template], replicas, [], labels, whole)


def runtime(item: Object) -> Iterator[Workload]:
    """A runtime runs nothing until a service names it, and that service adds arguments."""
    yield Workload(item.name, [item.tree], whole=False)


def find_runtime(name: str, service: Object, cluster: Cluster) -> Object | None:
    found = cluster.find("ServingRuntime", name, service)
    return found or cluster.find("ClusterServingRuntime", name, service)


def is_used(item: Object, cluster: Cluster) -> bool:
    """Whether it is a runtime or a preset, and is read as part of a service that names it."""
    return item.kind.endswith(("ServingRuntime", "ServiceConfig")) and item in _bases(cluster)


@lru_cache(maxsize=1)
def _bases(cluster: Cluster) -> set[Object | None]:
    bases = set()
    for service in cluster.by_kind["InferenceService"]:
        spec = service.tree.get("spec")
        base = find_runtime(spec.get("predictor", "model", "runtime").text, service, cluster)
        bases.add(base if base and base.tree.get("spec", "containers") else None)
        if "predictor" not in spec:  # OME's
            base = find_runtime(spec.get("runtime", "name").text, service, cluster)
            bases.add(base if base and base.tree.get("spec", "engineConfig") else None)
    for service in cluster.by_kind["LLMInferenceService"]:
        for name in (base.get("name") for base in service.tree.get("spec", "baseRefs").items):
            bases.add(cluster.find("LLMInferenceServiceConfig", name.text, service))
    return bases
