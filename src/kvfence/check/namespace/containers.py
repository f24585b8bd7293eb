"""One container of a live pod: what its spec declares, tied to what its own log shows."""

from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, field, replace

from kvfence.check.facts import EventKind, Node, Origin, Position, Program, Reading
from kvfence.check.namespace.kubectl import Json, Kubectl, KubectlError
from kvfence.check.namespace.snapshot import GRANT
from kvfence.check.sources.log import read_log
from kvfence.check.streams import as_stream
from kvfence.check.views import flag, joined, joined_logs, predates, split_by_role, with_note

HEAD_BYTES = 2**20  # of the log of a container whose spec shows no engine

# A kubelet sends these in place of a log, with HTTP 200.
_LOST = (b"unable to retrieve container logs for ", b"failed to try resolving symlinks in path ")
_LWS = "leaderworkerset.sigs.k8s.io/"


@dataclass(eq=False)
class LiveContainer:
    kubectl: Kubectl
    pod: Json
    spec: Json
    file: str  # the pod's
    declared: list[Node] = field(default_factory=list)  # engines only
    current: list[Node] = field(default_factory=list)
    previous: list[Node] = field(default_factory=list)
    reading: Reading = field(default_factory=Reading)  # all but its nodes
    failed: bool = False  # to give a log

    @property
    def pod_name(self) -> str:
        return str(self.pod["metadata"]["name"])

    @property
    def status(self) -> Json:
        status = self.pod.get("status") or {}
        every = [*status.get("containerStatuses", ()), *status.get("initContainerStatuses", ())]
        return next((entry for entry in every if entry["name"] == self.spec["name"]), {})

    @property
    def started(self) -> str:
        return str(self.status.get("state", {}).get("running", {}).get("startedAt", ""))

    @property
    def logged_program(self) -> Program | None:
        return self.current[0].program if self.current else None

    @property
    def group(self) -> tuple[str, str, str] | None:
        """Which group of a LeaderWorkerSet its pod is in."""
        labels = self.pod["metadata"].get("labels", {})
        name, index = labels.get(_LWS + "name"), labels.get(_LWS + "group-index")
        return (self.kubectl.namespace, name, index) if name and index else None

    @property
    def is_worker(self) -> bool:
        return bool(self.pod["metadata"].get("labels", {}).get(_LWS + "worker-index", "0") != "0")

    @property
    def _has_run(self) -> bool:
        return bool(self.status.get("state", {}).keys() - {"waiting"} or self._restarted)

    @property
    def _restarted(self) -> bool:
        return bool(self.status.get("restartCount") or self.status.get("lastState"))

    def read_logs(self) -> None:
        # An image's own entry point may start an engine of which the spec says nothing.
        if not self._has_run or not (self.declared or self._log(limit=HEAD_BYTES)):
            return
        self.current = self._log()
        # While it waits to restart, both kinds of request give the run that ended last.
        if self._restarted and "waiting" not in self.status.get("state", {}):
            self.previous = self._log(previous=True)

    def nodes(self, saved: list[Node]) -> list[Node]:
        """Its engines. `saved` are the user's files that are named after its pod."""
        if max(map(len, (self.declared, self.current, self.previous))) > 1:
            self._mark_unread(
                f"Several engines write to the log of {self._title}, so their sizes may be mixed.",
                "Run one engine a container, or check each one's URL.",
            )
            return [*saved, *map(self._own, self.declared + self.current + self.previous)]
        if not (self.declared or self.current):
            return saved
        node = self._own(self._joined(saved))
        if not (self.failed or node.pool_tokens or _follows(node) or node.flags.get("headless")):
            self._mark_no_start_up(node)
        return [node]

    def _joined(self, saved: list[Node]) -> Node:
        past = [view for view in saved if self._has_ended(view)]
        saved = [view for view in saved if not self._has_ended(view)]
        logs = [view for view in saved if Origin.LOG in view.origins]
        notes = [view for view in saved if view.origins <= {Origin.ENVIRONMENT, Origin.VERSION}]
        views = [v for v in saved if Origin.LOG not in v.origins and v not in notes]
        _drop_repeats([*self.previous, *self.current], [*past, *logs])
        views += [joined_logs(logs + self.current)] if logs or self.current else []
        for spec in self.declared:
            other = any(predates(v, spec) or v.program not in (None, spec.program) for v in views)
            views.append(replace(spec, version=None) if other else spec)
        node = joined(views)
        for note in notes:
            node = with_note(node, note)
        # Never `joined_logs`: a rotated log would take the pool of the run before it.
        earlier = [replace(r, earlier_runs=[]) for log in past + self.previous for r in log.runs]
        if earlier:
            runs, origins = earlier + node.earlier_runs, node.origins | {Origin.LOG}
            node = replace(node, earlier_runs=runs, origins=origins)
        return replace(node, name=self.declared[0].name if self.declared else self.pod_name)

    def _has_ended(self, saved: Node) -> bool:
        """Whether a saved file is of an earlier process: a StatefulSet's pods keep their names."""
        seeds = {flag(view, "random_seed") for view in (saved, *self.current)} - {None}
        if len(seeds) > 1 or not saved.last_seen:
            return len(seeds) > 1
        # A log's clock is taken for UTC, as in most images. vLLM's gives no year.
        last = saved.last_seen[:19]
        return last < self.started.replace("T", " ")[19 - len(last) : 19]

    def _own(self, node: Node) -> Node:
        return replace(node, namespace=self.kubectl.namespace)

    def _log(self, *, previous: bool = False, limit: int = 0) -> list[Node]:
        name = f"{self.file}/{self.spec['name']}{'.previous' if previous else ''}.log"
        stream = self.kubectl.logs(self.pod_name, self.spec["name"], previous=previous, limit=limit)

        def blocks() -> Iterator[bytes]:
            # What came before a failure is still judged.
            try:
                first = next(stream, b"")
                if first.startswith(_LOST):
                    raise KubectlError("its node no longer has it")
                yield first
                yield from stream
            except KubectlError as error:
                self._mark_failed(error, previous)

        with closing(stream):
            reading = read_log(name, as_stream(blocks()))
        engines = [node for log in reading.nodes if log.is_engine for node in split_by_role(log)]
        self.reading.absorb(
            Reading(unread=[] if limit else reading.unread, secrets=reading.secrets)
        )
        return engines

    @property
    def _title(self) -> str:
        return f"{self.pod_name} (container {self.spec['name']})"

    def _mark_failed(self, error: KubectlError, previous: bool) -> None:
        self.failed |= not previous
        namespace = self.kubectl.namespace
        if error.reason == "Forbidden":
            problem = f"You may not read pods/log in namespace {namespace}, which shows the pools."
            self.reading.mark_unread(Position(namespace), problem, GRANT)
        else:
            self._mark_unread(
                f"The {'previous ' if previous else ''}log of {self._title} was not read to its "
                f"end: {error}.",
                "Try again, or check a copy from your log store.",
            )

    def _mark_no_start_up(self, node: Node) -> None:
        name = self.pod_name
        if not self._has_run or node.started:
            problem = f"{self._title} has not finished starting, so its pool is unknown."
            self._mark_unread(problem, "Check again when it is ready.")
        else:
            self._mark_unread(
                f"The log of {self._title} shows no start-up: it was rotated, or is not kept.",
                f"Add the whole log from your log store as {name}.log, or the pod's reply to "
                f"/server_info as {name}.json. Or restart the pod and check again.",
            )

    def _mark_unread(self, problem: str, remedy: str) -> None:
        self.reading.mark_unread(Position(self.file), problem, remedy)


def share_pools(nodes: list[Node]) -> None:
    """Give the other hosts of an engine the sizes that its first logs. Any may log rejections."""

    def engine(node: Node) -> tuple[str | None, str | None]:
        address = node.flags.get("dist_init_addr") if Origin.LOG in node.origins else None
        return node.namespace, str(address.value) if address and address.value else None

    leaders = {engine(node): node for node in nodes if not _follows(node)}
    for node in filter(_follows, nodes):
        if engine(node)[1] and (leader := leaders.get(engine(node))):
            node.pool_tokens = node.pool_tokens or leader.pool_tokens
            node.context_length = node.context_length or leader.context_length


def _drop_repeats(live: list[Node], saved: list[Node]) -> None:
    """A request that a saved copy of the log has too must count once."""
    kinds = (EventKind.REJECTED, EventKind.TRUNCATED)
    events = (e for log in saved for run in log.runs for e in run.events if e.kind in kinds)
    known = {(e.kind, e.time, e.request_id) for e in events}
    for run in (run for log in live for run in log.runs):
        run.events = [e for e in run.events if (e.kind, e.time, e.request_id) not in known]


def _follows(node: Node) -> bool:
    rank = node.flags.get("node_rank")
    return rank is not None and str(rank.value).isdecimal() and str(rank.value) != "0"
