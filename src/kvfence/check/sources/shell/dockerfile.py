"""What a Dockerfile's last stage starts."""

import json
import posixpath
import re

from kvfence.check.facts import Fact, Reading
from kvfence.check.sources.programs import pinned
from kvfence.check.sources.shell.docker import DockerRun
from kvfence.check.sources.shell.run import read_command
from kvfence.check.sources.source import Source
from kvfence.check.sources.words import HOLE, Env, Files, Word, text_of, word_at

_INSTRUCTION = re.compile(r"^[ \t]*([A-Za-z]+)[ \t]+((?:\\\n|[^\n])*)", re.M)
_STRING = r'"(?:[^"\\]|\\.)*+"'
_WORD = re.compile(rf"""(?:{_STRING}|'[^']*+'|[^\s\\])++""")
_VARIABLE = re.compile(r"\$\{?(\w+)(?::?-([^}]*))?\}?")
MAX_VALUE = 4096


def is_dockerfile(text: str) -> bool:
    first = (line.split()[0] for line in text.splitlines() if line.strip()[:1] not in ("", "#"))
    return next(first, "") in ("FROM", "ARG")


def read_dockerfile(source: Source, files: Files) -> Reading:
    image: Fact[str] | None = None
    env: Env = {}
    build: Env = {}
    pins: dict[str, Fact[str] | None] = {}
    starts: dict[str, list[Word]] = {}
    stages: set[str] = set()
    copied = DockerRun()

    def substitute(match: re.Match[str]) -> str:
        value = env.get(match[1]) or build.get(match[1])
        text = text_of(value) if value else match[2] or HOLE
        return text if len(text) <= MAX_VALUE else HOLE

    def expanded(word: re.Match[str]) -> Word:
        text = _VARIABLE.sub(substitute, re.sub("[\"']", "", word[0]))
        return word_at(text, source.position(*word.span()))

    for found in _INSTRUCTION.finditer(source.text):
        verb = found[1].upper()
        words = list(map(expanded, _WORD.finditer(source.text, *found.span(2))))
        if verb == "FROM" and (words := [w for w in words if not text_of(w).startswith("--")]):
            if text_of(words[0]) not in stages:
                image = Fact(text_of(words[0]).replace(HOLE, "?"), words[0].at)
                env, pins, starts, copied = {}, {}, {}, DockerRun()
            stages = {text_of(word) for word in words[2:]}
        elif verb in ("ENV", "ARG") and words:
            if verb == "ENV" and "=" not in text_of(words[0]):
                name, *values = map(text_of, words)
                words = [word_at(f"{name}={' '.join(values)}", words[-1].at)]
            for word in words:
                name, equals, value = text_of(word).partition("=")
                if equals:
                    (env if verb == "ENV" else build)[name] = word_at(value, word.at)
        elif verb == "WORKDIR" and words:
            copied.directory = posixpath.join(copied.directory, text_of(words[0]))
        elif verb in ("COPY", "ADD") and words:
            _copy([text_of(word) for word in words], copied)
        elif verb == "RUN":
            pins |= pinned(words)
        elif verb in ("CMD", "ENTRYPOINT"):
            starts[verb] = _vector(source, found)
    command = starts.get("ENTRYPOINT", []) + starts.get("CMD", [])

    def inside(path: str) -> tuple[str, str] | None:
        return files(outside) if (outside := copied.outside(path)) else None

    reading = read_command(command, env, name=source.name, image=image, files=inside)
    for node in reading.nodes:
        # Whoever runs the image can add arguments and variables.
        node.all_flags = node.all_env = False
        node.open_port = None  # and chooses what to publish
        node.version = pins.get(str(node.program), node.version)
    return reading


def _copy(words: list[str], copied: DockerRun) -> None:
    staged = any(word.startswith("--from") for word in words)
    target = posixpath.normpath(posixpath.join(copied.directory, words[-1])).rstrip("/")
    for path in (word for word in words[:-1] if not word.startswith("--")):
        into_folder = words[-1].endswith(("/", ".")) and posixpath.splitext(path)[1]
        place = f"{target}/{posixpath.basename(path)}" if into_folder else target
        copied.mounts[place] = HOLE if staged else path


def _vector(source: Source, found: re.Match[str]) -> list[Word]:
    if found[2].startswith("["):
        strings = re.compile(_STRING).finditer(source.text, *found.span(2))
        try:
            return [Fact(json.loads(s[0]), source.position(*s.span())) for s in strings]
        except ValueError:
            pass  # Docker too takes it for the shell form
    at = source.position(*found.span(2))
    return [Fact("sh", at), Fact("-c", at), Fact(found[2], at)]
