"""The parts of a server's replies that change only with the engine behind them. Pure."""

import re
from typing import Any

import msgspec

MODELS, INFO, WORKERS, METRICS = "/v1/models", "/server_info", "/workers", "/metrics"
ABSENT = b"absent"
# Other numbers, lists and tables hold load and loaded adapters, which callers change.
_SETTING = re.compile(
    r"start(up|ed)?_(time|at)|^started$|boot|seed|^pid$|_id$|^launch"
    r"|^max_|^context_|^(page|tp|dp|pp)_size$"
)
_CLOCK = re.compile(r"uptime|^timestamp|^now$|^time$|^date$|^last_|^current_|request_id")
_START_TIME = re.compile(rb"^process_start_time_seconds\b.* (\S+)$", re.MULTILINE)


def fingerprint(path: str, body: bytes) -> bytes:
    """What is lasting in the reply to GET `path`."""
    if path == METRICS:
        return b" ".join(sorted(_START_TIME.findall(body))) or ABSENT
    lasting: object
    if path == MODELS:
        fields = ("id", "root", "owned_by", "max_model_len")
        lasting = sorted(str([model.get(name) for name in fields]) for model in _base_models(body))
    elif path == WORKERS:
        lasting = sorted(
            str([w.get("url"), w.get("id")] if isinstance(w, dict) else w) for w in _workers(body)
        )
    else:
        lasting = {
            name: value
            for name, value in _object(body).items()
            if (isinstance(value, str | bool) or _SETTING.search(name)) and not _CLOCK.search(name)
        }
    return msgspec.json.encode(lasting, order="sorted") if lasting else ABSENT


def created(models: bytes) -> str:
    """The models' `created`. Some servers give their start time there, and others the time now."""
    return str(sorted(str(model.get("created")) for model in _base_models(models)))


def worker_urls(workers: bytes) -> list[str]:
    """A router lists a data-parallel worker once for each rank, as URL@RANK."""
    urls = (str(w.get("url") if isinstance(w, dict) else w) for w in _workers(workers))
    return list(dict.fromkeys(url.partition("@")[0] for url in urls))


def _base_models(body: bytes) -> list[dict[str, Any]]:
    listed = _object(body).get("data")
    models = listed if isinstance(listed, list) else []
    return [model for model in models if isinstance(model, dict) and not model.get("parent")]


def _workers(body: bytes) -> list[Any]:
    return listed if isinstance(listed := _object(body).get("workers"), list) else []


def _object(body: bytes) -> dict[str, Any]:
    try:
        return msgspec.json.decode(body, type=dict[str, Any])
    except (msgspec.DecodeError, ValueError, RecursionError):
        return {}
