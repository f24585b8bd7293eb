"""A process's variables: the output of `env`, a .env file, or /proc/PID/environ."""

import re

from kvfence.check.facts import Node, Origin, Position, Reading
from kvfence.check.sources.words import HOLE, Env, secrets_in, word_at

_ENTRY = re.compile(
    r"\s*(?:export |(?:declare|typeset) -[a-z]*x[a-z]* )?\s*(([A-Za-z_]\w*)=(.*))", re.DOTALL
)
_QUOTED = re.compile(r"""(["'])(.*?)\1\s*(?:#.*)?""")
_RELEVANT = ("SGLANG_", "SGL_", "VLLM_", "KVFENCE_")
_ASSIGNED = re.compile(rf"(?:(?<![\w${{])|(?<=\\n))((?:{'|'.join(_RELEVANT)})\w+)[ \t]*[=:]")
# What follows a value where lines were joined.
_ANOTHER = re.compile(r"""\s[A-Z_]+=|^(["']).*\1\s""")


def assigned_names(text: str) -> dict[str, int]:
    """The engines' variables that the text seems to set in any syntax, each with its line."""
    lines = enumerate(re.split(r"[\n\0]", text), 1)
    code = ((number, line.partition("#")[0]) for number, line in lines)
    return {name: number for number, line in code for name in _ASSIGNED.findall(line)}


def variables(name: str, text: str) -> Env:
    raw = "\0" in text
    found: Env = {}
    for number, line in enumerate(text.split("\0" if raw else "\n"), 1):
        line = line.removesuffix("\r")
        if not (entry := _ENTRY.fullmatch(line)):
            continue
        value = entry[3]
        if not raw:
            quoted = _QUOTED.fullmatch(value)
            value = quoted[2] if quoted else value.partition(" #")[0].strip()
            if re.search(r"\$[{(]|^\$[A-Z_]+$", value) and not entry[3].startswith("'"):
                value = HOLE
        found[entry[2]] = word_at(value, Position(name, number, line, *entry.span(1)))
    return found


def read_env(name: str, text: str) -> Reading:
    env = variables(name, text)
    reading = Reading(secrets=secrets_in((), env))
    # A node that runs on its defaults has none of the engines' variables, and that is a fact too.
    dumped = env.get("PATH") if env.keys() & {"HOSTNAME", "SHLVL"} else None
    if first := next((fact for key, fact in env.items() if key.startswith(_RELEVANT)), dumped):
        # A real dump always has PATH. A .env file is only some of what the process gets.
        whole = "PATH" in env and isinstance(env["PATH"].value, str)
        reading.nodes.append(Node(name, first.at, {Origin.ENVIRONMENT}, env=env, all_env=whole))
        for key, line in assigned_names(text).items():
            if key not in env or _ANOTHER.search(str(env[key].value)):
                problem = "this sets an engine's variable, in a form that kvfence cannot read"
                return reading.mark_unread(
                    Position(name, line), problem, "Write NAME=value, one a line."
                )
    return reading
