"""Ray Serve's LLM configurations, which start an engine from Python."""

from kvfence.check.facts import Program
from kvfence.check.sources.container import count, hinted_role
from kvfence.check.sources.engine_config import arguments
from kvfence.check.sources.kubernetes.builders import option, pod_of, words
from kvfence.check.sources.kubernetes.patch import put
from kvfence.check.sources.kubernetes.pod import Workload
from kvfence.check.sources.yaml_tree import Tree


def is_llm_config(tree: Tree) -> bool:
    return bool(tree.get("model_loading_config").fields)


def llm(
    config: Tree, name: str, image: Tree | None, env: list[Tree], hints: list[Tree]
) -> Workload:
    """The engine that one `LLMConfig` starts, as the command with the same settings."""
    loading, kwargs = config.get("model_loading_config"), config.get("engine_kwargs")
    served, source = loading.get("model_id"), loading.get("model_source")
    engine = f"{config.get('llm_engine').text} {config.get('server_cls').text}".lower()
    program = Program.SGLANG if "sglang" in engine else Program.VLLM
    command = words(loading, program.value, "serve")
    model = source if source.text else served
    command += option("--model" if program is Program.VLLM else "--model-path", model)
    command += option("--served-model-name", served)
    command += arguments(kwargs, program)
    # A package in the runtime environment takes the place of the image's.
    packages = (config.get("runtime_env", key) for key in ("pip", "uv", "conda", "image_uri"))
    fields = {
        "image": image if image and not any(packages) else config.holding(None),
        "command": loading.holding(command),
        "args": loading.holding([]),
        "env": loading.holding(env),
    }
    deployed = config.get("deployment_config")
    replicas = deployed.get("num_replicas") or deployed.get("autoscaling_config", "min_replicas")
    paired = config.key is not None and hinted_role([config.key.fact]) is not None
    return Workload(
        name.removesuffix("_config") if paired else f"{name}-{served.text}".rstrip("-"),
        [pod_of(loading.holding(fields))],
        max(count(replicas.text), 1),
        hints if paired else [],
        whole=not (config.get("server_cls") or config.get("callback_config") or kwargs.text),
        paired=paired,
        open_env=True,
    )


def ray_pod(template: Tree) -> Tree:
    """KubeRay gives the first container `ray start`, whatever its image would run."""
    main, *others = template.get("spec", "containers").items or [template.holding(None)]
    if main.get("command") or main.get("args"):
        return template
    main = put(main, "command", main.holding(words(main, "ray", "start")))
    return put(template, "spec.containers", main.holding([main, *others]))
