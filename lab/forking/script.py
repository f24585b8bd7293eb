"""Starts an engine's nodes by forking one process that has already imported it.

`script.py --serve FD MODULES` is that process, and `script.py SOCKET MODULE ARGUMENTS` stands for
one node: the node writes to its output, ends when it ends, and gives it its exit status. A node
forks its own processes too. Spawned, each would import the engine again, which is most of a start.

A script for the engine's environment; the lab never imports it.
"""

import gc
import importlib
import json
import multiprocessing
import os
import runpy
import select
import signal
import socket
import sys
import threading
from contextlib import suppress
from typing import Any


def stand_for_node(address: str, arguments: list[str]) -> None:
    with socket.socket(socket.AF_UNIX) as server, server.makefile("rw") as lines:
        server.connect(address)
        socket.send_fds(server, [b"."], [sys.stdout.fileno()])
        print(json.dumps({"arguments": arguments, "env": dict(os.environ)}), file=lines, flush=True)
        status = int(lines.readline() or -signal.SIGKILL)
    if status < 0:
        with suppress(OSError):  # SIGKILL has no handler to reset
            signal.signal(-status, signal.SIG_DFL)
        signal.raise_signal(-status)
    sys.exit(status)


def serve(listener: socket.socket, modules: list[str]) -> dict[str, Any]:
    """Exits when its input closes. It returns only in a new node, with that node's order."""
    # Imports make a million lasting objects, which each collection would walk again.
    gc.disable()
    for module in modules:
        with suppress(Exception):  # the node meets the error again, and logs it
            importlib.import_module(module)
    gc.freeze()
    gc.enable()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while sys.stdin not in select.select([sys.stdin, listener], [], [])[0]:
        client, _ = listener.accept()
        if os.fork() == 0:
            listener.close()
            return _fork_node(client)
        client.close()
    os._exit(0)


def _fork_node(client: socket.socket) -> dict[str, Any]:
    """Returns in the node. Its parent stays behind, to tie the node's group to `client`."""
    os.setsid()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    _, (output,), _, _ = socket.recv_fds(client, 1, 1)
    with client.makefile() as lines:
        order: dict[str, Any] = json.loads(lines.readline())
    for stream in (sys.stdout, sys.stderr):
        os.dup2(output, stream.fileno())
    if (node := os.fork()) == 0:
        client.close()
        return order

    def report_exit() -> None:
        client.sendall(b"%d\n" % os.waitstatus_to_exitcode(os.waitpid(node, 0)[1]))

    threading.Thread(target=report_exit).start()
    with suppress(OSError):
        client.recv(1)
    os.killpg(0, signal.SIGKILL)
    raise AssertionError("unreachable")


def launch(arguments: list[str], env: dict[str, str]) -> None:
    os.environ.clear()
    os.environ.update(env)
    sys.path[:0] = filter(None, env.get("PYTHONPATH", "").split(os.pathsep))
    module, *sys.argv[1:] = arguments
    multiprocessing.set_start_method("fork", force=True)
    multiprocessing.set_start_method = lambda *_args, **_kwargs: None
    fork = multiprocessing.get_context("fork")
    multiprocessing.get_context = lambda *_args, **_kwargs: fork  # type: ignore[assignment]
    runpy.run_module(module, run_name="__main__")


if __name__ == "__main__":
    if sys.argv[1] == "--serve":
        launch(**serve(socket.socket(fileno=int(sys.argv[2])), sys.argv[3:]))
    else:
        stand_for_node(sys.argv[1], sys.argv[2:])
