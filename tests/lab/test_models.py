"""The model setting, over a stand-in for the hub."""

import http.server
import json
import sys
import threading

import pytest

from lab import LabError, cli, models, namespace
from lab.hub import PLAIN_TEMPLATE
from lab.loopback import HOST, free_ports, url

INSTRUCT, BASE = models.TRAINED_SOURCES
# Called as `hf download NAME --local-dir FOLDER ...`.
CLIENT = """#!/bin/sh
test -d "$HUB/$2" || { echo "404 for $2"; exit 1; }
cp -r "$HUB/$2" "$4"
"""


@pytest.fixture
def hub_down(monkeypatch):
    monkeypatch.setenv("no_proxy", HOST)
    monkeypatch.setenv("HF_ENDPOINT", url(free_ports(1)[0]))


@pytest.fixture
def publish(tmp_path, monkeypatch):
    def add(name, weights="model.safetensors", **tokenizer):
        folder = tmp_path / "hub" / name
        folder.mkdir(parents=True)
        (folder / weights).write_text(name)
        (folder / "tokenizer_config.json").write_text(json.dumps(tokenizer))

    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/hf").write_text(CLIENT)
    (tmp_path / "bin/hf").chmod(0o755)
    monkeypatch.setattr(sys, "prefix", str(tmp_path))
    monkeypatch.setenv("HUB", str(tmp_path / "hub"))
    monkeypatch.setenv("no_proxy", HOST)
    with http.server.HTTPServer((HOST, 0), http.server.BaseHTTPRequestHandler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        monkeypatch.setenv("HF_ENDPOINT", url(server.server_port))
        yield add
        server.shutdown()


def source_and_template(model):
    settings = json.loads((model.folder / "tokenizer_config.json").read_text())
    return (model.folder / "model.safetensors").read_text(), settings["chat_template"]


def test_the_instruct_model_is_preferred_and_keeps_its_template(publish):
    publish(INSTRUCT, chat_template="its own")
    publish(BASE)
    assert source_and_template(models.fetch()) == (INSTRUCT, "its own")


def test_the_base_model_stands_in_with_a_template(publish):
    publish(BASE)
    assert source_and_template(models.fetch()) == (BASE, PLAIN_TEMPLATE)


def test_with_neither_both_failures_are_shown(publish):
    with pytest.raises(models.NoTrainedModel, match=f"(?s)404 for {INSTRUCT}\n.*404 for {BASE}"):
        models.fetch()


def test_a_named_model_that_is_missing_is_no_reason_to_skip(publish):
    publish(BASE)
    with pytest.raises(LabError, match="404 for some/one") as failure:
        models.fetch("some/one")
    assert not isinstance(failure.value, models.NoTrainedModel)


def test_a_model_without_safetensors_is_refused(publish):
    publish("some/one", weights="pytorch_model.bin")
    with pytest.raises(LabError, match="no safetensors"):
        models.fetch("some/one")


@pytest.mark.usefixtures("hub_down")
def test_only_the_trained_model_needs_the_hub():
    assert (models.fetch("tiny-llama").folder / "config.json").exists()
    with pytest.raises(models.NoTrainedModel, match="hub cannot be reached"):
        models.fetch()


def test_inside_the_namespace_a_model_must_have_been_fetched(publish, monkeypatch):
    publish(BASE)
    publish("some/one")
    fetched = models.fetch()
    monkeypatch.setattr(namespace, "is_isolated", lambda: True)
    monkeypatch.setenv(namespace.ENTERED, "1")
    assert models.fetch() == fetched
    with pytest.raises(LabError, match="Run `python -m lab fetch some/one` first"):
        models.fetch("some/one")


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("", "unknown model"),
        ("tiny-lama", "unknown model 'tiny-lama': choose smollm2, tiny-llama"),
        ("/no/such/folder", "unknown model"),
        pytest.param("x" * 5000, "unknown model", id="too-long-for-a-path"),
        ("lab/tiny", "has no config.json"),
    ],
)
def test_bad_model(name, message):
    with pytest.raises(LabError, match=message):
        models.fetch(name)


@pytest.mark.usefixtures("stand_in")
@pytest.mark.parametrize("engine", ["sglang 0.5.19", "vllm 0.33.0", "llamacpp"])
@pytest.mark.parametrize("chosen", [True, False])
def test_the_option_overrides_the_variable(tmp_path, engine, chosen):
    (mine := tmp_path / "mine").mkdir()
    (mine / "config.json").write_text("{}")
    options = [f"--logs={tmp_path}", *([f"--model={mine}"] if chosen else [])]
    assert cli.main(["run", *engine.split(), "single", *options, "--", "true"]) == 0
    log = (tmp_path / "engine.log").read_text()
    assert (str(mine) in log, " tiny-llama " in log) == (chosen, not chosen)
