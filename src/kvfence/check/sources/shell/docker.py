"""The options of `docker run` and its kin."""

import posixpath
from collections.abc import Sequence
from dataclasses import dataclass, field

from kvfence.check.facts import Fact
from kvfence.check.sources.env_dump import variables
from kvfence.check.sources.shell.scope import HERE
from kvfence.check.sources.words import (
    HOLE,
    SPREAD,
    Env,
    Files,
    Word,
    known,
    span,
    text_of,
    vocabulary,
    word_at,
)

# Every other option takes a value.
_SWITCHES = vocabulary(
    "--detach --init --interactive --no-healthcheck --oom-kill-disable --privileged "
    "--publish-all --quiet --read-only --replace --rm --rmi --sig-proxy --tty --use-api-socket "
    "--env-host --disable-content-trust"
)


@dataclass
class DockerRun:
    image: Word | None = None
    entrypoint: Word | None = None
    words: Sequence[Word] = ()
    name: str | None = None
    env: Env = field(default_factory=dict)
    from_files: Env = field(default_factory=dict)
    all_env: bool = True
    published: Fact[str] | None = None
    host_network: Word | None = None
    device: Fact[str] | None = None
    mounts: dict[str, str] = field(default_factory=dict)  # inside -> outside

    directory: str = "/"

    def outside(self, path: str) -> str | None:
        """Where a file of the container is on the host, if it is mounted from a known place."""
        path = posixpath.normpath(posixpath.join(self.directory, path))
        for inside in sorted(self.mounts, key=len, reverse=True):
            if f"{path}/".startswith(f"{inside}/"):
                source = self.mounts[inside]
                return source + path[len(inside) :] if known(source) else None
        return None


def is_loopback(address: str) -> bool:
    return address.startswith(("127.", "[::1]", "localhost")) or address == "::1"


def read_docker_run(words: Sequence[Word], env: Env, files: Files) -> DockerRun:
    """Read the words after `run`. `env` is the caller's, which `-e NAME` passes on."""
    run, end = DockerRun(), 0
    while end < len(words):
        start, end = end, end + 1
        text = text_of(words[start])
        if not text.startswith("-"):
            after = text_of(words[end]) if end < len(words) else ""
            if text == SPREAD and (":" in after or after in ("-e", "-v", "-p", "-d", "--rm")):
                run.all_env = False  # more options, not the image
                continue
            run.image, run.words = words[start], words[end:]
            break
        if text.startswith("--"):
            option, equals, value = text.partition("=")
            wants = not equals and option not in _SWITCHES
        else:
            letters = text[1:].lstrip("ditq")
            option, value = "-" + letters[:1], letters[1:].removeprefix("=")
            wants = len(letters) == 1 and letters != "P"
        if wants and end < len(words):
            value, end = text_of(words[end]), end + 1
        _apply(run, option, word_at(value, span(words[start:end])), env, files)
    run.env = run.from_files | run.env  # -e wins wherever it stands
    return run


def _apply(run: DockerRun, option: str, word: Word, env: Env, files: Files) -> None:
    value = text_of(word)
    if option in ("-e", "--env"):
        name, equals, given = value.partition("=")
        run.all_env &= known(name)
        if known(name):
            passed = env.get(name, word_at(HOLE, word.at))
            run.env[name] = word_at(given, word.at) if equals else passed
    elif option == "--env-file" and (file := files(value) if known(value) else None):
        run.from_files |= variables(*file)
    elif option in ("--env-file", "--env-host"):
        run.from_files = {name: word_at(HOLE, word.at) for name in run.from_files}
        run.all_env = False
    elif option in ("-p", "--publish", "-P", "--publish-all") and not is_loopback(value):
        run.published = Fact("a port published on the host", word.at)
    elif option in ("--network", "--net") and value == "host":
        run.host_network = word
    elif option == "--gpus" or (option in ("--runtime", "--device") and "nvidia" in value):
        run.device = Fact("cuda", word.at)
    elif option in ("-w", "--workdir"):
        run.directory = value
    elif option == "--entrypoint":
        run.entrypoint = word
    elif option == "--name" and known(value):
        run.name = value
    elif option in ("-v", "--volume") and ":" in value:
        source, inside = value.replace(HOLE + HERE, ".").split(":")[:2]
        run.mounts[inside.rstrip("/")] = source if source[:1] in "./" else HOLE  # a named volume
