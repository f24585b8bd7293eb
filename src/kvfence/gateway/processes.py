"""The gateway's sockets, signals and worker processes."""

import asyncio
import multiprocessing
import os
import resource
import signal
import socket
import sys
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import wait
from pathlib import Path

import uvloop

from kvfence.errors import InputError
from kvfence.gateway.access_log import AccessLog
from kvfence.gateway.config import Config, load
from kvfence.gateway.http.server import BACKLOG
from kvfence.gateway.proof import Follower, Leader
from kvfence.gateway.tuning import tune_process
from kvfence.gateway.worker import Worker

_STOPS = (signal.SIGINT, signal.SIGTERM)
_SIGNALS = (*_STOPS, signal.SIGHUP)


def run(path: Path, announce: Callable[[str], None]) -> int:
    """Serve until SIGINT or SIGTERM. SIGHUP reloads. Returns the exit status."""
    config = load(path)
    with suppress(ValueError, OSError):  # each stream takes two descriptors
        _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    workers = range(config.settings.workers)
    listener = _listen(*config.listen)
    metrics: list[socket.socket | None] = [None for _ in workers]
    if config.metrics_listen:
        host, port = config.metrics_listen
        metrics = [_listen(host, port and port + number) for number in workers]
    # Held back until there are handlers, or an early SIGHUP would end the gateway.
    signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS)
    announce(f"listening on {_url(listener, bool(config.ssl))}")
    for each in filter(None, metrics):
        announce(f"metrics on {_url(each, False)}/metrics")
    if len(workers) == 1:
        _work(path, config, 0, listener, metrics[0], Leader())
        return 0
    fork = multiprocessing.get_context("fork")
    pairs = [socket.socketpair() for _ in workers[1:]]
    sharing = [Leader([ours for ours, _ in pairs]), *(Follower(theirs) for _, theirs in pairs)]
    children = [
        fork.Process(
            target=_work, args=(path, config, number, listener, metrics[number], sharing[number])
        )
        for number in workers
    ]
    for child in children:
        child.start()
    listener.close()
    return _supervise(children, announce)


def _supervise(
    children: list[multiprocessing.context.ForkProcess], say: Callable[[str], None]
) -> int:
    """If one worker dies, all stop: whatever runs the gateway knows best how to restart it."""

    def pass_on(number: int, _: object = None) -> None:
        for child in children:
            if child.pid and child.is_alive():
                os.kill(child.pid, number)

    for number in _SIGNALS:
        signal.signal(number, pass_on)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, _SIGNALS)
    wait([child.sentinel for child in children])
    pass_on(signal.SIGTERM)
    for child in children:
        child.join()
    if failed := [child.exitcode for child in children if child.exitcode]:
        say(f"a worker ended with status {failed[0]}")
    return int(bool(failed))


def _work(
    path: Path,
    config: Config,
    number: int,
    listener: socket.socket,
    metrics: socket.socket | None,
    sharing: Leader | Follower,
) -> None:
    async def main() -> None:
        loop, stop = asyncio.get_running_loop(), asyncio.Event()
        worker, reloads = Worker(path, config, log, sharing), set()

        def reload() -> None:
            reloads.add(task := asyncio.create_task(worker.reload()))
            task.add_done_callback(reloads.discard)

        def orphaned(sentinel: int) -> None:
            loop.remove_reader(sentinel)
            stop.set()

        loop.add_signal_handler(signal.SIGHUP, reload)
        for signum in _STOPS:
            loop.add_signal_handler(signum, stop.set)
        if parent := multiprocessing.parent_process():
            loop.add_reader(parent.sentinel, orphaned, parent.sentinel)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, _SIGNALS)
        async with worker.serving(listener, metrics):
            tune_process()
            await stop.wait()

    log = AccessLog(sys.stdout.fileno(), number)
    try:
        uvloop.run(main())
    finally:
        log.close()


def _listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family, backlog=BACKLOG)
    except (OSError, OverflowError) as error:
        cause = os.strerror(n) if (n := getattr(error, "errno", 0) or 0) > 0 else "a bad address"
        raise InputError(f"cannot listen on {host}:{port}: {cause}") from None


def _url(listener: socket.socket, tls: bool) -> str:
    host, port = listener.getsockname()[:2]
    return f"{'https' if tls else 'http'}://{f'[{host}]' if ':' in host else host}:{port}"
