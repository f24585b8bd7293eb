"""Runs the files and commands of a page in docs/recipes against real programs.

A block whose first line is a comment with a file's name, such as `# kvfence.toml`, is that file.
A command is picked by the words that it starts with. Every address is written as 127.0.0.1.

    with Recipe("routers.md", tmp_path, {30000: engine.url, 8080: None}, engine.model) as recipe:
        recipe.run("export KVFENCE_SECRET")
        recipe.start("kvfence gateway --config", 8080, "/readyz")
        assert recipe.audit().status == 0
"""

import json
import os
import re
import shlex
import socket
import subprocess
import sysconfig
from typing import NamedTuple
from urllib.parse import urlsplit

import openai

from lab import loopback
from lab.supervisor import Supervisor
from tests.docs.pages import ROOT, blocks, commands

MODEL = "YOUR-MODEL"
PATIENCE = 900  # seconds; only a hang takes so long


class Audit(NamedTuple):
    status: int
    report: dict

    @property
    def failed(self):
        return {each["id"] for each in self.report["findings"] if each["verdict"] == "fail"}


class Recipe:
    """A page's files in `folder`, and the programs started from it, until the `with` block ends.

    `ports` maps each port in the page to the URL of a server that the test started, or to None
    for a free port. `programs` are folders for PATH. `section` limits it to one `##` heading.
    """

    def __init__(self, page, folder, ports, model, *, section=None, programs=(), env=None):
        self.folder = folder
        self.ports = {
            port: urlsplit(url).port if url else free
            for (port, url), free in zip(
                ports.items(), loopback.free_ports(len(ports)), strict=True
            )
        }
        path = [*map(str, programs), sysconfig.get_path("scripts"), os.environ["PATH"]]
        self.env = {"PATH": os.pathsep.join(path), "HOME": str(folder), "PYTHONUTF8": "1"}
        self.env |= {"PYTHONPATH": str(ROOT / "src"), "KVFENCE_CACHE_DELAY": "0.2", **(env or {})}
        self._supervisor = Supervisor(folder, self.env)
        text = (ROOT / "docs/recipes" / page).read_text(encoding="utf-8")
        if section:
            text = text.split(f"\n## {section}\n")[1].split("\n## ")[0]
        text = re.sub(r"\b\d+\b", lambda n: str(self.ports.get(int(n[0]), n[0])), text)
        self.commands = []
        for language, block in blocks(text.replace(MODEL, model)):
            if language in ("sh", "console"):
                self.commands += [line for line, _ in commands(language, block)]
            elif name := re.match(r"# (\S+\.\w+)\n", block):
                (folder / name[1]).write_text(block, encoding="utf-8")

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._supervisor.__exit__()

    def url(self, port):
        """Where the server is that the page has at `port`."""
        return loopback.url(self.ports[port])

    def command(self, start):
        """The page's one command that starts so."""
        found = {line for line in self.commands if line.startswith(start)}
        assert len(found) == 1, f"{len(found)} commands start with {start!r}"
        return found.pop()

    def edit(self, name, old, new):
        """Change a file, as the page tells a reader to, or for a control."""
        text = (self.folder / name).read_text()
        assert old in text, f"{name} does not have {old!r}"
        (self.folder / name).write_text(text.replace(old, new))

    def run(self, start):
        """Run a command that must succeed, keep what it exports, and return its output."""
        done = self._bash(f"{self.command(start)} && env -0 > .env")
        assert done.returncode == 0, done.stdout + done.stderr
        exported = (self.folder / ".env").read_text().split("\0")[:-1]
        self.env |= dict(each.split("=", 1) for each in exported)
        return done.stdout

    def start(self, start, port, ready, *, name=None):
        """Start a server, and wait for 200 from its path `ready`. Its log is `PORT.log`.

        With no such path, it is ready once it listens.
        """
        line = self.command(start).removesuffix("&")
        self._check_addresses(line)
        argv = ["bash", "-c", f"cd {shlex.quote(str(self.folder))} && {line}"]
        node = self._supervisor.start(name or str(port), argv)
        self._supervisor.wait(node, lambda: _is_ready(self.ports[port], ready), PATIENCE)
        return node

    def audit(self, *flags, start="kvfence audit", url=None):
        """Run the page's audit. A control gives the `url` to audit in place of the page's."""
        line = self.command(start)
        if url:
            line = re.sub(r"http://[\d.:]+", url, line, count=1)
        done = self._bash(f"{line} {shlex.join(flags)} --format json", url)
        assert done.stdout, done.stderr
        report = json.loads(done.stdout)
        print(f"\n  exit {done.returncode}, {report['cost']}")
        for each in report["findings"]:
            print(f"  {each['verdict']} {each['id']} {each['subject']}: {each['summary']}")
        return Audit(done.returncode, report)

    def _bash(self, line, url=None):
        self._check_addresses(line.replace(url, "") if url else line)
        argv = ["bash", "-o", "pipefail", "-c", line]
        return subprocess.run(
            argv, cwd=self.folder, env=self.env, capture_output=True, text=True, timeout=PATIENCE
        )

    def _check_addresses(self, line):
        """A command and the files that it names may hold only URLs of this test's servers."""
        named = [path for path in self.folder.iterdir() if path.is_file() and path.name in line]
        text = "\n".join([line, *(path.read_text() for path in named)])
        # An issuer or an audience is a name, and `.example` never resolves.
        found = {url for url in re.findall(r"https?://[\w.:-]+", text) if url[-8:] != ".example"}
        strangers = found - {self.url(port) for port in self.ports}
        assert not strangers, f"no server of this test is at {strangers}"


def _is_ready(port, path):
    if path:
        return loopback.answers(port, path)
    with socket.socket() as probe:
        return probe.connect_ex((loopback.HOST, port)) == 0


def assert_chat_is_served(url, key, model):
    """With the openai client, streamed and not."""
    turn = {"model": model, "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 8}
    with openai.OpenAI(base_url=f"{url}/v1", api_key=key, max_retries=0, timeout=90) as client:
        assert client.chat.completions.create(**turn).usage.completion_tokens > 0
        turn["messages"][0]["content"] = "Hello"
        chunks = list(client.chat.completions.create(**turn, stream=True))
    assert any(choice.finish_reason for chunk in chunks for choice in chunk.choices)
