"""`python -m lab`."""

import argparse
import inspect
import os
import signal
import sys
from pathlib import Path
from typing import Any

from lab import foreground, models, namespace, plugins, sglang
from lab.deployment import log_folder
from lab.engines import ENGINES, Layout, choices, releases
from lab.errors import LabError

# As `env` and `timeout` do: the low statuses belong to the command, and 1 means a leak to an audit.
LAB_FAILED = 125


def main(argv: list[str]) -> int:
    split = argv.index("--") if "--" in argv else len(argv)
    options, command = _parser().parse_args(argv[:split]), argv[split + 1 :]
    # Unwind on SIGTERM as on Ctrl-C, so that everything has stopped by the time we exit.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        if options.action == "install":
            return _install(options.words, command)
        if options.action == "fetch":
            return _fetch(options.model, command)
        foreground.check(command)
        if options.action == "run":
            return _run(options, command)
        namespace.enter()
        foreground.become(command)
    except LabError as error:
        print(f"lab: {error}", file=sys.stderr)
        return LAB_FAILED
    except KeyboardInterrupt:
        return 128 + signal.SIGINT


def _install(words: list[str], command: list[str]) -> int:
    if command:
        raise LabError("install takes no command")
    for name, *version in releases(words):
        print(ENGINES[name].install(*version), flush=True)
    return 0


def _fetch(model: str | None, command: list[str]) -> int:
    if command:
        raise LabError("fetch takes no command")
    print(models.fetch(model).folder)
    return 0


def _run(options: argparse.Namespace, command: list[str]) -> int:
    engine = ENGINES[options.engine]
    version = [options.version] if engine.versions else []
    # What the user left out takes the layout's own default.
    given = {name: value for name, value in vars(options).items() if name in OPTIONS}
    given["logs"] = logs = log_folder(given.get("logs"))
    if "env" in given:
        given["env"] = dict(given["env"])
    if guard := getattr(options, "guard", None):
        variables, mine = plugins.environment(guard), given.get("env", {})
        paths = filter(None, (variables["PYTHONPATH"], mine.get("PYTHONPATH")))
        given["env"] = {**variables, **mine, "PYTHONPATH": os.pathsep.join(paths)}
    # Both while there is still a network.
    model = models.fetch(given.get("model"))
    engine.install(*version)
    namespace.enter()
    title = " ".join([engine.title, *version])
    print(f"lab: starting {title} on {model.folder}; logs in {logs}", file=sys.stderr)
    with options.start(*version, **given) as deployment:
        print(f"lab: ready at {deployment.url}", file=sys.stderr)
        nodes = {f"KVFENCE_LAB_{name.upper()}_URL": url for name, url in deployment.nodes.items()}
        return foreground.run(
            [word.replace("{url}", deployment.url) for word in command],
            {**os.environ, "KVFENCE_LAB_URL": deployment.url, **nodes},
        )


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text)


def _variable(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not (name and equals):
        raise argparse.ArgumentTypeError("expected NAME=VALUE")
    return name, value


TOKENS = {"type": _positive, "metavar": "TOKENS"}
MODE = {"action": "append", "choices": sglang.MODES, "help": "a way to serve; repeatable"}
MODEL = {"metavar": "MODEL", "help": f"{models.CHOICES}. Default: ${models.VARIABLE}, or the first"}

# By the layout parameter that each sets. A layout offers those that are in its signature.
OPTIONS: dict[str, tuple[str, dict[str, Any]]] = {
    "model": ("--model", MODEL),
    "modes": ("--mode", MODE),
    "prefill_modes": ("--prefill-mode", MODE),
    "decode_modes": ("--decode-mode", MODE),
    "v2": ("--v2", {"action": "store_true", "help": "the V2 model runner, on interpreted Triton"}),
    "fork": ("--fork", {"action": "store_true", "help": "start sooner: fork, do not spawn"}),
    "context": ("--context", TOKENS),
    "pool": ("--pool", TOKENS),
    "prefill_pool": ("--prefill-pool", TOKENS),
    "decode_pool": ("--decode-pool", TOKENS),
    "cache_report": ("--no-cache-report", {"action": "store_false", "help": "hide cached counts"}),
    "keys": ("--key", {"action": "append", "metavar": "KEY", "help": "an API key to accept"}),
    "flags": ("--flag", {"action": "append", "metavar": "ARG", "help": "--flag=--name=value"}),
    "env": ("--env", {"action": "append", "type": _variable, "metavar": "NAME=VALUE"}),
    "logs": ("--logs", {"type": Path, "metavar": "DIR", "help": "default: a temporary folder"}),
    "timeout": ("--timeout", {"type": _positive, "metavar": "SECONDS", "help": "for each process"}),
}
LAYOUTS = {
    "single": "one node",
    "routed": "one node behind a router",
    "pair": "prefill and decode behind a router",
}


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m lab", description="Install and start real engines on a CPU."
    )
    actions = parser.add_subparsers(dest="action", required=True)

    install = actions.add_parser("install", help="install engines into the cache")
    install.add_argument("words", nargs="+", metavar="ENGINE [VERSION...]", help=choices())

    fetch = actions.add_parser("fetch", help="download or build a model into the cache")
    fetch.add_argument("model", nargs="?", metavar="MODEL", help=MODEL["help"])

    actions.add_parser(
        "isolated",
        help="run a command with loopback as its only network",
        usage="%(prog)s -- COMMAND...",
    )

    run = actions.add_parser("run", help="start an engine, run a command against it, stop it")
    engines = run.add_subparsers(dest="engine", required=True)
    for name, engine in ENGINES.items():
        if not engine.layouts:
            continue
        chosen = engines.add_parser(name, help=engine.title)
        if engine.versions:
            chosen.add_argument("version", choices=engine.versions)
        layouts = chosen.add_subparsers(dest="layout", required=True)
        for layout in engine.layouts:
            end = "End with `-- COMMAND...`. In it, {url} stands for the endpoint."
            summary = LAYOUTS[layout.__name__]
            _add_options(layouts.add_parser(layout.__name__, help=summary, epilog=end), layout)
    return parser


def _add_options(parser: argparse.ArgumentParser, layout: Layout) -> None:
    parser.set_defaults(start=layout)
    parameters = inspect.signature(layout).parameters
    for name, (option, settings) in OPTIONS.items():
        if name in parameters:
            parser.add_argument(option, dest=name, default=argparse.SUPPRESS, **settings)
    if "env" in parameters:
        summary = "load this checkout's guard; give its settings with --env"
        parser.add_argument("--guard", choices=("enforce", "observe"), help=summary)
