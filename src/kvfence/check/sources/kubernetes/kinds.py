"""Where each kind of object keeps its pods."""

import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import lru_cache
from pathlib import PurePath

from kvfence.check.facts import Fact, UnreadInput
from kvfence.check.sources.container import count, is_chore
from kvfence.check.sources.kubernetes import helm, kserve, ome, ray
from kvfence.check.sources.kubernetes.builders import pod_of, with_gpus, words
from kvfence.check.sources.kubernetes.objects import Cluster, Object
from kvfence.check.sources.kubernetes.patch import merge, put
from kvfence.check.sources.kubernetes.pod import Workload
from kvfence.check.sources.kubernetes.search import Search
from kvfence.check.sources.litellm import has_settings
from kvfence.check.sources.manifest_secrets import decoded
from kvfence.check.sources.signs import launches, mentions_engine, sign
from kvfence.check.sources.source import Source
from kvfence.check.sources.yaml_tree import Tree

_LAYOUT = re.compile(r"--[a-z]|containers|servingEngineSpec|router")
RBG = ("rbg.workloads.x-k8s.io/", "rolebasedgroup.workloads.x-k8s.io/")


def workloads(item: Object, cluster: Cluster) -> Iterator[Workload]:
    """An object's workloads, and the signs of an engine in it that could not be read."""
    name = item.name or item.kind.lower() or item.tree.get("name").text or PurePath(item.file).stem
    if (found := _known(item, cluster)) is not None:
        return iter(found)
    if not (item.kind or item.partial or "metadata" in item.tree or _may_launch(item.tree.source)):
        return iter(())
    return _search(item, cluster, name).within(item.tree)


@lru_cache(maxsize=1)
def _may_launch(file: Source) -> bool:
    """Whether a file that is no Kubernetes object is worth a search."""
    return mentions_engine(file.text) or bool(_LAYOUT.search(file.text))


def _known(item: Object, cluster: Cluster) -> list[Workload] | None:
    """None unless its kind has a reader, and it is laid out as that reader expects."""
    if (reader := _KINDS.get(item.kind)) is None:
        return None
    if kserve.is_used(item, cluster):
        return []
    found = list(reader(item, cluster))
    if reader in (_nothing, _secret):
        return found
    pods = (template for workload in found for template in workload.templates)
    read = any(pod.get("spec", "containers") for pod in pods) or any(w.unread for w in found)
    return found if read else None


def _search(item: Object, cluster: Cluster, name: str) -> Search:
    def known(tree: Tree) -> list[Workload] | None:
        # A kind with only a name beside it is a reference.
        whole = "spec" in tree or "data" in tree or "stringData" in tree
        return _known(Object(tree, item.file), cluster) if whole and tree is not item.tree else None

    return Search(name, known, cluster.used)


def _role_based_group(item: Object, cluster: Cluster) -> Iterator[Workload]:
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
            yield from replace(_search(item, cluster, full_name), hints=(name,)).within(role)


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
        found = Workload(full_name, [template], replicas, own, labels, paired=paired, router=router)
        if (ingress := part.get("ingress", "enabled")).text.lower() in ("true", "yes", "on"):
            found.published = Fact("an Ingress", ingress.at)
        yield found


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


def _ray(item: Object, cluster: Cluster) -> Iterator[Workload]:
    spec = item.tree.get("spec")
    config = spec.get("rayClusterConfig") or spec.get("rayClusterSpec") or spec
    groups = [config.get("headGroupSpec"), *config.get("workerGroupSpecs").items]
    templates = [ray.ray_pod(group.get("template")) for group in groups if group.get("template")]
    if templates:
        yield Workload(item.name, templates)
    mains = [template.get("spec", "containers").items[0] for template in templates]
    images = [main.get("image") for main in mains[1:] or mains]  # the workers', if there are any
    image = images[0] if len({image.text for image in images}) == 1 else None
    search = replace(_search(item, cluster, item.name), image=image)
    application = spec.get("serveConfigV2") or spec.get("serveConfig") or spec.get("entrypoint")
    found = list(search.within(application))
    head = config.get("headGroupSpec", "template", "metadata", "labels").fields
    labels = {key: value.text for key, value in head.items()}
    labels |= {"ray.io/node-type": "head", "ray.io/serve": "true"}
    for workload in found:  # the head's proxy answers for every model
        workload.labels = labels | workload.labels
    kind = spec.get("serveService", "spec", "type") or config.get("headGroupSpec", "serviceType")
    for workload in found if kind.text in ("LoadBalancer", "NodePort") else ():
        workload.published = Fact(f"a {kind.text} Service", kind.at)
    if any(workload.templates for workload in found):
        yield from found
        return
    # Its own Python starts the engine, so the flags stay unknown.
    engines = [main.get("image").text for main in mains]
    told = " ".join([*(tree.text for tree in application.walk()), *engines]).lower()
    if application and not is_chore(application.text) and (found or mentions_engine(told)):
        command = words(application, "sglang" if "sglang" in told else "vllm", "serve")
        fields = {"image": image or spec.holding(None), "command": spec.holding(command)}
        yield Workload(item.name, [pod_of(application.holding(fields))], whole=False)


def _inference_service(item: Object, cluster: Cluster) -> Iterator[Workload]:
    yield from (ome.service if ome.is_service(item) else kserve.inference_service)(item, cluster)
    for part in ("transformer", "explainer"):
        yield from _search(item, cluster, f"{item.name}-{part}").within(item.tree.get("spec", part))


def _runtime(item: Object, _: Cluster) -> Iterator[Workload]:
    yield from ome.runtime(item)
    if item.tree.get("spec", "containers"):
        yield from kserve.runtime(item)


def _secret(item: Object, cluster: Cluster) -> Iterator[Workload]:
    """No line of a Secret is ever quoted, so an engine in one is not read."""
    name = item.tree.get("metadata", "name")
    values = (name.holding(value) for value in decoded(item.tree).values())
    hidden = any(launches(v.text) or (sign(v) and not has_settings(v.text)) for v in values)
    if hidden and item.tree not in cluster.used:
        problem = "this Secret holds an engine's command or arguments"
        unread = UnreadInput(name.at, problem, "Add the workload that uses it, or its pods.")
        yield Workload(item.name, [], unread=unread)


def _nothing(item: Object, cluster: Cluster) -> Iterator[Workload]:
    return iter(())


_KINDS: dict[str, Callable[[Object, Cluster], Iterator[Workload]]] = {
    "RoleBasedGroup": _role_based_group,
    "DynamoGraphDeployment": _dynamo,
    "DynamoComponentDeployment": _dynamo,
    "LLMInferenceService": kserve.llm_service,
    "LLMInferenceServiceConfig": kserve.llm_service,
    "InferenceService": _inference_service,
    "ServingRuntime": _runtime,
    "ClusterServingRuntime": _runtime,
    "VLLMRuntime": lambda item, _: helm.vllm_runtime(item.name, item.tree.get("spec")),
    "RayService": _ray,
    "RayCluster": _ray,
    "RayJob": _ray,
    "Secret": _secret,
    "CustomResourceDefinition": _nothing,  # a schema
}
