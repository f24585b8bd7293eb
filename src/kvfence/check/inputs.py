"""From the command's arguments to what they describe. Inputs are told apart by their content."""

import io
import os
import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from itertools import chain
from pathlib import Path, PurePosixPath

from kvfence.check.facts import Position, Reading
from kvfence.check.sources.env_dump import read_env
from kvfence.check.sources.gateway_config import read_gateway_config
from kvfence.check.sources.log import read_log
from kvfence.check.sources.manifest import read_manifests
from kvfence.check.sources.metrics import read_metrics
from kvfence.check.sources.server_info import read_reply
from kvfence.check.sources.shell import read_script
from kvfence.check.sources.words import Files
from kvfence.check.streams import BLOCK_BYTES, InputBlocks, as_stream
from kvfence.errors import InputError

STDIN = "<stdin>"
MAX_DOCUMENT_BYTES = 64 * 2**20  # a log may be of any size
MAX_FILES = 100_000

# In a folder, prose and code hold examples of commands, not the deployment's own.
_NOT_INPUT = {".md", ".mdx", ".rst", ".html", ".py", ".ipynb", ".go", ".rs", ".js", ".ts", ".sarif"}
_NOT_ENTERED = {"node_modules", "__pycache__", "site-packages"}
_ABOUT_A_NODE = re.compile(r"\.log\b|prefill|decode|server.?info|metrics", re.I)
_MENTIONS = re.compile(r"sglang|vllm|\bsmg\b|kvfence|dynamo", re.I)
_METRICS = re.compile(r"^(?:# TYPE \w+[:\w]* \w+\r?$|(?:sglang|vllm)[:_]\w+(?:\{| \d))", re.M)
_JSON = re.compile(r"\s*(?:[{\[]\s*[\"{\[\]}]|HTTP/)")
# A first line of substance that starts a mapping, a list, a document or a template's action.
_YAML = re.compile(
    r"(?:[ \t]*(?:#[^\n]*)?\r?\n)*+[ \t]*(?:---|- |%YAML|\{|[\"']?[\w./-]+[\"']?[ \t]*:(?:\s|$))"
)
_KUBERNETES = re.compile(r"\bkind[\"']?\s*:")


def read_inputs(
    targets: Sequence[str], leave_out: Sequence[Path] = ()
) -> tuple[Reading, list[str]]:
    """What files and folders describe, and the files ignored. `leave_out` is never read."""
    reader, own = _Reader(), {os.path.realpath(path) for path in leave_out}
    # A folder that is named is no lost input, though a link to it is not followed.
    seen = own | {os.path.realpath(t) for t in targets if os.path.isdir(t)}  # noqa: PTH112
    for name, named in _files(targets):
        identity = name if name == STDIN else os.path.realpath(name)
        if identity not in seen:
            seen.add(identity)
            reader.read(name, named)
        if len(seen) > MAX_FILES:
            raise InputError(f"there are over {MAX_FILES:,} files: name the folders that matter")
    return reader.finish()


def _files(targets: Sequence[str]) -> Iterator[tuple[str, bool]]:
    """Each file, and whether the user named it."""
    for target in targets:
        if target == "-":
            yield STDIN, True
        elif os.path.isdir(target):  # noqa: PTH112 (Path's raises on an over-long name)
            yield from ((str(path), False) for path in _walk(target))
        else:
            yield target, True


def _walk(root: str) -> Iterator[Path]:
    """A folder's files. A link that may hide a node is given too, so that it is reported."""

    def refuse(error: OSError) -> None:
        raise InputError(f"cannot read {error.filename}: {error.strerror}")

    inside = Path(root).resolve()
    for folder, folders, names in os.walk(root, onerror=refuse):
        folders[:] = sorted(f for f in folders if _is_entered(f))
        subfolders = (Path(folder, name) for name in folders)
        yield from (path for path in subfolders if not _is_walked(path.resolve(), inside))
        for path in (Path(folder, name) for name in sorted(names)):
            dangling = _ABOUT_A_NODE.search(path.name) and not path.exists()
            if path.suffix not in _NOT_INPUT and (dangling or path.is_file()):
                yield path


def _is_entered(name: str) -> bool:
    return name[0] != "." and name not in _NOT_ENTERED


def _is_walked(folder: Path, root: Path) -> bool:
    return folder.is_relative_to(root) and all(map(_is_entered, folder.relative_to(root).parts))


class _Reader:
    def __init__(self) -> None:
        self._readings: dict[str, Reading] = {}
        self._manifests: list[tuple[str, str]] = []
        self._expected: dict[str, str] = {}  # files that ought to describe something, and why not
        self._included: set[str] = set()

    def read(self, name: str, named: bool) -> None:
        self._readings[name] = Reading()
        expected = named or bool(_ABOUT_A_NODE.search(Path(name).name))
        try:
            with nullcontext(sys.stdin.buffer) if name == STDIN else Path(name).open("rb") as raw:
                blocks = InputBlocks(name, raw)
                text = self._log_or_text(name, iter(blocks))
            if blocks.damage:
                self._mark_unread(name, f"{name}: {blocks.damage}.", "Copy the file again.")
            if expected and not (text and _KUBERNETES.search(text)):
                empty = text is not None and not text.strip()
                self._expected[name] = "is empty" if empty else "is of no kind that kvfence reads"
            if text:
                expected |= bool(_MENTIONS.search(text))
                self._read_text(name, text)
        except IsADirectoryError:
            self._mark_unread(
                name, f"{name} links to a folder elsewhere.", "Name it too, or leave it out."
            )
        except (OSError, ValueError) as error:
            problem = f"cannot read {name}: {getattr(error, 'strerror', None) or 'a bad name'}"
            if named:
                raise InputError(problem) from None
            self._mark_unread(name, f"{problem}.", "Make it readable, or leave it out.")
        except InputError as error:
            if named:
                raise
            if expected:
                self._mark_unread(name, f"{error}.", "Mend the file, or leave it out.")

    def finish(self) -> tuple[Reading, list[str]]:
        for name, reading in read_manifests(self._manifests, self._neighbours).items():
            self._take(name, reading)
        whole, ignored = Reading(), []
        for name, reading in self._readings.items():
            if os.path.realpath(name) in self._included:
                reading.nodes.clear()  # it was read as part of the command that names it
            elif reading.nodes or reading.unread or reading.supporting:
                pass
            elif why := self._expected.get(name):
                remedy = "Give a log from its start-up on, a launch command or a manifest."
                self._mark_unread(name, f"{name} {why}.", remedy)
            else:
                ignored.append(name)
            whole.absorb(reading)
        return whole, ignored

    def _log_or_text(self, name: str, blocks: Iterator[bytes]) -> str | None:
        """Read a log as it streams by. Anything else comes back as text, or None if binary."""
        head = _up_to(BLOCK_BYTES, blocks)
        if not read_log(name, io.BytesIO(head)).nodes:
            if b"\0" in head and not re.match(rb"\w+=", head):
                return None
            head += _up_to(MAX_DOCUMENT_BYTES + 1 - len(head), blocks)
        large = len(head) > MAX_DOCUMENT_BYTES
        reading = read_log(name, as_stream(chain([head], blocks)))
        if reading.nodes:
            self._take(name, reading)
            return None
        if large:
            raise InputError(f"{name} is over {MAX_DOCUMENT_BYTES >> 20} MiB, and no engine's log")
        return head.decode(errors="replace")

    def _read_text(self, name: str, text: str) -> None:
        script = text.startswith("#!")
        if not script and _JSON.match(text):
            if not self._take(name, read_reply(name, text)):
                self._manifests.append((name, text))
        elif not script and _METRICS.search(text):
            self._take(name, read_metrics(name, text))
        elif not script and _YAML.match(text):
            self._manifests.append((name, text))
        elif "[[upstream]]" in text and not script:
            self._take(name, read_gateway_config(name, text))
        elif not (
            _MENTIONS.search(text)
            and self._take(name, read_script(name, text, self._neighbours(name)))
        ):
            self._take(name, Reading() if script else read_env(name, text))

    def _take(self, name: str, reading: Reading) -> bool:
        self._readings[name].absorb(reading)
        return bool(reading.nodes or reading.unread)

    def _mark_unread(self, name: str, problem: str, remedy: str) -> None:
        self._readings[name].mark_unread(Position(name), problem, remedy)

    def _neighbours(self, name: str) -> Files:
        """An input may name files in its own folder or below, and no others."""
        folder = Path(name).parent

        def find(named: str) -> tuple[str, str] | None:
            for path in (folder / named, folder / PurePosixPath(named).name):
                try:
                    if path.is_file() and path.resolve().is_relative_to(folder.resolve()):
                        with path.open("rb") as raw:
                            data = _up_to(BLOCK_BYTES + 1, iter(InputBlocks(str(path), raw)))
                        if len(data) <= BLOCK_BYTES:
                            self._included.add(os.path.realpath(path))
                            return str(path), data.decode(errors="replace")
                except (OSError, ValueError):
                    continue
            return None

        return find


def _up_to(size: int, blocks: Iterator[bytes]) -> bytes:
    """Whole blocks, until there are `size` bytes or no more."""
    data = io.BytesIO()
    while data.tell() < size and (block := next(blocks, None)) is not None:
        data.write(block)
    return data.getvalue()
