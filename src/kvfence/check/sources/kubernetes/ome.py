"""OME's runtimes and services, which keep a container for each component in a `runner`."""

from collections.abc import Iterator

from kvfence.check.facts import UnreadInput
from kvfence.check.sources.container import count
from kvfence.check.sources.kubernetes.builders import variable, words
from kvfence.check.sources.kubernetes.kserve import find_runtime
from kvfence.check.sources.kubernetes.objects import Cluster, Object
from kvfence.check.sources.kubernetes.patch import merge, put
from kvfence.check.sources.kubernetes.pod import Workload
from kvfence.check.sources.yaml_tree import Tree

_COMPONENTS = ("engine", "decoder", "router")


def is_service(item: Object) -> bool:
    spec = item.tree.get("spec")
    return "predictor" not in spec and any(key in spec for key in (*_COMPONENTS, "model"))


def runtime(item: Object) -> Iterator[Workload]:
    return _components(item, item.tree.get("spec"), item.tree.holding(None), whole=True)


def service(item: Object, cluster: Cluster) -> Iterator[Workload]:
    spec = item.tree.get("spec")
    found = find_runtime(spec.get("runtime", "name").text, item, cluster)
    base = found.tree.get("spec") if found else spec.holding(None)
    yield from _components(item, base, spec, whole=bool(found))
    if not found:
        problem = "this service's runtime, which holds its engine, is not known from the inputs"
        remedy = "Name the runtime and add its manifest, or check `kubectl get pods -o yaml`."
        at = (spec.get("runtime", "name") or spec).at
        yield Workload(item.name, [], unread=UnreadInput(at, problem, remedy))


def _components(item: Object, base: Tree, own: Tree, *, whole: bool) -> Iterator[Workload]:
    model = own.get("model", "name") or item.tree.get("metadata", "name")
    paired = "decoderConfig" in base or "decoder" in own
    for component in _COMPONENTS:
        below, above = base.get(f"{component}Config"), own.get(component)
        config = merge(below, above)
        pods = [
            _pod(below.get(*path), above.get(*path), config, model)
            for path in (("leader",), (), ("worker",))
            if config.get(*path, "runner") or config.get(*path, "containers")
        ]
        labels = {"ome.io/inferenceservice": item.name, "component": component}
        role = {"engine": "prefill", "decoder": "decode"}.get(component) if paired else None
        if pods:
            replicas = max(count(config.get("minReplicas").text), 1)
            hints = words(config, role) if role else []
            name, router = f"{item.name}-{component}", component == "router"
            yield Workload(name, pods, replicas, hints, labels, whole, router=router)


def _pod(below: Tree, above: Tree, config: Tree, model: Tree) -> Tree:
    pod = merge(below, above)
    containers = pod.get("containers").items
    if runner := pod.get("runner"):
        args = below.get("runner", "args").items + above.get("runner", "args").items
        # The controller sets this to the model's folder.
        env = [variable("MODEL_PATH", model), *runner.get("env").items]
        runner = put(put(runner, "args", runner.holding(args)), "env", runner.holding(env))
        containers = [runner, *containers]
    spec = pod.holding(config.fields | pod.fields | {"containers": pod.holding(containers)})
    return pod.holding({"metadata": pod.holding({"labels": config.get("labels")}), "spec": spec})
