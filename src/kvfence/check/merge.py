"""Which views are of one node, and which nodes serve one model.

A wrong join could lend one node another's version or pool, and so a pass. Views are joined only
where one reading is possible; the rest stay apart, and their rules say what is missing.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from pathlib import PurePath
from typing import TypeVar

from kvfence.check.facts import Fact, Node, Origin, Presumed, Program, Role, UnreadInput
from kvfence.check.inventory import Deployment, Inventory
from kvfence.check.views import (
    date_earlier_runs,
    flag,
    joined,
    joined_logs,
    predates,
    split_by_role,
    with_note,
)
from kvfence.errors import InputError

_Key = TypeVar("_Key", bound=Hashable)

# What a file's name has besides its node's: prefill-server_info.json, prefill.log.1.gz.
_KIND = re.compile(
    r"(?:^|[._-])(?:(?:get.)?(?:server|model).?info|info|metrics|version|(?:v1.)?models|env(?:iron)?"
    r"|log(?:[.-][\d-]+)?|json|txt|prom|out|gz|previous)(?=$|[._-])",
    re.I,
)
_RANKS_DIFFER = 0.01  # sources may give the pools of different ranks
_SIDE_NOTES = {Origin.VERSION, Origin.MODELS, Origin.ENVIRONMENT}
_ROUTES_TO = {Program.SGLANG_ROUTER: Program.SGLANG, Program.VLLM_ROUTER: Program.VLLM}


def merge(
    views: Sequence[Node], versions: Mapping[Program | None, Fact[str]], salted: bool = False
) -> Inventory:
    """`versions` are the user's, for a program or for any engine, where no source has one."""
    unread: list[UnreadInput] = []
    tied = [view for view in views if view.from_cluster]
    views = [node for view in views if not view.from_cluster for node in split_by_role(view)]
    declared = [view for view in views if view.origins == {Origin.DECLARED}]
    running = _by_place([view for view in views if view.origins != {Origin.DECLARED}])
    proxies = [n for n in running + declared + tied if not n.is_engine]
    running = [n for n in running if n.is_engine]
    declared = [n for n in declared if n.is_engine]
    notes = [node for node in running if node.origins <= _SIDE_NOTES]
    running = [node for node in running if not node.origins <= _SIDE_NOTES]
    running = _where_unique(running, lambda n: (flag(n, "random_seed"), flag(n, "port")))
    running = _where_unique(running, lambda n: (n.program, _role(n), _model(n)))
    running = _where_unique(running, lambda n: (n.program, _role(n)))
    engines = _with_notes(_with_declared(running, declared), notes, unread)
    _drop_presumed(engines, versions)
    engines += [node for node in tied if node.is_engine]
    unversioned = {node.program for node in engines if not node.version} - versions.keys()
    if None in versions and len(unversioned) > 1:
        raise InputError(
            "nodes of SGLang and of vLLM name no version: say whose --engine-version is, as in "
            "sglang=0.5.23"
        )
    for node in engines:
        given = versions.get(node.program) or versions.get(None)
        node.version = node.version or given
        date_earlier_runs(node, given)
    for node in proxies:
        node.version = node.version or versions.get(node.program)
    _name_apart(engines + proxies)
    return Inventory(_deployments(engines, proxies), unread, salted)


def _grouped(nodes: Iterable[Node], key: Callable[[Node], _Key]) -> dict[_Key, list[Node]]:
    groups = defaultdict(list)
    for node in nodes:
        groups[key(node)].append(node)
    return dict(groups)


def _role(node: Node) -> Role | None:
    return node.role.value if node.role else None


def _model(node: Node) -> str | None:
    name = node.model.value if node.model else None
    return PurePath(name).name.lower() or name if isinstance(name, str) else None


def _stem(node: Node) -> str:
    return _KIND.sub("", PurePath(node.at.file).name).strip("._-")


def _by_place(views: list[Node]) -> list[Node]:
    """Join what came from one URL, or from files that are named alike."""
    in_file = _grouped(views, lambda view: view.at.file)

    def place(view: Node) -> Hashable:
        alone = len(in_file[view.at.file]) == 1
        return view.url or (PurePath(view.at.file).parent, _stem(view) if alone else view.name)

    nodes = []
    for group in _grouped(views, place).values():
        if not _agree(group):
            nodes += group
            continue
        logs = [view for view in group if Origin.LOG in view.origins]
        others = [view for view in group if Origin.LOG not in view.origins]
        run = [joined_logs(logs)] if logs else []
        stale = [v for v in others if run and v.origins <= _SIDE_NOTES and predates(run[0], v)]
        nodes += stale
        node = joined([view for view in others if view not in stale] + run)
        names = (view.name for view in logs if view.name not in PurePath(view.at.file).name)
        if not node.url and len(in_file[node.at.file]) == 1:
            node.name = next(names, _stem(node)) or _role(node) or node.name
        nodes.append(node)
    return nodes


def _agree(nodes: list[Node]) -> bool:
    programs, roles = {n.program for n in nodes}, set(map(_role, nodes))
    return len(programs - {None}) <= 1 and len(roles - {None}) <= 1


def _one_process(nodes: Sequence[Node]) -> bool:
    """Whether nothing that a process keeps for life differs between these views."""
    pools = {n.pool_tokens.value for n in nodes if n.pool_tokens and n.program is Program.SGLANG}
    kept = [{flag(node, name) for node in nodes} for name in ("port", "random_seed")]
    versions = {node.version.value for node in nodes if node.version}
    return all(len(values - {None}) <= 1 for values in (*kept, versions)) and (
        not pools or min(pools) >= max(pools) * (1 - _RANKS_DIFFER)
    )


def _where_unique(nodes: list[Node], key: Callable[[Node], tuple[object, ...]]) -> list[Node]:
    """Join the nodes that share a whole key, if no two of them have a source of one kind."""
    merged = []
    for values, group in _grouped(nodes, key).items():
        origins = [origin for node in group for origin in node.origins]
        alike = _agree(group) and _one_process(group) and len(set(map(_model, group)) - {None}) <= 1
        one = alike and None not in values and len(origins) == len(set(origins))
        merged += [joined(group)] if one else group
    return merged


def _with_declared(running: list[Node], declared: list[Node]) -> list[Node]:
    """Give each running node the environment and image of the workload that started it."""
    keys: list[Callable[[Node], Hashable]] = [
        lambda n: (n.program, _role(n), _model(n), flag(n, "port")),
        lambda n: (n.program, _role(n), _model(n)),
        lambda n: (n.program, _role(n)),
        lambda n: (n.program,),
    ]
    indexes = [_grouped(declared, key) for key in keys]
    by_name = _grouped(declared, lambda n: n.name)
    nodes, used = [], set()
    for node in running:
        # A pod's name is its workload's, with suffixes.
        parts = node.name.split("-")[:16]
        candidates = [by_name.get("-".join(parts[:n]), []) for n in range(len(parts), 0, -1)]
        alike = (index.get(key(node), []) for key, index in zip(keys, indexes, strict=True))
        candidates += [c for c in alike if len(c) == 1 and _one_process([node, c[0]])]
        match = next((c[0] for c in candidates if len(c) == 1 and _could_be(node, c[0])), None)
        nodes.append(joined([node, match]) if match else node)
        used.add(id(match))
    return nodes + [node for node in declared if id(node) not in used]


def _could_be(node: Node, declared: Node) -> bool:
    names = {_model(node), (flag(node, "model_path") or "").rpartition("/")[2].lower() or None}
    return (
        _agree([node, declared])
        and not predates(node, declared)
        and (not _model(declared) or _model(declared) in names or names == {None})
    )


def _with_notes(engines: list[Node], notes: list[Node], unread: list[UnreadInput]) -> list[Node]:
    """A version, a model list or an environment says nothing of whose it is, but for its name."""
    for note in notes:
        stem = "" if note.url else _stem(note).lower()
        roles = set(Role) & set(re.split(r"[\W_]+", stem))
        fitting = [
            n
            for n in engines
            if _agree([n, note]) and not predates(n, note) and (not roles or _role(n) in roles)
        ]
        for_all = not stem and len({n.program for n in fitting}) == 1
        owners = [n for n in fitting if stem and stem in (n.name.lower(), _role(n))]
        owners = owners or (fitting if not note.url and (len(fitting) == 1 or for_all) else [])
        if owners:
            ids = set(map(id, owners))
            engines = [with_note(n, note) if id(n) in ids else n for n in engines]
        elif note.program:
            engines.append(note)
        else:
            problem = f"It is not clear which node {note.at.file} is about."
            unread.append(
                UnreadInput(note.at, problem, "Name it after the node's log, as in prefill.env.")
            )
    return engines


def _name_apart(nodes: list[Node]) -> None:
    for group in _grouped(nodes, lambda n: n.name).values():
        for node in group if len(group) > 1 else ():
            node.name = f"{node.name} ({node.at.file}:{node.at.line})"


def _deployments(engines: list[Node], proxies: list[Node]) -> list[Deployment]:
    groups = []
    for same_engine in _grouped(engines, lambda n: n.program).values():
        by_model = _grouped(same_engine, _model)
        # Halves of a pair can name one model by two paths, and must still be compared.
        loose = [m for m, nodes in by_model.items() if m is None or _is_half(nodes)]
        strays = [node for model in loose for node in by_model.pop(model)]
        whole = list(by_model.values())
        groups += [whole[0] + strays] if len(whole) == 1 else [*whole, *filter(None, [strays])]
    gateways = [node for node in proxies if node.program is Program.GATEWAY]
    routers = [node for node in proxies if node.program is not Program.GATEWAY]
    deployments = [
        Deployment(
            next((n.model.value for n in group if n.model), None),
            group,
            [r for r in routers if _ROUTES_TO.get(r.program, group[0].program) is group[0].program],  # type: ignore[arg-type]
            [g for g in gateways if len(groups) == 1 or _forwards_to(g, group)],
        )
        for group in groups
    ]
    return deployments or ([Deployment(None, [], routers, gateways)] if proxies else [])


def _is_half(nodes: list[Node]) -> bool:
    return len(set(map(_role, nodes)) & {Role.PREFILL, Role.DECODE}) == 1


def _forwards_to(gateway: Node, engines: list[Node]) -> bool:
    upstreams = gateway.flags.get("upstreams")
    urls = upstreams.value if upstreams and isinstance(upstreams.value, list) else []
    return any(n.url in urls or any(f"//{n.name}:" in f"{url}:" for url in urls) for n in engines)


def _drop_presumed(engines: list[Node], versions: Mapping[Program | None, Fact[str]]) -> None:
    """A given version corrects presumed ones, unless it may be meant for a node that has none."""
    lacking = {node.program for node in engines if not node.version}
    presumed = [node for node in engines if isinstance(node.version, Presumed)]
    alone = None in versions and not lacking and len({node.program for node in presumed}) == 1
    for node in presumed:
        if alone or (node.program in versions and node.program not in lacking):
            node.version = None
