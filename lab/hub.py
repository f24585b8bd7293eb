"""Trained models, downloaded from the Hugging Face hub into the lab's cache."""

import json
import os
import sys
import urllib.error
import urllib.request
from http.client import HTTPException
from pathlib import Path

from lab import cache, namespace
from lab.errors import LabError
from lab.supervisor import run_step

FILES = ("*.json", "*.safetensors", "*.txt", "*.jinja")
ANSWER_SECONDS = 10
# A base model can only continue a text. After ChatML's role lines, it does not repeat a marker.
PLAIN_TEMPLATE = (
    "{% for message in messages %}{{ message.content }}{{ '' if loop.last else '\\n' }}{% endfor %}"
)


def is_cached(name: str) -> bool:
    return cache.has(*_entry(name))


def download(name: str) -> Path:
    """Return the folder with the files of the hub's model `name`, downloading them if need be."""

    def build(folder: Path) -> None:
        # kvfence depends on tokenizers, which brings the hub's client.
        if not (client := Path(sys.prefix, "bin/hf")).exists():
            raise LabError(f"there is no {client}: run the lab with kvfence's own Python")
        argv = [str(client), "download", name, "--local-dir", str(folder / "files")]
        argv += [word for pattern in FILES for word in ("--include", pattern)]
        run_step("download", argv, folder)
        if not any(folder.glob("files/*.safetensors")):
            raise LabError(f"the hub gave no safetensors weights for {name}")
        _add_chat_template(folder / "files")

    return cache.cached(*_entry(name), build) / "files"


def require_reachable(fetch_command: str) -> None:
    """Fail within seconds, where the hub's client would retry or wait for minutes."""
    namespace.require_network(fetch_command)
    endpoint = os.environ.get("HF_ENDPOINT") or "https://huggingface.co"
    try:
        request = urllib.request.Request(endpoint, method="HEAD")
        urllib.request.urlopen(request, timeout=ANSWER_SECONDS).close()
    except urllib.error.HTTPError as answer:
        answer.close()  # a mirror need not have a front page
    except (OSError, HTTPException, ValueError) as error:
        raise LabError(f"the model hub cannot be reached: {error}") from error


def _entry(name: str) -> tuple[str, object]:
    return f"model-{name.replace('/', '--')}", [name, FILES, PLAIN_TEMPLATE]


def _add_chat_template(folder: Path) -> None:
    """A base model has none, and an engine then refuses its chat route."""
    path = folder / "tokenizer_config.json"
    settings = json.loads(path.read_bytes()) if path.exists() else {}
    if "chat_template" not in settings and not any(folder.glob("chat_template.*")):
        path.write_text(json.dumps({**settings, "chat_template": PLAIN_TEMPLATE}, indent=1))
