"""Where each kind of object keeps its pods."""

from collections.abc import Callable, Iterator

from kvfence.check.sources.container import count, hinted_role
from kvfence.check.sources.kubernetes import helm, kserve
from kvfence.check.sources.kubernetes.builders import pod_of, with_gpus, words
from kvfence.check.sources.kubernetes.objects import Cluster, Object
from kvfence.check.sources.kubernetes.patch import merge, put
from kvfence.check.sources.kubernetes.pod import Workload
from kvfence.check.sources.yaml_tree import Tree

LWS = "leaderworkerset.sigs.k8s.io/"
RBG = ("rbg.workloads.x-k8s.io/", "rolebasedgroup.workloads.x-k8s.io/")


def workloads(item: Object, cluster: Cluster) -> Iterator[Workload]:
    if reader := _KINDS.get(item.kind):
        return reader(item, cluster)
    return _search(item.tree, item.name or item.kind.lower(), 1, [])


def _search(tree: Tree, name: str, replicas: int, hints: list[Tree]) -> Iterator[Workload]:
    """Finds the pods of the built-in kinds, of LeaderWorkerSet, and of any kind built like them."""
    replicas *= count(tree.get("replicas").text) * count(tree.get("slices").text)
    if group := tree.get("leaderWorkerTemplate"):
        templates = [group.get("leaderTemplate"), group.get("workerTemplate")]
        labels = {LWS + "name": name, LWS + "worker-index": "0"}
        yield Workload(name, list(filter(None, templates)), replicas, hints, labels)
    elif tree.get("spec", "containers").items:
        labels = {
            "statefulset.kubernetes.io/pod-name": f"{name}-0",
            "apps.kubernetes.io/pod-index": "0",
        }
        yield Workload(name, [tree], replicas, hints, labels)
    elif tree.get("containers").items:
        yield Workload(name, [tree.holding({"spec": tree})], replicas, hints)
    elif tree.get("image").text and (tree.get("args").items or tree.get("command").items):
        yield Workload(name, [pod_of(tree)], replicas, hints)
    else:
        for key, child in tree.fields.items():
            if key in ("status", "metadata"):
                continue
            label = child.holding(key)
            if child.fields and hinted_role([label.fact]):
                yield from _search(child, f"{name}-{key}", replicas, [label, *hints])
            elif child.fields:
                yield from _search(child, name, replicas, hints)
            for entry in child.items:
                own = entry.get("name")
                inner = f"{name}-{own.text}" if own.text else name
                yield from _search(entry, inner, replicas, [own, *hints])


def _role_based_group(item: Object, _: Cluster) -> Iterator[Workload]:
    spec = item.tree.get("spec")
    shared = {t.get("name").text: t.get("template") for t in spec.get("roleTemplates").items}
    for role in spec.get("roles").items:
        name, replicas = role.get("name"), count(role.get("replicas").text)
        full_name = f"{item.name}-{name.text}"
        pattern = role.get("standalonePattern") or role.get("leaderWorkerPattern") or role
        reference = pattern.get("templateRef")
        template = shared.get(reference.get("name").text, pattern.get("template"))
        whole = bool(template)
        template = merge(template, reference.get("patch") or role.get("templatePatch"))
        older = role.get("leaderWorkerSet")
        templates = [
            merge(template, pattern.get("leaderTemplatePatch") or older.get("patchLeaderTemplate")),
            merge(template, pattern.get("workerTemplatePatch") or older.get("patchWorkerTemplate")),
        ]
        labels = {
            RBG[0] + "group-name": item.name,
            RBG[0] + "role-name": name.text,
            RBG[1] + "name": item.name,
            RBG[1] + "role": name.text,
        }
        if any(templates):
            distinct = templates[: 1 if templates[0] is templates[1] else 2]
            yield Workload(full_name, distinct, replicas, [name], labels, whole)
        else:
            yield from _search(role, full_name, 1, [name])


def _dynamo(item: Object, _: Cluster) -> Iterator[Workload]:
    spec = item.tree.get("spec")
    parts = [(part.get("name"), part) for part in spec.get("components").items]
    parts += [(part.key or part, part) for part in spec.get("services").fields.values()]
    if item.kind == "DynamoComponentDeployment":
        parts = [(spec.holding(None), spec)]
    kinds = ("subComponentType", "type", "componentType")
    hints = [[*filter(None, map(part.get, kinds)), name] for name, part in parts]
    paired = any("prefill" in hint.text.lower() for own in hints for hint in own)
    for (name, part), own in zip(parts, hints, strict=True):
        types = {hint.text.lower() for hint in own}
        if types & {"planner", "epp"}:
            continue
        full_name = f"{item.name}-{name.text.lower()}".rstrip("-")
        labels = {
            "nvidia.com/dynamo-graph-deployment-name": item.name,
            "nvidia.com/dynamo-component": name.text,
            "nvidia.com/dynamo-component-type": (part.get("componentType") or own[0]).text,
            "nvidia.com/selector": full_name,
        }
        template = _dynamo_pod(part, spec.get("envs").items + spec.get("env").items)
        replicas, router = count(part.get("replicas").text), "frontend" in types
        yield Workload(full_name, [template], replicas, own, labels, paired=paired, router=router)


def _dynamo_pod(part: Tree, shared_env: list[Tree]) -> Tree:
    template = part.get("podTemplate") or part.holding({"spec": part.get("extraPodSpec")})
    containers = template.get("spec", "containers").items
    named = (container for container in containers if container.get("name").text == "main")
    main = template.get("spec", "mainContainer") or next(named, part.holding(None))
    others = [container for container in containers if container is not main]
    main = put(
        main, "env", main.holding(shared_env + part.get("envs").items + main.get("env").items)
    )
    if secret := part.get("envFromSecret"):
        source = put(secret.holding(None), "secretRef.name", secret)
        main = put(main, "envFrom", secret.holding([*main.get("envFrom").items, source]))
    limits = part.get("resources", "limits")
    main = with_gpus(main, limits.get("gpu"), limits.get("gpuType"))
    args = main.get("args").items
    if "command" not in main and args and " " in args[0].text:  # the operator's default is a shell
        main = put(main, "command", main.holding(words(args[0], "/bin/sh", "-c")))
    return put(template, "spec.containers", main.holding([main, *others]))


def _ray(item: Object, _: Cluster) -> Iterator[Workload]:
    """Ray starts the engine from Python, so its flags stay unknown."""
    spec = item.tree.get("spec")
    config = spec.get("rayClusterConfig") or spec.get("rayClusterSpec") or spec
    groups = [config.get("headGroupSpec"), *config.get("workerGroupSpecs").items]
    templates = [group.get("template") for group in groups]
    serve = spec.get("serveConfigV2")
    if any(sign in serve.text.lower() for sign in ("llm_configs", "ray.serve.llm", "vllm")):
        main = next(iter(templates[-1].get("spec", "containers").items), serve.holding(None))
        main = put(main, "command", serve.holding(words(serve, "vllm", "serve")))
        yield Workload(item.name, [pod_of(put(main, "args", serve.holding([])))], whole=False)
    else:
        yield Workload(item.name, templates)


def _nothing(item: Object, cluster: Cluster) -> Iterator[Workload]:
    return iter(())


_KINDS: dict[str, Callable[[Object, Cluster], Iterator[Workload]]] = {
    "RoleBasedGroup": _role_based_group,
    "DynamoGraphDeployment": _dynamo,
    "DynamoComponentDeployment": _dynamo,
    "LLMInferenceService": kserve.llm_service,
    "LLMInferenceServiceConfig": kserve.llm_service,
    "InferenceService": kserve.inference_service,
    "ServingRuntime": kserve.runtime,
    "ClusterServingRuntime": kserve.runtime,
    "VLLMRuntime": lambda item, _: helm.vllm_runtime(item.name, item.tree.get("spec")),
    "RayService": _ray,
    "RayCluster": _ray,
    "RayJob": _ray,
    # These hold a schema or a past copy of a pod.
    "CustomResourceDefinition": _nothing,
    "ControllerRevision": _nothing,
}
