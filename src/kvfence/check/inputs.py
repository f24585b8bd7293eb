"""From the command's arguments to what they describe. Inputs are told apart by their content."""

import io
import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import nullcontext, suppress
from itertools import chain
from pathlib import Path

from kvfence.check.bulk import may_matter, without_data, without_schemas
from kvfence.check.facts import Origin, Position, Reading, UnreadInput
from kvfence.check.pasted import describes_a_node, misleading, unwrapped
from kvfence.check.sources.env_dump import assigned_names, read_env
from kvfence.check.sources.gateway_config import read_gateway_config
from kvfence.check.sources.litellm import has_settings
from kvfence.check.sources.litellm.environment import keys_in_script
from kvfence.check.sources.log import looks_like_log, read_log
from kvfence.check.sources.log.prose import is_saved_log
from kvfence.check.sources.manifest import read_manifests
from kvfence.check.sources.metrics import read_metrics
from kvfence.check.sources.server_info import read_reply
from kvfence.check.sources.shell import read_script
from kvfence.check.sources.shell.dockerfile import is_dockerfile
from kvfence.check.sources.source import STDIN
from kvfence.check.sources.words import Files
from kvfence.check.streams import BLOCK_BYTES, InputBlocks, as_stream
from kvfence.check.walk import (
    files_in,
    is_build_file,
    is_named_like_a_log,
    is_named_like_a_node,
    is_prose,
)
from kvfence.errors import InputError

MAX_DOCUMENT_BYTES = 64 * 2**20  # a log may be of any size
MAX_FILES = 100_000

_MENTIONS = re.compile(r"sglang|vllm|smg\b(?<!\wsmg)|kvfence|dynamo|\[\[upstream\]\]")
_METRICS = re.compile(r"^(?:# TYPE \w+[:\w]* \w+\r?$|(?:sglang|vllm)[:_]\w+(?:\{| \d))", re.M)
_JSON = re.compile(r"\s*(?:[{\[]\s*[\"{\[\]}]|HTTP/)")
# A first line of substance that starts a mapping, a list, a document or a template's action.
_YAML = re.compile(
    r"(?:[ \t]*(?:#[^\n]*)?\r?\n)*+[ \t]*(?:---|- |%YAML|\{|[\"']?[\w./-]+[\"']?[ \t]*:(?:\s|$))"
)
_UNKNOWN_FORM = "is about a node, but in a form that kvfence cannot read"
_NUMBERED = re.compile(r"\s*\d+\t")
_LAUNCHER = re.compile(r'^(?:ExecStart=|Environment="?\w+=|(?:exec )?litellm -)', re.M)
_KUBERNETES = re.compile(r"\bkind[\"']?\s*:")


def read_inputs(
    targets: Sequence[str], leave_out: Sequence[Path] = (), status: Callable[[str], object] = str
) -> tuple[Reading, list[str]]:
    """What files and folders describe, and the files ignored. `leave_out` is never read."""
    reader, own = _Reader(), {os.path.realpath(path) for path in leave_out}
    # A folder that is named is no lost input, though a link to it is not followed.
    seen = own | {os.path.realpath(t) for t in targets if os.path.isdir(t)}  # noqa: PTH112
    given = set(map(os.path.realpath, targets))
    for number, (name, named) in enumerate(files_in(targets), 1):
        identity = name if name == STDIN else os.path.realpath(name)
        if not named and is_prose(name):
            if identity not in given and identity not in own:
                reader.read_page(name)
        elif identity not in seen:
            seen.add(identity)
            status(f"Reading file {number:,}")
            reader.read(name, named)
        if len(seen) > MAX_FILES:
            raise InputError(f"there are over {MAX_FILES:,} files: name the folders that matter")
    status("Parsing the manifests")
    return reader.finish()


class _Reader:
    def __init__(self) -> None:
        self._readings: dict[str, Reading] = {}
        self._manifests: list[tuple[str, str]] = []
        self._expected: dict[str, str] = {}  # files that ought to describe something, and why not
        self._searched: set[str] = set()  # text in which no node's log was found
        self._included: set[str] = set()
        self._misleading: dict[str, UnreadInput | None] = {}
        self._incidental: set[str] = set()  # YAML by its looks, with no sign of a deployment

    def read(self, name: str, named: bool) -> None:
        self._readings[name] = Reading()
        expected = named or is_named_like_a_node(name)
        try:
            with nullcontext(sys.stdin.buffer) if name == STDIN else Path(name).open("rb") as raw:
                blocks = InputBlocks(name, raw)
                text = self._log_or_text(name, iter(blocks))
            if text is not None and not blocks.damage:
                self._searched.add(name)
            if blocks.damage:
                self._mark_unread(name, f"{name}: {blocks.damage}.", "Copy the file again.")
            if expected:
                empty = text is not None and not text.strip()
                self._expected[name] = "is empty" if empty else "is of no kind that kvfence reads"
            if text:
                mentions = bool(_MENTIONS.search(text.lower()))
                expected |= mentions
                self._misleading[name] = misleading(name, text)
                try:
                    self._read_text(name, text, mentions)
                finally:
                    self._report_leftovers(name, text)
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

    def read_page(self, name: str) -> None:
        """Prose holds examples, so it is not read. One that is really a log is reported."""
        with suppress(OSError, InputError), Path(name).open("rb") as raw:
            self._report_saved_log(name, InputBlocks(name, raw))

    def _report_saved_log(self, name: str, blocks: Iterable[bytes]) -> None:
        if is_saved_log(blocks, named_like_one=is_named_like_a_node(name)):
            self._readings.setdefault(name, Reading()).mark_unread(
                Position(name),
                f"{name} holds an engine's log, but is a page of text or markup.",
                "Save the log as plain text, with a name that ends in .log, or leave it out.",
                may_be_log=True,
            )

    def finish(self) -> tuple[Reading, list[str]]:
        for name, reading in read_manifests(self._manifests, self._neighbours).items():
            if name in self._incidental and not (reading.nodes or reading.supporting):
                reading.unread.clear()
            self._take(name, reading)
        whole, ignored = Reading(), []
        for name, reading in self._readings.items():
            if reading.nodes and not reading.unread and (doubt := self._misleading.get(name)):
                reading.unread.append(doubt)
            if os.path.realpath(name) in self._included:
                reading.nodes.clear()  # it was read as part of the command that names it
            elif reading.nodes or reading.unread or reading.supporting:
                pass
            elif why := self._expected.get(name):
                remedy = "Give a log from its start-up on, a launch command or a manifest."
                self._mark_unread(name, f"{name} {why}.", remedy)
            elif not reading.written_keys:
                ignored.append(name)
            whole.absorb(reading)
        return whole, ignored

    def _log_or_text(self, name: str, blocks: Iterator[bytes]) -> str | None:
        """Read a log as it streams by. Anything else comes back as text, or None if binary."""
        head = _up_to(BLOCK_BYTES, blocks)
        has_schemas = b"openAPIV3Schema:" in head
        start = Reading() if has_schemas else read_log(name, io.BytesIO(head))
        if not start.nodes:
            self._take(name, start)
            if b"\0" in head.rstrip(b"\0") and not re.match(rb"\w+=", head):
                text = head.decode(errors="replace")
                if may_matter(text) if _is_yaml(name) else describes_a_node(text):
                    self._expected[name] = "may describe a node, but has binary data in it"
                return None
            if len(head) < BLOCK_BYTES and not has_schemas:  # all of it was searched just now
                return unwrapped(head.decode(errors="replace"))
            blocks = without_schemas(chain([head], blocks))
            head = _up_to(MAX_DOCUMENT_BYTES + 1, blocks)
        large = len(head) > MAX_DOCUMENT_BYTES
        reading = read_log(name, as_stream(chain([head], blocks)))
        if reading.nodes or not start.unread:
            self._readings[name] = reading
        if reading.nodes:
            return None
        if large:
            raise InputError(f"{name} is over {MAX_DOCUMENT_BYTES >> 20} MiB, and no engine's log")
        return unwrapped(head.decode(errors="replace"))

    def _read_text(self, name: str, text: str, mentions: bool) -> None:
        if mentions and _is_joined(text):
            self._expected[name] = "has an engine in a comment that may have lost its line ends"
        if text.startswith("#!"):
            if mentions:
                self._take(name, read_script(name, text, self._neighbours(name)))
        elif _JSON.match(text):
            if not self._take(name, read_reply(name, text)):
                self._keep_manifest(name, text)
        elif _METRICS.search(text) and self._take(name, read_metrics(name, text)):
            pass
        elif (_YAML.match(text) and not name.endswith(".toml")) or _is_spoilt_manifest(name, text):
            self._keep_manifest(name, text)
        elif looks_like_log(text):
            self._expected[name] = "is an engine's log, but no line of it describes the node"
        elif not self._read_settings(name, text, mentions):
            if _is_yaml(name):  # perhaps under a title or a warning
                self._keep_manifest(name, text)
            elif describes_a_node(text) or (mentions and _is_spoilt_dump(name, text)):
                self._expected[name] = _UNKNOWN_FORM

    def _report_leftovers(self, name: str, text: str) -> None:
        """Report what a file that is no manifest holds, and no source has read."""
        if self._manifests and self._manifests[-1][0] == name:
            return
        reading = self._readings[name]
        if not (reading.nodes or reading.unread):
            self._report_saved_log(name, [text.encode()])
        if "litellm" in text.lower() and _is_script(name, text, reading):
            reading.written_keys += keys_in_script(name, text)
        if has_settings(text):
            problem = f"{name} has LiteLLM's settings, in a form that kvfence cannot read."
            self._mark_unread(name, problem, "Give LiteLLM's config.yaml as a file of its own.")

    def _read_settings(self, name: str, text: str, mentions: bool) -> bool:
        if "[[upstream]]" in text and self._take(name, read_gateway_config(name, text)):
            return True
        if mentions and self._take(name, read_script(name, text, self._neighbours(name))):
            return True
        return not is_build_file(name) and self._take(name, read_env(name, text))

    def _keep_manifest(self, name: str, text: str) -> None:
        text = without_data(text)
        if _KUBERNETES.search(text):
            self._expected.pop(name, None)
        elif _NUMBERED.match(text) and may_matter(text):  # to YAML, the numbers are part of keys
            self._expected[name] = "has a number in front of each line"
        elif describes_a_node(text, replies_only=text.lstrip()[:1] != '"'):  # not one string
            self._expected[name] = _UNKNOWN_FORM
        elif name not in self._expected and not may_matter(text):
            self._incidental.add(name)
        self._manifests.append((name, text))

    def _take(self, name: str, reading: Reading) -> bool:
        self._readings[name].absorb(reading)
        return bool(reading.nodes or reading.unread)

    def _mark_unread(self, name: str, problem: str, remedy: str) -> None:
        is_log = is_named_like_a_log(name) and name not in self._searched
        self._readings[name].mark_unread(Position(name), problem, remedy, may_be_log=is_log)

    def _neighbours(self, name: str) -> Files:
        """An input may name files in its own folder or below, and no others."""
        folder = Path(name).parent

        def find(named: str) -> tuple[str, str] | None:
            path = folder / named
            with suppress(OSError, ValueError):
                if path.is_file() and path.resolve().is_relative_to(folder.resolve()):
                    with path.open("rb") as raw:
                        data = _up_to(BLOCK_BYTES + 1, iter(InputBlocks(str(path), raw)))
                    if len(data) <= BLOCK_BYTES:
                        self._included.add(os.path.realpath(path))
                        return str(path), data.decode(errors="replace")
            return None

        return find


def _is_joined(text: str) -> bool:
    """Whether the `#!` line, or a file of one line, describes a node behind a `#`."""
    first, _, rest = text.strip().partition("\n")
    hides = first.startswith("#!") or ("#" in first and not rest)
    return hides and describes_a_node(first.replace("#", " "))


def _is_script(name: str, text: str, reading: Reading) -> bool:
    """Whether it starts programs. A .env file or a dump of variables is where keys belong."""
    launches = any(Origin.DECLARED in node.origins for node in reading.nodes)
    shaped = text.startswith("#!") or bool(_LAUNCHER.search(text)) or is_dockerfile(text)
    return launches or shaped or name.endswith(".sh")


def _is_yaml(name: str) -> bool:
    return name.lower().endswith((".yaml", ".yml"))


def _is_spoilt_manifest(name: str, text: str) -> bool:
    """Whether a manifest starts with something else, such as a title or a tool's warning."""
    return _is_yaml(name) and bool(_KUBERNETES.search(text))


def _is_spoilt_dump(name: str, text: str) -> bool:
    return name.endswith("env") and bool(assigned_names(text))


def _up_to(size: int, blocks: Iterator[bytes]) -> bytes:
    """Whole blocks, until there are `size` bytes or no more."""
    data = io.BytesIO()
    while data.tell() < size and (block := next(blocks, None)) is not None:
        data.write(block)
    return data.getvalue()
