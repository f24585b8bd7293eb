"""Merges several sources' views of one node, by how far each source is trusted."""

from collections.abc import Sequence
from dataclasses import fields, replace
from typing import Any

from kvfence.catalog import engines
from kvfence.check.facts import Disputed, Fact, Node, Origin, Program, Role
from kvfence.check.sources.words import Env, names_secret

_SCALARS = [field.name for field in fields(Node) if field.default is None]
_KEY_FLAGS = ("api_key", "admin_api_key")
_RANKS = list(Origin)
_WHOLE_LIST = 200  # SGLang logs several hundred arguments; fewer is an excerpt


def flag(node: Node, name: str) -> Any:
    """A flag's value if it is a plain one, as text."""
    fact = node.flags.get(name)
    return str(fact.value) if fact and isinstance(fact.value, str | int) else None


def joined(views: Sequence[Node]) -> Node:
    """One node from several views of it. The more trusted source wins where they differ."""
    views = sorted(views, key=lambda view: min(map(_RANKS.index, view.origins)))
    node = views[0]
    for view in views[1:]:
        node = _with_past(node, view) if _of_an_earlier_run(view, node) else _filled(node, view)
    return node


def with_note(node: Node, note: Node) -> Node:
    """Add a reply to /version or an environment, which outranks a manifest that `node` holds."""
    both = replace(joined([node, note]), name=node.name, at=node.at)
    if Origin.ENVIRONMENT in note.origins - node.origins:
        both.env = _environment(note, node) | {name: node.env[name] for name in node.shown_env}
    if note.version and node.version and node.image and node.version.at == node.image.at:
        both.version = note.version
    return both


def joined_logs(logs: Sequence[Node]) -> Node:
    """One node from its rotated logs. A file with no start-up carries on the run before it."""
    runs: list[Node] = []
    for log in sorted(logs, key=lambda log: log.last_seen or ""):
        first, *later = _runs_apart(log)
        if runs and not first.flags:
            last_seen = first.last_seen or runs[-1].last_seen
            first = replace(_filled(runs.pop(), first), last_seen=last_seen)
        runs += [first, *later]
    return replace(runs[-1], earlier_runs=runs[:-1])


def split_by_role(log: Node) -> list[Node]:
    """Logs of prefill and decode, one after the other in a stream, are not a restart."""
    by_role: dict[Role | None, list[Node]] = {}
    for run in _runs_apart(log):
        role = run.role or log.role
        by_role.setdefault(role.value if role else None, []).append(run)
    if len(by_role) == 1:
        return [log]
    return [
        replace(runs[-1], name=f"{log.name}/{role or 'engine'}", earlier_runs=runs[:-1])
        for role, runs in by_role.items()
    ]


def date_earlier_runs(node: Node, given: Fact[str] | None) -> None:
    """An earlier run may be of an earlier release. Releases differ in the arguments they log."""
    for run in node.earlier_runs:
        run.role, run.program = run.role or node.role, run.program or node.program
        if not run.version:
            run.version = node.version if _same_release(run, node) else None if run.flags else given


def predates(log: Node, other: Node) -> bool:
    """Whether a log lacks an argument that `other`'s release always logs, as after an upgrade."""
    release = engines.release(other.version.value) if other.version else None
    return (
        release is not None
        and log.program is Program.SGLANG
        and not log.version
        and log.all_flags
        and len(log.flags) >= _WHOLE_LIST
        and "enable_unified_cache_external_linker" not in log.flags
        and engines.engines().feature["rejection-stops-decode"].covers(release)
    )


def _runs_apart(log: Node) -> list[Node]:
    return [*log.earlier_runs, replace(log, earlier_runs=[])]


def _same_release(run: Node, node: Node) -> bool:
    return bool(run.flags) and run.all_flags and run.flags.keys() == node.flags.keys()


def _of_an_earlier_run(view: Node, node: Node) -> bool:
    """SGLang draws a seed at each start, so a log with another is not of the running process."""
    seeds = {flag(view, "random_seed"), flag(node, "random_seed")} - {None}
    return Origin.LOG in view.origins and len(seeds) == 2


def _with_past(node: Node, log: Node) -> Node:
    runs = [*_runs_apart(log), *node.earlier_runs]
    return replace(node, origins=node.origins | log.origins, earlier_runs=runs)


def _filled(node: Node, view: Node) -> Node:
    # What a complete list of a running node's flags lacks is unset, whatever a manifest says.
    outranked = node.all_flags and view.origins == {Origin.DECLARED}
    flags = dict(node.flags) if outranked else view.flags | node.flags
    for name in _KEY_FLAGS:
        # An engine that hides its key must not hide a script that spells it out.
        if name in view.flags and name in flags and not _spelt_out(flags[name]):
            flags[name] = view.flags[name] if flags[name].value else flags[name]
    return replace(
        node,
        **{name: getattr(node, name) or getattr(view, name) for name in _SCALARS},
        origins=node.origins | view.origins,
        flags=flags,
        env=_environment(node, view),
        shown_env=node.shown_env | view.shown_env,
        all_flags=node.all_flags or view.all_flags,
        all_env=node.all_env or view.all_env,
        open_routes=node.open_routes + view.open_routes,
        counters=view.counters | node.counters,
        events=node.events + view.events,
        events_left_out=node.events_left_out + view.events_left_out,
        earlier_runs=view.earlier_runs + node.earlier_runs,
    )


def _environment(upper: Node, lower: Node) -> Env:
    """A whole environment outranks a manifest. Part of one may be a .env file that is unused."""
    env = lower.env | upper.env
    if Origin.ENVIRONMENT not in upper.origins or Origin.DECLARED not in lower.origins:
        return env
    for name, declared in lower.env.items():
        differs = isinstance(declared.value, str) and declared.value != env[name].value
        if names_secret(name) and declared.value and _spelt_out(declared):
            env[name] = declared  # the manifest exposes it, whatever the process has
        elif name not in upper.env if upper.all_env else differs:
            env[name] = Fact(Disputed("the sources differ"), declared.at)
    return env


def _spelt_out(key: Fact[Any]) -> bool:
    return isinstance(key.value, str | list) and not any(
        m in str(key.value) for m in ("<redacted>", "***")
    )
