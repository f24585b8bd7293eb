"""What a page takes for granted: an endpoint, a deployment's files, saved results.

The quickstart and the audit's guide get nothing, since they must name every step.
"""

import shutil
import sys

from tests.check.captures import FOLDER, capture
from tests.docs.pages import ROOT

# The stand-ins for a page's example hosts do not depend on how busy the machine is.
UNTIMED = "--prefill-seconds-per-token 0"


def given(shell, line, status=0):
    result, output = shell.run(line)
    assert result == status, output


def endpoint(shell):
    """A sound one. It serves no embeddings, whose cache only timing could show."""
    given(shell, "export KEY_A=trial-KEY_A KEY_B=trial-KEY_B")
    options = f"{UNTIMED} --context-length 512 --route completions --route chat"
    options += " --key-env KEY_A --key-env KEY_B"
    shell.simulate(options, "https://llm.example.com")


def nodes(shell):
    """With a pool below the context."""
    hosts = ["127.0.0.1", "router", "prefill", "decode", "prefill-0", "decode-0"]
    addresses = [f"{host}:30000" for host in hosts] + ["PREFILL:PORT", "DECODE:PORT"]
    shell.simulate(f"{UNTIMED} --fault stale-pages", *(f"http://{each}" for each in addresses))


def files(shell):
    """Manifests and logs of deployments that are exposed."""
    folder = shell.folder
    shutil.copytree(ROOT / "tests/fixtures/check/manifests", folder / "manifests")
    shutil.copy(folder / "manifests/cluster.yaml", folder / "deployment.yaml")
    (folder / "logs").mkdir()
    for name in ("prefill.log", "decode.log"):
        for path in (folder / name, folder / "logs" / name):
            path.write_text(capture(f"sglang-0.5.19/{name}"), encoding="utf-8")


def captures(shell):
    """Real engines' output, where a clone has it."""
    shutil.copytree(FOLDER, shell.folder / FOLDER.relative_to(ROOT))


def last_release(shell):
    given(shell, "kvfence check manifests/ --format json --output old.json", 1)


def results(shell):
    save = "--format json --output"
    given(shell, f"kvfence check http://prefill:30000 {save} check.json", 1)
    audit = "kvfence audit http://router:30000 --salted --route chat --probe cross-canary"
    given(shell, f"{audit} {save} audit.json", 1)


def clone(shell):
    shutil.copytree(ROOT / "deploy", shell.folder / "deploy")
    (shell.folder / "docs").mkdir()
    (shell.folder / ".venv").symlink_to(sys.prefix)


SETUPS = {
    "CONTRIBUTING.md": [clone],
    "README.md": [endpoint, captures],
    "docs/reference/providers.md": [endpoint],
    "docs/guides/reports.md": [files, last_release, nodes, results],
    "docs/guides/check.md": [files, nodes],
    "docs/guides/deploy.md": [clone],
    "docs/guides/gateway.md": [nodes],
    "docs/guides/guard.md": [files, nodes],
    "docs/reference/gateway-settings.md": [nodes],
}

# The names that a page's Python leaves to the reader, and what must hold afterwards.
PYTHON = {
    "docs/reference/gateway-settings.md": (
        """secret, body = b"s" * 32, b'{"messages": [{"role": "user", "content": "Hi"}]}'""",
        "assert salt.encode() in body",
    ),
    "docs/internals/timing.md": (
        "hit_seconds, miss_seconds = [0.1] * 99, [0.2] * 99",
        "assert result.shared",
    ),
}
