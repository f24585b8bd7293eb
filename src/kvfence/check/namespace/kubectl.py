"""The user's kubectl, limited to `api-resources`, `get` and `logs`, and bounded in time."""

import json
import os
import re
import selectors
import shutil
import subprocess
import tempfile
import time
from collections.abc import Generator
from typing import Any

from kvfence.errors import InputError
from kvfence.text import printable

CALL_TIMEOUTS = 6  # a call may make several requests, or stream a long log
MAX_REPLY_BYTES = 256 * 2**20

_LABEL = r"[a-z0-9](?:[-a-z0-9]{0,61}[a-z0-9])?"
_REASON = re.compile(r"Error from server \((\w+)\)")

Json = dict[str, Any]


class KubectlError(InputError):
    """A call that failed, in kubectl's words."""

    @property
    def reason(self) -> str | None:
        """The API server's, such as Forbidden or NotFound."""
        return found[1] if (found := _REASON.search(str(self))) else None


class Kubectl:
    """Reads one namespace. Every name follows an `=` or a `/`, so none can become an option."""

    def __init__(self, namespace: str, context: str | None, timeout: float) -> None:
        if not re.fullmatch(_LABEL, namespace):
            raise InputError(
                f"--namespace takes one name of lower-case letters, digits and hyphens, not "
                f"'{printable(namespace[:80])}'"
            )
        if context == "":  # an unset variable must not select whichever cluster is current
            raise InputError("--context is empty: name one from `kubectl config get-contexts`")
        if not (program := shutil.which("kubectl")):
            raise InputError("--namespace needs kubectl, which is not on PATH")
        self.namespace = namespace
        self._program, self._timeout = program, timeout
        self._scope = [f"--namespace={namespace}", *([f"--context={context}"] if context else [])]

    def resource_types(self) -> tuple[set[str], str]:
        """The cluster's types, as `deployments.apps`, and any complaint about the rest."""
        listed = bytearray()
        try:
            for block in self._stream("api-resources", "--output=name", self._request_timeout):
                listed += block
        except KubectlError as error:
            # One broken extension, often the metrics server, fails the call but not the list.
            if not listed or "unable to retrieve the complete list" not in str(error):
                raise
            return set(listed.decode(errors="replace").split()), str(error)
        return set(listed.decode(errors="replace").split()), ""

    def get(self, resource: str, *names: str) -> list[Json]:
        """All objects of a type, or those of the named ones that exist."""
        wanted = [*(f"{resource}/{name}" for name in names), "--ignore-not-found"]
        options = ("--output=json", "--show-managed-fields", self._request_timeout)
        reply = bytearray()
        for block in self._stream("get", *(wanted if names else [resource]), *options):
            reply += block
            if len(reply) > MAX_REPLY_BYTES:
                raise KubectlError(f"the reply is over {MAX_REPLY_BYTES >> 20} MiB")
        if names and not reply:
            return []
        try:
            document = json.loads(reply)
            return [item for item in document.get("items", [document]) if item["metadata"]["name"]]
        except (ValueError, AttributeError, KeyError, TypeError, RecursionError):
            raise KubectlError("kubectl's output is not the JSON of Kubernetes objects") from None

    def logs(
        self, pod: str, container: str, *, previous: bool = False, limit: int = 0
    ) -> Generator[bytes, None, None]:
        """A container's log in blocks: all of it, or its first `limit` bytes."""
        options = ["--tail=-1", f"--limit-bytes={limit}", f"--previous={str(previous).lower()}"]
        return self._stream("logs", f"pod/{pod}", f"--container={container}", *options)

    @property
    def _request_timeout(self) -> str:
        return f"--request-timeout={max(round(self._timeout * 1000), 1)}ms"

    def _stream(self, *arguments: str) -> Generator[bytes, None, None]:
        allowed = CALL_TIMEOUTS * self._timeout
        deadline = time.monotonic() + allowed
        with tempfile.TemporaryFile() as errors, selectors.DefaultSelector() as selector:
            try:
                process = subprocess.Popen(
                    [self._program, *arguments, *self._scope],
                    stdin=subprocess.DEVNULL,
                    stdout=subprocess.PIPE,
                    stderr=errors,
                )
            except OSError as error:
                raise KubectlError(f"cannot run kubectl: {error.strerror}") from None
            assert process.stdout is not None
            with process:
                try:
                    selector.register(process.stdout, selectors.EVENT_READ)
                    while (left := deadline - time.monotonic()) > 0 and selector.select(left):
                        if not (block := os.read(process.stdout.fileno(), 1 << 16)):
                            break
                        yield block
                    else:
                        raise subprocess.TimeoutExpired(self._program, allowed)
                    status = process.wait(left)
                except subprocess.TimeoutExpired:
                    raise KubectlError(f"kubectl took over {allowed:g} s (--timeout)") from None
                finally:
                    process.kill()
            if status:
                errors.seek(max(errors.seek(0, os.SEEK_END) - 4096, 0))
                lines = errors.read().decode(errors="replace").strip().splitlines()
                last = lines[-1].strip() if lines else f"kubectl exited with status {status}"
                raise KubectlError(printable(last))
