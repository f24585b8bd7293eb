"""Which views are of one node.

A wrong join could lend one node another's version or pool, and so a pass. Views are joined only
where one reading is possible; the rest stay apart, and their rules say what is missing.
"""

import re
from collections.abc import Callable, Hashable, Mapping, Sequence
from pathlib import PurePath

from kvfence.check.facts import (
    Fact,
    LiteLLMConfig,
    Node,
    Origin,
    Presumed,
    Program,
    Role,
    UnreadInput,
)
from kvfence.check.inventory import Inventory
from kvfence.check.topology import arrange
from kvfence.check.topology.grouping import grouped, model_of, role_of
from kvfence.check.topology.places import infer_namespaces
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

# What a file's name has besides its node's: prefill-server_info.json, prefill.log.1.gz.
_KIND = re.compile(
    r"(?:^|[._-])(?:(?:get.)?(?:server|model).?info|info|metrics|version|(?:v1.)?models|env(?:iron)?"
    r"|log(?:[.-][\d-]+)?|json|txt|prom|out|gz|previous)(?=$|[._-])",
    re.I,
)
_RANKS_DIFFER = 0.01  # sources may give the pools of different ranks
_SIDE_NOTES = {Origin.VERSION, Origin.MODELS, Origin.ENVIRONMENT}


def merge(
    views: Sequence[Node],
    versions: Mapping[Program | None, Fact[str]],
    salted: bool = False,
    others: Sequence[Node] = (),
    litellm: Sequence[LiteLLMConfig] = (),
) -> Inventory:
    """`versions` are the user's, for a program or for any engine, where no source has one."""
    unread: list[UnreadInput] = []
    tied = [view for view in views if view.from_cluster]
    views = [node for view in views if not view.from_cluster for node in split_by_role(view)]
    declared = [view for view in views if view.origins == {Origin.DECLARED}]
    running = [view for view in views if view.origins != {Origin.DECLARED}]
    infer_namespaces(running, declared + tied)
    running = _by_place(running)
    proxies = [n for n in running + declared + tied if not n.is_engine]
    running = [n for n in running if n.is_engine]
    declared = [n for n in declared if n.is_engine]
    notes = [node for node in running if node.origins <= _SIDE_NOTES]
    running = [node for node in running if not node.origins <= _SIDE_NOTES]
    running = _where_unique(running, lambda n: (flag(n, "random_seed"), flag(n, "port")))
    running = _where_unique(running, lambda n: (n.program, role_of(n), model_of(n), n.namespace))
    running = _where_unique(running, lambda n: (n.program, role_of(n), model_of(n)))
    running = _where_unique(running, lambda n: (n.program, role_of(n)))
    engines = _with_notes(_with_declared(running, declared), notes, unread)
    engines += [node for node in tied if node.is_engine]
    _drop_presumed(engines, versions)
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
    inventory = arrange(engines, proxies, others, litellm)
    return Inventory(inventory.deployments, unread + inventory.unread, salted)


def _drop_presumed(engines: list[Node], versions: Mapping[Program | None, Fact[str]]) -> None:
    """A given version corrects presumed ones, unless it may be meant for a node that has none."""
    lacking = {node.program for node in engines if not node.version}
    presumed = [node for node in engines if isinstance(node.version, Presumed)]
    alone = None in versions and not lacking and len({node.program for node in presumed}) == 1
    for node in presumed:
        if alone or (node.program in versions and node.program not in lacking):
            node.version = None


def _stem(node: Node) -> str:
    return _KIND.sub("", PurePath(node.at.file).name).strip("._-")


def _by_place(views: list[Node]) -> list[Node]:
    """Join what came from one URL, or from files that are named alike."""
    in_file = grouped(views, lambda view: view.at.file)

    def place(view: Node) -> Hashable:
        alone = len(in_file[view.at.file]) == 1
        name = _stem(view) if alone else view.name
        return view.url or (PurePath(view.at.file).parent, name, view.namespace)

    nodes = []
    for group in grouped(views, place).values():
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
            node.name = next(names, _stem(node)) or role_of(node) or node.name
        nodes.append(node)
    return nodes


def _agree(nodes: list[Node]) -> bool:
    kinds = {n.program for n in nodes}, set(map(role_of, nodes)), {n.namespace for n in nodes}
    return all(len(values - {None}) <= 1 for values in kinds)


def _one_process(nodes: Sequence[Node]) -> bool:
    """Whether nothing that a process keeps for life differs between these views."""
    pools = {n.pool_tokens.value for n in nodes if n.pool_tokens and n.program is Program.SGLANG}
    kept = [{flag(node, name) for node in nodes} for name in ("port", "random_seed")]
    versions = {node.version.value for node in nodes if node.version}
    return all(len(values - {None}) <= 1 for values in (*kept, versions)) and (
        not pools or min(pools) >= max(pools) * (1 - _RANKS_DIFFER)
    )


def _one_model(nodes: Sequence[Node]) -> bool:
    """A log names a model by its weights, and a live node by the name that it serves."""
    weights = {flag(node, "model_path") for node in nodes}
    return len(set(map(model_of, nodes)) - {None}) <= 1 or (len(weights) == 1 and all(weights))


def _where_unique(nodes: list[Node], key: Callable[[Node], tuple[object, ...]]) -> list[Node]:
    """Join the nodes that share a whole key, if no two of them have a source of one kind."""
    merged = []
    for values, group in grouped(nodes, key).items():
        origins = [origin for node in group for origin in node.origins]
        alike = _agree(group) and _one_process(group) and _one_model(group)
        one = alike and None not in values and len(origins) == len(set(origins))
        merged += [joined(group)] if one else group
    return merged


def _with_declared(running: list[Node], declared: list[Node]) -> list[Node]:
    """Give each running node the environment and image of the workload that started it."""
    keys: list[Callable[[Node], Hashable]] = [
        lambda n: (n.program, role_of(n), model_of(n), flag(n, "port")),
        lambda n: (n.program, role_of(n), model_of(n)),
        lambda n: (n.program, role_of(n)),
        lambda n: (n.program,),
    ]
    keys.insert(0, lambda n: n.name)
    anywhere = [grouped(declared, key) for key in keys]
    spaces = grouped(declared, lambda n: n.namespace)
    within = {
        space: [grouped(nodes, key) for key in keys] for space, nodes in spaces.items() if space
    }
    nodes, used = [], set()
    for node in running:
        by_name, *indexes = within.get(node.namespace or "", anywhere)
        # A pod's name is its workload's, with suffixes.
        parts = node.name.split("-")[:16]
        candidates = [by_name.get("-".join(parts[:n]), []) for n in range(len(parts), 0, -1)]
        alike = (index.get(key(node), []) for key, index in zip(keys[1:], indexes, strict=True))
        candidates += [c for c in alike if len(c) == 1 and _one_process([node, c[0]])]
        match = next((c[0] for c in candidates if len(c) == 1 and _could_be(node, c[0])), None)
        nodes.append(joined([node, match]) if match else node)
        used.add(id(match))
    return nodes + [node for node in declared if id(node) not in used]


def _could_be(node: Node, declared: Node) -> bool:
    names = {model_of(node), (flag(node, "model_path") or "").rpartition("/")[2].lower() or None}
    return (
        _agree([node, declared])
        and not predates(node, declared)
        and (not model_of(declared) or model_of(declared) in names or names == {None})
    )


def _with_notes(engines: list[Node], notes: list[Node], unread: list[UnreadInput]) -> list[Node]:
    """A version, a model list or an environment says nothing of whose it is, but for its name."""
    for note in notes:
        stem = "" if note.url else _stem(note).lower()
        roles = set(Role) & set(re.split(r"[\W_]+", stem))
        fitting = [
            n
            for n in engines
            if _agree([n, note]) and not predates(n, note) and (not roles or role_of(n) in roles)
        ]
        for_all = not stem and len({n.program for n in fitting}) == 1
        owners = [n for n in fitting if stem and stem in (n.name.lower(), role_of(n))]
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
    for group in grouped(nodes, lambda n: n.name).values():
        for node in group if len(group) > 1 else ():
            node.name = f"{node.name} ({node.at.file}:{node.at.line})"
