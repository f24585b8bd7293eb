"""Pods of SGLang pairs, with logs made from the real ones in tests/fixtures/captures."""

from functools import cache

from tests.check.captures import capture

RELEASE = "SGLANG_DISAGGREGATION_DEFERRED_DECODE_KV_RELEASE"

# The captures are of a CPU and of small pools. These edits make them those of a sound GPU node.
_SOUND = {
    "'device': 'cpu'": "'device': 'cuda'",
    "available_cpu_mem": "available_gpu_mem",
    "'host': '127.0.0.1'": "'host': '0.0.0.0'",
    "'kv_canary': 'none'": "'kv_canary': 'raise'",
    "'disaggregation_enable_kv_checksum': False": "'disaggregation_enable_kv_checksum': True",
    "'disable_radix_cache': False": "'disable_radix_cache': True",
}


def leaking_log(role):
    return capture(f"sglang-0.5.19/{role}.log")


@cache
def sound_log(role, pool=8192):
    log = capture(f"sglang-0.5.23/{role}.log")
    log = log[: log.index("ready to roll!\n")] + "ready to roll!\n"
    old = 512 if role == "prefill" else 2048
    sizes = {
        f"'max_total_tokens': {old}": "'max_total_tokens': None",
        f"max_total_num_tokens={old}": f"max_total_num_tokens={pool}",
    }
    for before, after in (_SOUND | sizes).items():
        log = log.replace(before, after)
    return "".join(line for line in log.splitlines(True) if "KV pool holds" not in line)


def kube(kind, name, namespace="serving", api="v1", **fields):
    metadata = {"name": name, "namespace": namespace}
    return {"apiVersion": api, "kind": kind, "metadata": metadata, **fields}


def pod(name, role, version="0.5.23", namespace="serving", **container):
    engine = {
        "name": "engine",
        "image": f"lmsysorg/sglang:v{version}",
        "command": ["python3", "-m", "sglang.launch_server"],
        "args": [
            "--model-path=HuggingFaceTB/SmolLM2-135M-Instruct",
            f"--disaggregation-mode={role}",
        ],
    }
    made = kube("Pod", name, namespace, spec={"containers": [engine | container]})
    made["metadata"]["labels"] = {"app": "smol", "role": role}
    return made


def deployment(name, model):
    """One whose template is that pod."""
    labels = model["metadata"]["labels"]
    template = {"metadata": {"labels": labels}, "spec": model["spec"]}
    spec = {"selector": {"matchLabels": labels}, "template": template}
    return kube("Deployment", name, model["metadata"]["namespace"], "apps/v1", spec=spec)


def own(owner, item):
    reference = {key: owner[key] for key in ("apiVersion", "kind")}
    reference |= {key: owner["metadata"][key] for key in ("name", "uid")}
    item["metadata"]["ownerReferences"] = [reference]
    return item


def findings(result, rule, verdict):
    return [f for f in result.json["findings"] if (f["id"], f["verdict"]) == (rule, verdict)]


def subjects(result, rule, verdict):
    return {n["name"] for f in findings(result, rule, verdict) for n in f["evidence"]["nodes"]}


def unread(result):
    found = findings(result, "unread-input", "inconclusive")
    return " ".join(f"{f['summary']} {f['remedy']}" for f in found)
