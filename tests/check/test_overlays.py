"""Which objects an overlay changes. tests/deploy/test_interpreters.py asks kustomize itself."""

import json

import pytest

from tests.check.test_manifests import deployment, named, one, read

SET_HOST = json.dumps(
    [{"op": "replace", "path": "/spec/template/spec/containers/0/args/0", "value": "--host=new"}]
)


def host(node):
    value = node.flags["host"].value
    return value if isinstance(value, str) else None


def built(layer):
    engine = deployment(args=["--host=old"]) | {"apiVersion": "apps/v1"}
    engine["metadata"] |= {"namespace": "live", "labels": {"tier": "a"}}
    readings = read({"kustomization.yaml": {"resources": ["e.yaml"]} | layer, "e.yaml": engine})
    [node] = named(*readings.values()).values()
    return host(node), any(reading.unread for reading in readings.values())


@pytest.mark.parametrize(
    ("key", "takes", "leaves"),
    [
        ("namespace", "live", "trial"),
        ("name", "eng.*", "eng"),
        ("group", "apps", "batch"),
        ("version", "v1", "v2"),
        ("labelSelector", "tier in (a, b)", "tier notin (a)"),
        ("annotationSelector", "!note", "note"),
    ],
)
def test_a_patch_reaches_only_its_target(key, takes, leaves):
    for value, expected in ((takes, "new"), (leaves, "old")):
        assert built({"patches": [{"target": {key: value}, "patch": SET_HOST}]}) == (
            expected,
            False,
        )


@pytest.mark.parametrize(
    "layer",
    [
        {"replacements": [{"path": "r.yaml"}]},
        {"transformers": ["t.yaml"]},
        {"fieldOfALaterRelease": "x"},
        {"components": ["../missing"]},
        {"patches": [{"path": "missing.yaml"}]},
        {"patches": [{"target": {"name": "(e+)+x"}, "patch": SET_HOST}]},
        {"patches": [{"target": {"labelSelector": "tier>1"}, "patch": SET_HOST}]},
    ],
)
def test_what_is_not_modelled_leaves_flags_unknown(layer):
    assert built(layer) == (None, True)


@pytest.mark.parametrize(
    ("beside", "expected"),
    [({}, "old"), ({"compose.override.yml": "services: {}"}, None), ({".env": "H: new"}, None)],
)
def test_compose_files_that_are_not_followed(beside, expected):
    service = {"image": "vllm/vllm-openai", "command": ["--host", "${H:-old}"]}
    [node] = read({"compose.yaml": {"services": {"a": service}}}, beside)["compose.yaml"].nodes
    assert host(node) == expected


def test_a_missing_config_map_may_replace_a_scripts_default():
    script = {"command": ["sh", "-c"], "args": ['vllm serve m --host "${H:-old}"']}
    assert host(one(deployment(**script)).nodes[0]) == "old"
    assert not host(one(deployment(**script, envFrom=[{"configMapRef": {"name": "x"}}])).nodes[0])
