"""A real bash that runs a page's commands, and reaches only the servers that it started.

Each server takes port 0 and prints its URL. That URL then replaces the address in the page, so
no port is guessed, and no address is known before a server of ours holds it.
"""

import os
import re
import select
import shlex
import signal
import subprocess
import sysconfig
import time
import tomllib
from contextlib import suppress

PATIENCE = 600  # seconds; only a hang takes this long, however loaded the machine

ORIGIN = re.compile(r"\w+://[^\s/\"']*")
BARE_ADDRESS = re.compile(r"\S*(?::\d+\b|\d+(?:\.\d+){3}|localhost)\S*")
SIMULATOR = re.compile(r"kvfence sim\b")
GATEWAY = re.compile(r"kvfence gateway\b(?!.* (?:init|key)\b)")
WATCH = re.compile(r"kvfence watch\b")
# Where one program's command line ends and the next one's starts.
SEPARATOR = re.compile(r"\|\|?|&&?(?= )|;|[$<]\(|`")
ALLOWED = re.compile(
    r"""kvfence\ (?:audit|watch|gate)\ .*http://.*
      | kvfence\ (?!(?:audit|watch|gate)\b).*
      | curl(?:\ (?:--[a-z-]+|\d+|http://\S+))+
      | openssl\ rand\ .*
      | kill(?:\ %\d)+
      | (?:cat|cp|cut|export|sed|test)\ .*""",
    re.X,
)


class RefusedError(Exception):
    """The command was not run, since it could reach something that is not the test's own."""


class Shell:
    def __init__(self, folder):
        self.folder, self.urls, self.logs = folder, {}, 0
        path = f"{sysconfig.get_path('scripts')}{os.pathsep}{os.environ['PATH']}"
        # Nothing else is inherited: no key, and no proxy for curl.
        self.environment = {"PATH": path, "HOME": str(folder), "PYTHONUTF8": "1"}
        self.environment["KVFENCE_CACHE_DELAY"] = os.environ["KVFENCE_CACHE_DELAY"]
        self.bash = subprocess.Popen(
            ["bash", "--norc"],
            cwd=folder,
            env=self.environment,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )
        self._ask("set -o pipefail; trap 'wait; exit' TERM; echo")

    def close(self):
        """Stop bash's process group. Its trap waits for the servers."""
        os.killpg(self.bash.pid, signal.SIGTERM)
        with suppress(subprocess.TimeoutExpired):
            self.bash.communicate("wait\n", timeout=60)
        with suppress(ProcessLookupError):
            os.killpg(self.bash.pid, signal.SIGKILL)
        self.bash.wait()

    def run(self, line):
        """Return the exit status and the output. A server has status 0 once it listens."""
        line = self.redirect(line)
        for part in map(str.strip, SEPARATOR.split(line)):
            if not ALLOWED.fullmatch(part):
                raise RefusedError(f"no rule says to run or to skip: {part}")
            if part != line and any(server.match(part) for server in (SIMULATOR, GATEWAY, WATCH)):
                raise RefusedError(f"a server needs a line of its own: {line}")
        if SIMULATOR.match(line):
            return self._start_simulator(line)
        if GATEWAY.match(line):
            return self._start_gateway(line)
        if line.endswith("&"):
            raise RefusedError(f"only a simulator or a gateway can run in the background: {line}")
        if WATCH.match(line):
            line += " --listen 127.0.0.1:0 --runs 1"
        if line.startswith("kill "):
            self.urls.clear()  # anyone may take those ports now
        status, log = self._send(line, "$?")
        return status, log.read_text()

    def simulate(self, options, *addresses):
        """Start a simulator that stands in for a page's example hosts."""
        status, output = self._start(f"kvfence sim --port 0 {options}", *addresses)
        assert status == 0, output

    def redirect(self, text):
        """Put our servers' URLs in place of the page's, and refuse any other address."""
        strangers = [origin for origin in ORIGIN.findall(text) if origin not in self.urls]
        if strangers := strangers + BARE_ADDRESS.findall(ORIGIN.sub("", text)):
            raise RefusedError(f"no server of this test is at {', '.join(strangers)}")
        return ORIGIN.sub(lambda origin: self.urls[origin[0]], text)

    def _start_simulator(self, line):
        if "--host" in line:
            raise RefusedError(f"a simulator listens only on loopback here: {line}")
        port = re.search(r" --port[ =](\d+)", line)
        line = SIMULATOR.sub("kvfence sim --port 0", line.replace(port[0], "") if port else line)
        return self._start(line, f"http://127.0.0.1:{port[1] if port else 8000}")

    def _start_gateway(self, line):
        name = re.search(r"--config[ =](\S+)", line)
        path = self.folder / (name[1] if name else "kvfence.toml")
        text = re.sub(r"(?m)^#.*", "", path.read_text())
        listen = tomllib.loads(text)["listen"]
        rest = text.replace(f'listen = "{listen}"', "", 1)
        self.redirect(rest)
        path.write_text(f'listen = "127.0.0.1:0"\n{rest}')
        return self._start(line, f"http://{listen}")

    def _start(self, line, *addresses):
        pid, log = self._send(f"{line.removesuffix('&')} &", "$!")
        deadline = time.monotonic() + PATIENCE
        while not (url := re.search(r"(?m)(?:^|listening on )(http://\S+)\n", log.read_text())):
            if self._ask(f"kill -0 {pid} 2>/dev/null; echo $?") != "0":
                return int(self._ask(f"wait {pid}; echo $?")), log.read_text()
            assert time.monotonic() < deadline, f"it never listened: {line}"
            time.sleep(0.05)
        self.urls |= dict.fromkeys((*addresses, url[1]), url[1])
        return 0, log.read_text()

    def _send(self, line, answer):
        self.logs += 1
        log = self.folder / f".output-{self.logs}"
        redirections = f"</dev/null >{shlex.quote(str(log))} 2>&1"
        return int(self._ask(f"eval {shlex.quote(line)} {redirections}; echo {answer}")), log

    def _ask(self, line):
        print(line, file=self.bash.stdin, flush=True)
        assert select.select([self.bash.stdout], [], [], PATIENCE)[0], f"it never ended: {line}"
        return self.bash.stdout.readline().strip()
