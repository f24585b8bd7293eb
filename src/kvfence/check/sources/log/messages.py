"""What start-up and traffic lines say of a node."""

import re
from collections.abc import Callable

from kvfence.check.facts import EventKind, Fact, Program, Role
from kvfence.check.sources.log.events import read_event
from kvfence.check.sources.log.header import LogMessage
from kvfence.check.sources.log.node_log import NodeLog

Found = re.Match[str]

_N = r"\d{1,18}"
_VERSION = r"(?P<version>\d{1,4}\.\d{1,4}[\w.+-]{0,60})"
_CONTEXT = re.compile(rf"(?:context_len=|--context-length )({_N})([,.]|$)")
_DEVICE = re.compile(r"device_config=(\w+),")
_MODEL = re.compile(r"with config: model='([^']+)'")
_PREFILL = re.compile(r"#(?:bootstrap|unbootstrapped|inflight|transferring)-req")
_DECODE = re.compile(r"#(?:prealloc|transfer)-req|pre-allocated usage")
_RESOLVED = re.compile(
    r"(?<=, )(?:(?P<switch>enable_prefix_caching)=(?P<on>True|False)"
    rf"|(?P<name>max_seq_len|(?:tensor|pipeline|data)_parallel_size)=(?P<size>{_N})(?=,))"
)


def read_message(log: NodeLog, message: LogMessage) -> None:
    # Where a program prefixes its messages, a line with no prefix may be part of a prompt.
    trusted = bool(message.time or message.header["launcher"]) or not log.stamped
    log.stamped |= message.time is not None
    log.lines.append(message.line.number)
    del log.lines[1:-1]
    if not log.stamped:
        message.time = message.line.time
    if not read_event(log, message, trusted=trusted) and trusted:
        for pattern, handle in _MESSAGES:
            if found := pattern.match(message.text):
                handle(log, message, found)
                break
    if message.time:
        node = log.run.node
        # Ranks write slightly out of order. vLLM gives no year, so its times do not compare.
        late = message.program is Program.SGLANG and message.time < (node.last_seen or "")
        if not late:
            node.last_seen = message.time


def _server_args(log: NodeLog, message: LogMessage, found: Found) -> None:
    arguments = log.parse(message.text, found.end())
    at = message.at(0, len("server_args"))
    if log.run.arguments and not log.run.pool:
        earlier, rank = log.run.arguments[0].get("node_rank"), arguments.get("node_rank")
        if isinstance(rank, int) and isinstance(earlier, int) and rank != earlier:
            # Another host of the same node, in a shared log. The first host serves requests.
            if rank < earlier:
                log.run.arguments = arguments, at
            return
    log.restart(Program.SGLANG, at, message.time)
    log.run.arguments = arguments, at


def _smaller(known: Fact[int] | None, message: LogMessage, found: Found) -> Fact[int]:
    size = int(found["size"].replace(",", ""))
    if known and known.value <= size:
        return known
    return Fact(size, message.place(found, "shown"))


def _sglang_pool(log: NodeLog, message: LogMessage, found: Found) -> None:
    run, node = log.run, log.identify(Program.SGLANG, message.place(found))
    if found[0].startswith("KV pool holds"):
        run.pool_held = _smaller(run.pool_held, message, found)
    elif found.end("size") < len(message.text) or message.line.whole:
        run.pool = _smaller(run.pool, message, found)
    context = _CONTEXT.search(message.text)
    if context and (context[2] or message.line.whole):
        length = int(context[1])
        if not node.context_length or length > node.context_length.value:
            node.context_length = Fact(length, message.at(context.start(), context.end(1)))
    if not node.device and (cpu := re.search("available_cpu_mem", message.text)):
        node.device = Fact("cpu", message.place(cpu))


def _batch(log: NodeLog, message: LogMessage, found: Found) -> None:
    node = log.identify(Program.SGLANG, message.place(found))
    if node.role:
        return
    role, sign = (Role.PREFILL, _PREFILL) if found[1] == "Prefill" else (Role.DECODE, _DECODE)
    if evidence := sign.search(message.text):
        node.role = Fact(role, message.place(evidence))
    elif message.line.whole:
        log.run.plain_batches.add(found[1])
        if len(log.run.plain_batches) == 2:
            node.role = Fact(Role.SINGLE, message.place(found))


def _traffic(log: NodeLog, message: LogMessage, found: Found) -> None:
    if message.program:
        log.identify(message.program, message.place(found))


def _ready(log: NodeLog, message: LogMessage, found: Found) -> None:
    log.run.serving = True


def _vllm_banner(log: NodeLog, message: LogMessage, found: Found) -> None:
    log.restart(Program.VLLM, message.place(found), message.time)
    if found.end() < len(message.text) or message.line.whole:
        log.run.node.version = message.fact(found, "version")


def _vllm_args(log: NodeLog, message: LogMessage, found: Found) -> None:
    run, at = log.run, message.at(0, message.text.index(":"))
    after_banner = run.node.program is Program.VLLM and run.node.started
    # Some releases log their arguments in both ways, one after the other.
    again = run.arguments and run.arguments[0].text[0] != message.text[0] and not run.resolved
    if (run.arguments and not again) or run.pool or not after_banner:
        log.restart(Program.VLLM, at, message.time)
    log.run.arguments = log.parse(message.text, found.end()), at


def _vllm_engine(log: NodeLog, message: LogMessage, found: Found) -> None:
    known = log.run.node.version
    # An embedded engine has no banner, and one run's guard must not count for the next.
    again = (known and known.value != found["version"]) or EventKind.GUARD_ACTIVE in log.run.kinds
    if again and not log.run.node.started:
        log.restart(Program.VLLM, message.place(found), None)
    node = log.identify(Program.VLLM, message.place(found))
    for setting in _RESOLVED.finditer(message.text):
        value = setting["on"] == "True" if setting["switch"] else int(setting["size"])
        log.run.resolved[setting["switch"] or setting["name"]] = Fact(value, message.place(setting))
    node.version = node.version or message.fact(found, "version")
    if device := _DEVICE.search(message.text):
        node.device = message.fact(device, 1)
    if model := _MODEL.search(message.text):
        node.model = message.fact(model, 1)


def _vllm_built(log: NodeLog, message: LogMessage, found: Found) -> None:
    log.run.engine_built = message.line.number


def _vllm_context(log: NodeLog, message: LogMessage, found: Found) -> None:
    at = message.place(found)
    node = log.identify(Program.VLLM, at)
    # A draft model logs its own length after the served model's.
    if message.line.whole and not node.context_length:
        node.context_length = Fact(int(found[1]), at)


def _vllm_pool(log: NodeLog, message: LogMessage, found: Found) -> None:
    node = log.identify(Program.VLLM, message.place(found))
    log.run.pool = _smaller(log.run.pool, message, found)
    if not node.device and found["device"] == "CPU":
        node.device = Fact("cpu", message.place(found, "device"))
    # This has the last word, as the length may have been fitted to the pool.
    if length := found["length"]:
        value = int(length.replace(",", ""))
        if not node.context_length or node.context_length.value != value:
            node.context_length = Fact(value, message.place(found, "length"))


def _dev_mode(log: NodeLog, message: LogMessage, found: Found) -> None:
    at = message.place(found)
    node = log.identify(Program.VLLM, at)
    node.env["VLLM_SERVER_DEV_MODE"] = Fact("1", at)
    node.shown_env = frozenset(node.env)


def _router(log: NodeLog, message: LogMessage, found: Found) -> None:
    crate, path = message.header["crate"], message.header["path"] or ""
    # sglang-router 0.3 and smg share a crate's name; only the path of their build differs.
    if crate == "sglang_router_rs" or (crate == "smg" and "/sglang/" in path):
        program = Program.SGLANG_ROUTER
    elif crate == "smg":
        program = Program.SMG if "model_gateway/" in path else Program.OTHER_ROUTER
    elif crate == "vllm_router_rs":
        program = Program.VLLM_ROUTER
    else:
        return
    at = message.place(found)
    log.restart(program, at, message.time)
    node = log.run.node
    node.role = Fact(Role.ROUTER, at)
    node.flags["host"] = message.fact(found, "host")
    node.flags["port"] = Fact(int(found["port"]), message.place(found, "port"))
    flag = "vllm_pd_disaggregation" if program is Program.VLLM_ROUTER else "pd_disaggregation"
    node.flags[flag] = Fact("PrefillDecode" in found["mode"], message.place(found, "mode"))


_HANDLERS: dict[str, Callable[[NodeLog, LogMessage, Found], None]] = {
    r"(Prefill|Decode) batch\b": _batch,
    r"server_args=(?:\{|ServerArgs\()": _server_args,
    rf"(?P<shown>max_total_num_tokens=(?P<size>{_N}))(?:,|$)": _sglang_pool,
    rf"(?P<shown>KV pool holds (?P<size>{_N}) tokens)": _sglang_pool,
    # A hybrid model's limit is its full-attention pool, if it has one.
    r"Use sliding window memory pool(?:\. (?=full)| \(all SWA\)\. )"
    rf"(?P<shown>(?:full|swa)_layer_tokens=(?P<size>{_N}))(?:,|$)": _sglang_pool,
    r'INFO: +\S+ - "POST /(?:generate|v1/(?:chat/)?completions) ': _traffic,
    r"(?:Engine \d+: )?Avg prompt throughput: ": _traffic,
    rf"(?:[ ▄█▀]*█  version|vLLM (?:API )?server version) {_VERSION}": _vllm_banner,
    r"The server is fired up and ready to roll!": _ready,
    r"non-default args: \{|args: Namespace\(": _vllm_args,
    rf"Initializing an? (?:V\d )?LLM engine \(v{_VERSION}\)": _vllm_engine,
    r"init engine \(profile, create kv cache, warmup model\) took ": _vllm_built,
    rf"Using max model len ({_N})$": _vllm_context,
    r"(?P<shown>(?P<device>[A-Z]{3,4})(?: \+ host)? KV cache size: (?P<size>\d[\d,]{0,20}) tokens)"
    r"(?:, Maximum concurrency for (?P<length>\d[\d,]{0,20}) tokens)?": _vllm_pool,
    r"SECURITY WARNING: Development endpoints are enabled": _dev_mode,
    r"Starting router on (?P<host>\S+):(?P<port>\d{1,5}) \| mode: (?P<mode>\w+) ": _router,
}
_MESSAGES = [(re.compile(pattern), handle) for pattern, handle in _HANDLERS.items()]
