"""One launch command, through its wrappers and container, to the node that it starts."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from kvfence.check.facts import Fact, Node, Origin, Position, Program, Reading, UnreadInput
from kvfence.check.sources.engine_config import config_words
from kvfence.check.sources.flags import describe, parse_flags, table_for
from kvfence.check.sources.programs import (
    base_name,
    dynamo_defaults,
    entry_point,
    identify,
    image_version,
    is_engine_image,
)
from kvfence.check.sources.shell.docker import is_loopback, read_docker_run
from kvfence.check.sources.shell.listening import open_port
from kvfence.check.sources.shell.overrides import doubt_overridable
from kvfence.check.sources.shell.scope import Budget
from kvfence.check.sources.words import (
    ASSIGNMENT,
    HOLE,
    SPREAD,
    Env,
    Files,
    Word,
    known,
    no_files,
    secrets_in,
    span,
    text_of,
    vocabulary,
    word_at,
)
from kvfence.errors import InputError

MAX_NESTING = 16
MAX_WORDS = 10_000
LAUNCH = re.compile(
    r"launch_(?:server|router)|\b(?:vllm|sglang)\s+serve\b|vllm\.entrypoints\S{0,20}api_server"
    r"|dynamo\.(?:sglang|vllm)"
)
_SHELLS = frozenset({"sh", "bash", "dash", "ash", "zsh"})
_CONTAINERS = frozenset({"docker", "podman", "nerdctl"})
_REMOTE = frozenset({"ssh", "su", "tmux", "screen"})  # these take a command as one string
# Commands that talk about a launch without making one.
_MENTIONS = vocabulary(
    "echo printf grep egrep pgrep pkill kill killall ps which type man sed awk cat tee logger "
    "pip pip3 git ls cd test [ : log info warn die usage"
)


@dataclass(frozen=True)
class Context:
    """Where a command runs. Commands and scripts hold each other, so `run_script` is passed in."""

    name: str
    files: Files
    budget: Budget
    run_script: Callable[[Word, Sequence[Word], Env, "Context", bool], Reading]
    image: Fact[str] | None = None
    depth: int = 0
    open_env: bool = False  # variables may be set beyond those given

    def deeper(self) -> "Context":
        if self.depth >= MAX_NESTING:
            raise InputError(f"{self.budget.name}: commands nest over {MAX_NESTING} deep")
        return replace(self, depth=self.depth + 1)


def enter(words: Sequence[Word], env: Env, context: Context) -> Reading:
    """Read what a container is given, which its entry point may precede."""
    image = context.image
    reading = follow(words, env, context)
    if reading.nodes or reading.unread or not image:
        return reading
    first = text_of(words[0]) if words else "-"
    if first == "gateway" and re.search(r"(?:^|/)kvfence(?:[:@]|$)", image.value):
        return follow([Fact("kvfence", image.at), *words], env, context)
    program = entry_point(image)
    model = program is Program.VLLM and re.fullmatch(r"/?[^/]+/.+|[\ue000\ue001]", first)
    runs = re.search(r"\.(?:sh|py)$|/s?bin/", first)
    if program and (first.startswith("-") or (model and not runs)):
        return _node(program, words, env, words[0].at if words else image.at, context)
    scripted = any(re.search(r"\.(?:sh|py)$", text_of(word)) for word in words[:3])
    if words and is_engine_image(image) and (scripted or first.startswith(("-", HOLE))):
        reading.unread.append(unreadable(words[0].at))
    return reading


def unreadable(at: Position) -> UnreadInput:
    return UnreadInput(
        at,
        "this may start an engine, but its command could not be followed",
        "Pass the node's start-up log or URL, or the launch command as it runs.",
    )


def follow(words: Sequence[Word], env: Env, context: Context) -> Reading:
    """Find the launch in a command. Any unknown leading words are taken for wrappers."""
    if len(words) > MAX_WORDS:
        raise InputError(f"{context.budget.name}: a command has over {MAX_WORDS:,} words")
    env, texts, remote = dict(env), [text_of(word) for word in words], False
    if not words or base_name(words[0]) in _MENTIONS:
        return Reading()
    for at, word in enumerate(words):
        command = base_name(word)
        if assigned := ASSIGNMENT.fullmatch(texts[at]):
            env[assigned[1]] = word_at(assigned[2], word.at)
        elif command in ("env", "sudo", "ssh"):
            if command == "ssh":  # the files here are not the other machine's
                remote, context = True, replace(context, files=no_files)
            if _clears(command, texts[at + 1 : at + 6]):
                # Whether sudo or ssh passes a variable on is up to the machine's settings.
                env = {} if command == "env" else {k: word_at(HOLE, v.at) for k, v in env.items()}
        elif texts[at] in ("-u", "--unset") and "env" in map(base_name, words[:at][-8:]):
            env.pop("".join(texts[at + 1 : at + 2]), None)
        elif command in _CONTAINERS and "run" in texts[at + 1 : at + 3]:
            return _container(words[texts.index("run", at) + 1 :], env, context.deeper())
        elif command in _SHELLS and (reading := _shell(words[at + 1 :], env, context)):
            return reading
        elif (remote := remote or command in _REMOTE) and " " in texts[at]:
            if LAUNCH.search(texts[at]) or "docker run" in texts[at]:
                return _script(word, (), env, context)
        elif texts[at].endswith(".sh") and (file := context.files(texts[at])):
            start = Position(file[0], 1, "")
            return _script(Fact(file[1], start), words[at + 1 :], env, context, whole=True)
        elif (found := identify(words[at : at + 12], context.image)) and (
            at == 0 or found[1] > 1 or "".join(texts[at + 1 : at + 2]).startswith("--")
        ):
            end = at + found[1]
            defaults = dynamo_defaults(env) if texts[end - 1] == "dynamo.vllm" else []
            reading = _node(found[0], [*defaults, *words[end:]], env, span(words[at:end]), context)
            for node in reading.nodes:
                node.open_port = open_port(node, [base_name(w) for w in words[at:end]])
            return reading
    # A launcher that is not known here, or a program whose name is in an unknown variable.
    telling = ("--model-path", "--disaggregation-mode", "--kv-transfer-config")
    hidden = not known(base_name(words[0])) and any(text.startswith(telling) for text in texts)
    if hidden or LAUNCH.search(" ".join(texts)):
        return Reading(unread=[unreadable(words[0].at)])
    return Reading()


def _clears(command: str, options: list[str]) -> bool:
    if command == "env":
        return options[:1] in (["-i"], ["-"], ["--ignore-environment"])
    return command == "ssh" or not {"-E", "--preserve-env"} & set(options)


def _shell(words: Sequence[Word], env: Env, context: Context) -> Reading | None:
    for at, word in enumerate(words[:-1][:8]):
        if re.fullmatch(r"-[a-zA-Z]*c[a-zA-Z]*", text_of(word)):
            rest = [w for w in words[at + 1 :] if text_of(w) not in ("--", "-e", "-x")] or [word]
            return _script(rest[0], rest[2:], env, context)
    return None


def _script(
    script: Word, arguments: Sequence[Word], env: Env, context: Context, *, whole: bool = False
) -> Reading:
    if text_of(script) in (HOLE, SPREAD):
        return Reading(unread=[unreadable(script.at)] if is_engine_image(context.image) else [])
    return context.run_script(script, arguments, env, context.deeper(), whole)


def _container(words: Sequence[Word], env: Env, context: Context) -> Reading:
    box = read_docker_run(words, env, context.files)
    if box.image is None:
        return Reading()
    reference = text_of(box.image).replace(HOLE, "?").replace(SPREAD, "?")
    inside = replace(
        context,
        name=box.name or context.name,
        image=Fact(reference, box.image.at),
        files=lambda path: context.files(found) if (found := box.outside(path)) else None,
        open_env=not box.all_env,
    )
    if box.entrypoint and text_of(box.entrypoint):
        reading = follow([box.entrypoint, *box.words], box.env, inside)
    else:
        reading = enter(box.words, box.env, inside)
        if not reading.nodes and entry_point(inside.image) is Program.VLLM and box.words:
            # Nothing replaced the entry point, so a bare first word is a model's folder.
            reading = _node(Program.VLLM, box.words, box.env, box.image.at, inside)
    engine_flags = any(text_of(word).startswith(("--model", "--max-model")) for word in box.words)
    if engine_flags and "?" in reference and not reading.nodes and not reading.unread:
        reading.unread.append(unreadable(box.image.at))
    reading.secrets |= secrets_in((), box.env)
    for node in reading.nodes:
        node.all_env &= box.all_env
        node.device = node.device or box.device
        node.published = None if box.host_network else box.published
        if box.host_network and _listens_widely(node):
            node.published = Fact("the host's network", box.host_network.at)
        if not box.host_network:
            node.open_port = None
    return reading


def _listens_widely(node: Node) -> bool:
    if host := node.flags.get("host"):
        return not is_loopback(str(host.value))
    return node.program in (Program.VLLM, Program.SGLANG_ROUTER, Program.SMG)


def _node(
    program: Program, words: Sequence[Word], env: Env, at: Position, context: Context
) -> Reading:
    if any(text_of(word) in ("-h", "--help", "--version") for word in words):
        return Reading()
    table, image = table_for(program), context.image
    parsed = parse_flags(words, table)
    node = Node(context.name, at, {Origin.DECLARED}, program, image=image, env=dict(env))
    node.version, node.flags, node.all_env = image_version(image, program), parsed.flags, True
    reading = Reading([node], secrets=secrets_in(words, env))
    stray = parsed.stray
    if stray and program.is_engine and table.model and table.model not in node.flags:
        node.flags[table.model] = stray.pop(0)
    node.all_flags = parsed.complete and not stray
    garbled = (w for w in words if re.match("[\u2010-\u2015\u2212\u2018\u201c]", text_of(w)))
    for word in [*garbled, *(w for w in stray if known(text_of(w)))][:1]:
        node.all_flags = False
        remedy = "Check the command's dashes, quotes and line continuations."
        reading.mark_unread(word.at, "this word is neither a flag nor a flag's value", remedy)
    # SGLang accepts `--config=FILE`, but only reads the file if it is a word of its own.
    ignored = program is Program.SGLANG and any(text_of(w).startswith("--config=") for w in words)
    if program.is_engine and not ignored and (config := node.flags.get("config")):
        _merge_config(node, config, reading, context)
    if not parsed.complete:
        doubt_overridable(node, words, table)
    describe(node, table)
    return reading


def _merge_config(node: Node, config: Fact[object], reading: Reading, context: Context) -> None:
    assert node.program
    file = context.files(config.value) if isinstance(config.value, str) else None
    words = config_words(*file, node.program) if file else None
    if words is None:
        node.all_flags = False
        remedy = "Put the file beside this one, or pass the node's start-up log or URL."
        reading.mark_unread(config.at, "the engine's config file could not be read", remedy)
        return
    reading.secrets |= secrets_in(words, {})
    node.flags = parse_flags(words, table_for(node.program)).flags | node.flags
