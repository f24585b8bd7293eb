"""From a container's command line to its nodes, for Compose and Kubernetes alike."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace

from kvfence.check.facts import (
    Fact,
    Node,
    Origin,
    Placement,
    Position,
    Program,
    Reading,
    Role,
    UnreadInput,
    Unresolved,
)
from kvfence.check.sources.gateway_config import add_mounted_config
from kvfence.check.sources.programs import image_version, is_other_image
from kvfence.check.sources.proxies import possible_proxy
from kvfence.check.sources.shell.launch import LAUNCH, unreadable
from kvfence.check.sources.shell.run import read_command
from kvfence.check.sources.templates import UNKNOWN
from kvfence.check.sources.words import HOLE, Env, Files, Word, text_of, word_at
from kvfence.check.sources.yaml_tree import narrow
from kvfence.errors import InputError

NOT_GIVEN = Unresolved("it comes from a variable or template whose value is not among the inputs")
HOST_NETWORK = "the host's network"

_WORD = re.compile(r"""(?:[^\s"'\\]|\\.|'[^']*'|"(?:[^"\\]|\\.)*+")++|(["'])""", re.S)
_QUOTED = re.compile(r"""\\(.)|'([^']*)'|"((?:[^"\\]|\\.)*+)\"""", re.S)
_UNKNOWN = re.compile(re.escape(UNKNOWN) + "_*")
_JSON = re.compile(r'(?:--[\w-]+=)?\s*\{\s*"')
_UNKNOWN_TRANSFER = re.compile(r'"kv_(?:connector|role)"\s*:\s*"?[^",]*' + re.escape(UNKNOWN))
_ROUTER_IMAGE = re.compile(r"lmstack-router|routing[-_]sidecar|disagg-sidecar", re.I)
# What an engine's image is also used for.
_CHORE = re.compile(
    r"huggingface-cli|\bhf download|snapshot_download|vllm bench|bench_serving|benchmark_serving"
    r"|mooncake[_.](?:master|store|http|client|mooncake)|lmcache[_ ](?:server|controller)"
    r"|dynamo\.planner|planner_sla|dynamo\.profiler|nats-server"
    r"|\bray (?:start|stop|kuberay-autoscaler)\b"
    r"|multi-node-serving\.sh worker|run_cluster\.sh.* --worker"
    r"|modelscope download|\bguidellm\b|\baiperf\b|genai-(?:perf|bench)|inference-perf"
    r"|\bvllm (?:launch render|chat|complete|collect-env)\b"
)
# What may start an engine after a chore.
_OWN_CODE = re.compile(
    r"\.(?:py|sh)\b|python[\d.]* +-m +(?!pip\b)|\bserve\b|uvicorn|torchrun|\bray job\b"
    r"|^\s*(?:eval\b|(?:exec +)?[\"']?[$\ue000\ue001]|(?:exec +)?\.?/(?!bin/|usr/bin/))"
)
_OWN_FLAGS = {
    Program.SGLANG: re.compile(
        r"--(?:model-path|disaggregation-(?!mode)|hicache-|enable-hierarchical-cache|tp-size"
        r"|mem-fraction-static|max-total-tokens|context-length|disable-radix-cache"
        r"|allow-auto-truncate|chunked-prefill-size)"
    ),
    Program.VLLM: re.compile(
        r"--(?:kv-transfer-config|max-model-len|gpu-memory-utilization|max-num-seqs"
        r"|(?:no-)?enable-prefix-caching|prefix-caching-hash-algo|num-gpu-blocks-override)"
    ),
}
_ADDRESSES_ELSEWHERE = re.compile(r"\binclude\W?:|(?:api_base|base_url)\W+os\.environ/", re.I)
_LOOPBACK = ("127.0.0.1", "::1", "localhost")
_ENGINE_PORTS = {"8000", "30000"}  # the defaults
_COMMANDS = {Program.SGLANG: "python3 -m sglang.launch_server", Program.VLLM: "vllm serve"}


@dataclass
class Container:
    name: str
    at: Position
    image: Fact[str] | None
    words: list[Word]
    env: Env
    files: Files
    all_flags: bool = True
    all_env: bool = True
    device: Fact[str] | None = None
    # Labels and names that may tell its role, most trusted first.
    hints: list[Fact[str]] = field(default_factory=list)
    # How it is reached from outside, each with the container's port if that is known.
    published: list[tuple[str | None, Fact[str]]] = field(default_factory=list)
    sibling_ports: frozenset[str] = frozenset()  # that only the pod's other containers declare
    placement: Placement | None = None
    settings: Iterable[str] = ()  # the files that it mounts, read only if it is no node


def read_container(container: Container) -> Reading:
    reading = _read(container, container.words)
    if not reading.nodes:
        _guess(container, reading)
    for node in reading.nodes:
        node.all_flags &= container.all_flags
        node.all_env &= container.all_env
        node.device = node.device or (container.device if node.is_engine else None)
        node.published = node.published or _published(node, container)
        node.open_port = None  # what the container publishes decides
        if node.is_engine and node.role is None:
            node.role = _role(node, container.hints)
    _place(container, reading)
    return reading


def _place(container: Container, reading: Reading) -> None:
    """Records where it stands, and where it may send requests if it is a gateway or no node."""
    if not reading.nodes:
        values = [fact.value for fact in container.env.values() if isinstance(fact.value, str)]
        texts = [*map(text_of, container.words), *values, *container.settings]
        image = container.image.value if container.image else ""
        texts += _litellm_config(container) if "litellm" in image else ()
        if other := possible_proxy(container.name, container.at, image, texts):
            other.published = _published(other, container)
            reading.others.append(other)
    for node in (*reading.nodes, *reading.others):
        node.placement = container.placement
        if node.program is Program.GATEWAY:
            add_mounted_config(node, container.files, reading)


def _litellm_config(container: Container) -> list[str]:
    """The text of the file that its --config names, if that holds every model's address."""
    named = re.search(r"(?<!\S)(?:--config[ =]|-c )(/\S+)", " ".join(map(text_of, container.words)))
    found = container.files(named[1]) if named else None
    return [found[1]] if found and not _ADDRESSES_ELSEWHERE.search(found[1]) else []


def doubt(node: Node) -> None:
    """Take back what was read of a node that something unread may have changed."""
    unknown = Unresolved("a part of the input that was not followed may change it")
    node.flags = {name: Fact(unknown, flag.at) for name, flag in node.flags.items()}
    node.env = {name: Fact(unknown, value.at) for name, value in node.env.items()}
    node.version, node.all_flags, node.all_env = None, False, False
    if node.role and node.role.value is Role.SINGLE:
        node.role = None


def hinted_role(hints: Iterable[Fact[str]]) -> Fact[Role] | None:
    for hint in hints:
        roles = [role for role in (Role.PREFILL, Role.DECODE) if role in hint.value.lower()]
        if len(roles) == 1:
            return Fact(roles[0], hint.at)
    return None


def split(line: Fact[str], unread: list[UnreadInput]) -> list[Fact[str]]:
    """A command line's words, unquoted but not expanded."""
    words: list[Fact[str]] = []
    for match in _WORD.finditer(line.value):
        at = narrow(line, *match.span())
        if match[1]:
            unread.append(UnreadInput(at, "a quote in this command is never closed", "Close it."))
            return [*words, Fact(UNKNOWN, at)]
        if text := match[0].replace("\\\n", "").removeprefix("\\ "):
            words.append(Fact(_QUOTED.sub(_unquote, text), at))
    return words


def _unquote(part: re.Match[str]) -> str:
    return part[1] or part[2] or re.sub(r'\\(["\\])', r"\1", part[3] or "")


def resolve(words: Iterable[Fact[str]]) -> Iterator[Word]:
    """Marks the unknown parts of words. JSON stays readable if it names its connector and role."""
    for word in words:
        readable = _JSON.match(word.value) and not _UNKNOWN_TRANSFER.search(word.value)
        yield word if readable else word_at(_UNKNOWN.sub(HOLE, word.value), word.at)


def _read(container: Container, words: Sequence[Word]) -> Reading:
    name, image, files = container.name, container.image, container.files
    try:
        return read_command(
            words, container.env, name=name, image=image, files=files, all_env=container.all_env
        )
    except InputError as error:
        problem = str(error).removeprefix(f"{name}: ")
        return Reading().mark_unread(container.at, problem, "Pass the node's start-up log instead.")


def _guess(container: Container, reading: Reading) -> None:
    """Adds a node for what looks like an engine or a router, though no command says so."""
    image = container.image.value.lower() if container.image else ""
    line = " ".join(map(text_of, container.words))
    if _ROUTER_IMAGE.search(image):
        reading.nodes.append(bare_router(container))
        return
    if is_chore(line):
        reading.unread = [item for item in reading.unread if item != unreadable(item.at)]
        return
    spelt = line.replace("_", "-")
    by_flags = [program for program, flags in _OWN_FLAGS.items() if flags.search(spelt)]
    if is_other_image(container.image) and not by_flags:
        return
    programs = [program for program in _COMMANDS if program in image] + by_flags
    if re.search(r"\bsgl\b", image):
        programs.append(Program.SGLANG)
    if re.search(r"llm-d-(?:dev|cuda|rocm|xpu|cpu|aws|hpu)|huggingfaceserver", image):
        programs.append(Program.VLLM)
    if not programs:
        # An entry point of its own may take the engine's settings from variables.
        given = " ".join(map(text_of, container.env.values()))
        told = f"{container.name} {line} {' '.join(container.env).lower()}"
        programs = [program for program, flags in _OWN_FLAGS.items() if flags.search(given)]
        programs += [program for program in _COMMANDS if container.device and program in told]
    if not programs:
        return
    words = [Fact(word, container.at) for word in _COMMANDS[programs[0]].split()]
    flags = (i for i, word in enumerate(container.words) if text_of(word).startswith("--"))
    guessed = _read(container, [*words, *container.words[next(flags, len(container.words)) :]])
    for node in guessed.nodes:
        node.all_flags = node.all_env = False
    # The node's log can fill in its flags, whereas unread input would stay.
    reading.unread = [item for item in reading.unread if item != unreadable(item.at)]
    reading.absorb(guessed)


def is_chore(script: str) -> bool:
    """Whether it does a job that needs no engine, and runs nothing else that may start one."""
    commands = re.split(r"[;&|\n]", script.replace("\\\n", " "))
    others = [command for command in commands if not _CHORE.search(command)]
    if len(others) == len(commands) or LAUNCH.search(script):
        return False
    return not any(map(_OWN_CODE.search, others))


def bare_router(container: Container) -> Node:
    router = Node.router(container.name, container.at, Origin.DECLARED)
    if release := image_version(container.image, Program.DYNAMO):
        router = replace(router, program=Program.DYNAMO, version=release, env=container.env)
    published = _published(router, container)
    return replace(
        router, image=container.image, placement=container.placement, published=published
    )


def _role(node: Node, hints: list[Fact[str]]) -> Fact[Role] | None:
    """A name counts for nothing against flags that leave the node no way to pass KV on."""
    transfer, mode = node.flags.get("kv_transfer_config"), node.flags.get("disaggregation_mode")
    connectors = set(re.findall(r"(\w+)Connector", str(transfer.value))) if transfer else set()
    local = bool(connectors) and connectors <= {"Offloading", "LMCache", "Multi"}
    if node.all_flags and not mode and (local or not transfer):
        return Fact(Role.SINGLE, node.at)
    return hinted_role(hints)


def _published(node: Node, container: Container) -> Fact[str] | None:
    flag = node.flags.get("port")
    port = str(flag.value) if flag and str(flag.value).isdecimal() else None
    ways = container.published
    if node.is_engine and node.all_flags and not flag:
        ways = [way for way in ways if way[0] not in container.sibling_ports - _ENGINE_PORTS]
    if node.all_flags and (host := node.flags.get("host")) and host.value in _LOOPBACK:
        ways = [way for way in ways if way[1].value != HOST_NETWORK]
    return next((how for to, how in ways if not (port and to) or to == port), None)


def count(text: str) -> int:
    """A number of replicas: one, unless it is spelt out."""
    return int(text) if re.fullmatch(r"[0-9]{1,9}", text) else 1
