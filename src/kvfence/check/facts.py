"""What the sources tell of a deployment. Each fact keeps the place where it was read."""

from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any, Generic, TypeVar

T = TypeVar("T", covariant=True)


@dataclass(frozen=True, slots=True)
class Position:
    """A place in an input: `text[start:end]` on that line. It may hold a key until it is shown."""

    file: str
    line: int = 1
    text: str = field(default="", repr=False)
    start: int = 0
    end: int = 0
    # What follows `text` in the file, if the value runs on: see `yaml_tree.narrow`.
    rest: str = field(default="", repr=False)


@dataclass(frozen=True, slots=True)
class Fact(Generic[T]):
    value: T
    at: Position


class Presumed(Fact[str]):
    """A version read from the tag of an image that is not the program's own."""

    __slots__ = ()


@dataclass(frozen=True, slots=True)
class Unresolved:
    """A value that the input does not spell out, such as a Secret's or an unset variable's."""

    why: str


class Disputed(Unresolved):
    """A variable on which a manifest and the running node's environment disagree."""


class Program(StrEnum):
    SGLANG = "sglang"
    VLLM = "vllm"
    SGLANG_ROUTER = "sglang-router"
    SMG = "smg"
    VLLM_ROUTER = "vllm-router"
    DYNAMO = "dynamo"  # its front end
    OTHER_ROUTER = "router"  # llm-d's sidecar and the like
    GATEWAY = "kvfence-gateway"

    @property
    def is_engine(self) -> bool:
        return self in (Program.SGLANG, Program.VLLM)


class Role(StrEnum):
    PREFILL = "prefill"
    DECODE = "decode"
    SINGLE = "single"  # both, on one node
    ROUTER = "router"
    GATEWAY = "gateway"


# How the engines and their launchers spell a role, in flags, logs, replies and metrics.
# vLLM's kv_both is given to either half of a pair, so it tells nothing.
ROLES = {
    **dict.fromkeys(("prefill", "kv_producer"), Role.PREFILL),
    **dict.fromkeys(("decode", "kv_consumer"), Role.DECODE),
    **dict.fromkeys(("null", "unified", "agg", "pd"), Role.SINGLE),
}


def role_of(name: Fact[Any] | None) -> Fact[Role] | None:
    """The role that a mode's name stands for, or the `kv_role` of vLLM's transfer settings."""
    value = name and (name.value.get("kv_role") if isinstance(name.value, dict) else name.value)
    return Fact(role, name.at) if name and (role := ROLES.get(str(value))) else None


def as_text(fact: Fact[Any] | None) -> Fact[str] | None:
    return fact if fact and isinstance(fact.value, str) else None


class Origin(StrEnum):
    """Kinds of source, most trusted first: what runs outranks what was meant to."""

    SERVER_INFO = "server-info"
    LOG = "log"
    METRICS = "metrics"
    MODELS = "models"
    VERSION = "version"
    ENVIRONMENT = "environment"  # the output of `env`
    DECLARED = "declared"  # a command, script, config file or manifest


class EventKind(StrEnum):
    REJECTED = "rejected"  # a prompt over the node's limit
    TRUNCATED = "truncated"  # one that was cut to fit it
    UNREAD_REJECTION = "unread-rejection"  # the words of either, in a line that was not understood
    RELEASE_TIMEOUT = "release-timeout"
    CHECKSUM_SKIPPED = "checksum-skipped"
    CANARY_INSTALLED = "canary-installed"
    GUARD_ACTIVE = "guard-active"
    GUARD_FAILED = "guard-failed"
    GUARD_REFUSED = "guard-refused"  # a request with wrong pages
    GUARD_OBSERVED = "guard-observed"  # one that it let through
    GUARD_DRAINING = "guard-draining"


@dataclass(frozen=True, slots=True)
class Event:
    kind: EventKind
    at: Position
    time: str | None = None  # as the log has it, in the node's own zone
    request_id: str | None = None
    tokens: int | None = None
    limit: int | None = None


@dataclass(frozen=True, slots=True)
class Service:
    """A name that leads to a container. A port is empty if it is unknown."""

    name: str
    port: str = ""
    target: str = ""


@dataclass(frozen=True)
class Placement:
    """Where a container stands among the others of its cluster or Compose project."""

    file: str
    workload: str
    project: str = ""  # the Compose file or Kustomize overlay that starts it
    owner: str = ""  # in Kubernetes, the object that describes it, as KIND/NAME
    labels: dict[str, str] = field(default_factory=dict)
    services: tuple[Service, ...] = ()
    name_taken: bool = False  # by a Service, which alone says where that name leads


class Doubt(StrEnum):
    """Why a path from outside may not be what it seems."""

    UNKNOWN_KEY = "unknown-key"  # a router's flags are not all known
    WORKER_KEY = "worker-key"  # a router has a key, which it may only present to its workers
    UNKNOWN_PROXY = "unknown-proxy"
    UNRESOLVED = "unresolved"  # a hop's targets are a guess


@dataclass(frozen=True)
class Exposure:
    """A path from outside to an engine, through routers or proxies."""

    entry: Fact[str]  # how the first of them is published
    hops: tuple[str, ...] = ()
    keyed: bool = False
    doubt: Doubt | None = None


@dataclass
class Node:
    """One process, or replicas of one. A source gives what it saw; `merge` joins those views."""

    name: str
    at: Position
    origins: set[Origin]
    program: Program | None = None
    role: Fact[Role] | None = None
    version: Fact[str] | None = None  # only what reads as a release's number
    image: Fact[str] | None = None
    replicas: int = 1
    url: str | None = None  # a live node's, with no credentials
    namespace: str | None = None  # in Kubernetes; None if its source names none
    from_cluster: bool = False  # a live namespace's, so already tied to its own log and spec
    # By the engine's own long name in snake case, as SGLang's `server_args` has them. A switch is
    # a bool; other values are as read, so a number may be a string. Any may be `Unresolved`.
    flags: dict[str, Fact[Any]] = field(default_factory=dict)
    env: dict[str, Fact[str | Unresolved]] = field(default_factory=dict)
    shown_env: frozenset[str] = frozenset()  # those that the running engine itself showed
    # Whether an absent flag or variable is known to be unset. A patch, or `"$@"`, leaves it open.
    all_flags: bool = False
    all_env: bool = False
    # As the running node reports them, never from a flag.
    pool_tokens: Fact[int] | None = None
    context_length: Fact[int] | None = None
    max_input_tokens: Fact[int] | None = None  # SGLang's max_req_input_len, or a gateway's limit
    model: Fact[str] | None = None
    device: Fact[str] | None = None  # cuda, cpu, …
    published: Fact[str] | None = None  # how it is reached from outside its host or cluster
    # Outside any container: where it may listen beyond loopback, for callers with no key.
    open_port: Position | None = None
    placement: Placement | None = None
    exposure: Exposure | None = None
    is_unknown: bool = False  # one of `Reading.others`
    forwards: bool = True  # false for one of those that is not named like a proxy
    # Routes that a live node answered with no key.
    open_routes: list[Fact[str]] = field(default_factory=list)
    # Summed over ranks, by name and the one label that matters: `name{outcome=timeout}`.
    counters: dict[str, Fact[float]] = field(default_factory=dict)
    # The rest is from a log: one run, from a start-up to the next.
    events: list[Event] = field(default_factory=list)
    events_left_out: int = 0
    started: str | None = None
    last_seen: str | None = None
    earlier_runs: list["Node"] = field(default_factory=list)
    may_overlap: bool = False  # an earlier run that may be another engine, still writing to the log

    @classmethod
    def router(
        cls, name: str, at: Position, origin: Origin, program: Program = Program.OTHER_ROUTER
    ) -> "Node":
        return cls(name, at, {origin}, program, Fact(Role.ROUTER, at))

    @property
    def is_engine(self) -> bool:
        """A node whose program is unknown counts as one."""
        return self.program is None or self.program.is_engine

    @property
    def runs(self) -> list["Node"]:
        """Oldest first, and ending with this one."""
        return [*self.earlier_runs, self]


@dataclass
class LiteLLMConfig:
    """The settings of one LiteLLM proxy. A switch is None if off, and holds None if unknown."""

    at: Position
    callbacks: dict[str, Position] = field(default_factory=dict)  # kvfence's that are in force
    named: Position | None = None  # where it first names one, in force or not
    doubt: tuple[str, Position] | None = None  # why LiteLLM may run with other settings
    sends_identity: Fact[bool | None] | None = None
    forwards: Fact[bool | None] | None = None  # its callers' headers
    fixed_headers: dict[str, Position] = field(default_factory=dict)  # by lower-case name
    caches: Fact[bool | None] | None = None
    semantic: Fact[bool | None] | None = None
    addresses: list[Fact[str]] = field(default_factory=list, repr=False)
    # The engines and routers that the inputs show at each of those addresses.
    reaches: dict[str, list[Node]] = field(default_factory=dict, repr=False)
    written_keys: list[Fact[str]] = field(default_factory=list)  # the settings' names
    hosted_only: bool = False  # no model is seen to be the operator's own


@dataclass(frozen=True)
class UnreadInput:
    """Part of an input that may describe a node, and could not be read. It forbids a clean exit."""

    at: Position
    problem: str
    remedy: str
    may_be_log: bool = False  # and so may hide a past leak


@dataclass
class Reading:
    """What one input gave."""

    nodes: list[Node] = field(default_factory=list)
    unread: list[UnreadInput] = field(default_factory=list)
    # Credentials seen anywhere in it, even outside a node, to keep out of all output.
    secrets: set[str] = field(default_factory=set, repr=False)
    # It was understood, though it may have no node of its own: a ConfigMap, a Service, a patch.
    supporting: bool = False
    # Programs that no rule judges, but through which requests may reach a node.
    others: list[Node] = field(default_factory=list)
    litellm: list[LiteLLMConfig] = field(default_factory=list)
    written_keys: list[Fact[str]] = field(default_factory=list)  # LiteLLM's variables, by name

    def mark_unread(
        self, at: Position, problem: str, remedy: str, *, may_be_log: bool = False
    ) -> "Reading":
        self.unread.append(UnreadInput(at, problem, remedy, may_be_log))
        return self

    def absorb(self, part: "Reading") -> None:
        self.nodes += part.nodes
        self.others += part.others
        self.litellm += part.litellm
        self.written_keys += part.written_keys
        self.unread += part.unread
        self.secrets |= part.secrets
        self.supporting |= part.supporting
