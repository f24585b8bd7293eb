"""An engine's `--config` file: a flat YAML mapping of its flags."""

import json

from kvfence.catalog.flags import FlagKind
from kvfence.check.facts import Node, Origin, Program, Reading
from kvfence.check.sources import yaml_tree
from kvfence.check.sources.flags import describe, parse_flags, table_for
from kvfence.check.sources.words import Word, secrets_in, vocabulary
from kvfence.check.sources.yaml_tree import Tree
from kvfence.errors import InputError

# Keys that any other tool's config might have.
_COMMON = vocabulary(
    "model api_key admin_api_key hf_token revision device dtype quantization config host port "
    "block_size page_size headless enable_metrics trust_remote_code nnodes node_rank model_path "
    "context_length"
)


def arguments(document: Tree, program: Program) -> list[Tree]:
    """The command-line arguments that a mapping of flags stands for."""
    table, words = table_for(program), list[Tree]()
    for key, tree in document.fields.items():
        flag = (tree.key or tree).holding(f"--{key}")
        kind, text = table.kinds.get(table.canonical(flag.text)), tree.text.lower()
        if tree.value is None:
            continue
        if kind in (None, FlagKind.SWITCH) and text in ("true", "yes", "on"):
            words.append(flag)
        elif kind in (None, FlagKind.SWITCH) and text in ("false", "no", "off"):
            # SGLang leaves such a key out. vLLM has switches that are on by default.
            words += [flag.holding(f"--no-{key}")] if program is Program.VLLM else []
        elif tree.fields:
            words += [flag, (tree.key or tree).holding(json.dumps(tree.plain()))]
        else:
            words += [flag, *(tree.items or [tree])]
    return words


def _words(document: Tree, program: Program) -> list[Word]:
    return [word.fact for word in arguments(document, program)]


def config_words(name: str, text: str, program: Program) -> list[Word] | None:
    """Return the arguments that the file stands for, or None if it is no such file."""
    try:
        documents = yaml_tree.load(name, text)
    except InputError:
        return None
    if len(documents) > 1 or any(not isinstance(d.value, dict) for d in documents):
        return None
    return _words(documents[0], program) if documents else []


def read_engine_config(name: str, document: Tree) -> Reading:
    keys = {key.replace("-", "_") for key in document.fields}
    sglang, vllm = table_for(Program.SGLANG), table_for(Program.VLLM)
    ours = {
        Program.SGLANG: keys & {*sglang.kinds, *sglang.aliases},
        Program.VLLM: keys & set(vllm.kinds),
    }
    program = max(ours, key=lambda candidate: len(ours[candidate]))
    telling = ours[program] - _COMMON or "model-path" in document
    if not telling or len(ours[program]) < 2 or keys & {"apiVersion", "services"}:
        return Reading()
    words = _words(document, program)
    flags = parse_flags(words, table_for(program)).flags
    # The command line may add to the file and outranks it, so all_flags stays false.
    node = Node(name, words[0].at if words else document.at, {Origin.DECLARED}, flags=flags)
    node.program = None if ours[Program.SGLANG] == ours[Program.VLLM] else program
    describe(node, table_for(program))
    return Reading([node], secrets=secrets_in(words, {}))
