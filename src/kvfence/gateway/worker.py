"""One worker: it serves, reloads and stops. Workers share the listening socket and the proofs."""

import asyncio
import socket
import ssl
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from pathlib import Path

from kvfence.errors import InputError
from kvfence.gateway import intake
from kvfence.gateway.access_log import AccessLog
from kvfence.gateway.backend import Backend
from kvfence.gateway.config import Config, load
from kvfence.gateway.fleet import Fleet
from kvfence.gateway.forwarding import Snapshot
from kvfence.gateway.http import HttpRequest, serve
from kvfence.gateway.metrics import Counts, Gauges, Metrics
from kvfence.gateway.pipeline import Pipeline
from kvfence.gateway.proof import Follower, Leader, ProofEvent
from kvfence.gateway.settings import Limits
from kvfence.gateway.tenants import Tenants

_SCRAPERS = 32
_JWKS_SECONDS = 15
_SUCCESSOR_SECONDS = 15
_WATCH_SECONDS = 0.25


class Worker:
    def __init__(
        self, path: Path, config: Config, log: AccessLog, sharing: Leader | Follower | None = None
    ) -> None:
        self._sharing = sharing or Leader()
        self._path = path
        self._log = log
        self._counts = Counts()
        snapshot = Snapshot(config, Tenants(config), Fleet(config, self._on_proof))
        self.pipeline = Pipeline(snapshot, log, self._counts)
        self._metrics = Metrics(self._counts, self._status)
        self._reloading = asyncio.Lock()

    @asynccontextmanager
    async def serving(
        self, listener: socket.socket, metrics: socket.socket | None = None
    ) -> AsyncIterator[None]:
        """Leaving the block lets requests under way finish, for `shutdown_seconds`."""
        snapshot = self.pipeline.snapshot
        self._jwks = asyncio.create_task(snapshot.tenants.run())
        watcher = asyncio.create_task(self._log_readiness())
        sharing = asyncio.create_task(self._sharing.run())
        self._start(snapshot.fleet)
        if tls := snapshot.config.ssl:
            tls.sni_callback = self._use_current_certificate
        servers = [await serve(self.pipeline.handle, listener, ssl=tls, limits=self._limits)]
        if metrics:
            few = Limits(connections=_SCRAPERS)  # they share the process's files with tenants
            servers.append(await serve(self._scrape, metrics, limits=lambda: few))
        try:
            yield
        finally:
            for server in servers:
                await server.shutdown(self._limits().shutdown_seconds)
            for backend in self.pipeline.snapshot.fleet.backends:
                backend.retire()
            self._jwks.cancel()
            watcher.cancel()
            intake.close()
            sharing.cancel()

    async def reload(self) -> None:
        """Take up the file as it is now. A bad one changes nothing. Either way, prove again."""
        async with self._reloading:
            for backend in self.pipeline.snapshot.fleet.backends:
                backend.prover.prove_again()
            try:
                await self._reload()
            except Exception as error:
                # Any other error's message may hold a key.
                why = str(error) if isinstance(error, InputError) else type(error).__name__
                self._counts.reloads["failed",] += 1
                self._log.write({"event": "reload_failed", "reason": why})
            else:
                self._counts.reloads["done",] += 1
                self._log.write({"event": "reloaded"})

    async def _reload(self) -> None:
        old, config = self.pipeline.snapshot, await asyncio.to_thread(load, self._path)
        if _fixed_part(config) != _fixed_part(old.config):
            raise InputError(
                "listen, metrics_listen, workers and turning TLS on or off need a restart"
            )
        fleet = Fleet(config, self._on_proof, old.fleet.backends)
        tenants = await asyncio.to_thread(Tenants, config, old.tenants)
        jwks = asyncio.create_task(tenants.run())
        with suppress(TimeoutError):
            async with asyncio.timeout(_JWKS_SECONDS):
                while not tenants.ready:  # noqa: ASYNC110
                    await asyncio.sleep(0.05)
        if not tenants.ready:
            jwks.cancel()
            raise InputError(f"the JWKS could not be fetched: {tenants.problem}")
        await _hand_over(old.fleet.backends, fleet.backends)
        self._jwks.cancel()
        self._jwks, self.pipeline.snapshot = jwks, Snapshot(config, tenants, fleet)
        for backend in set(old.fleet.backends) - set(fleet.backends):
            backend.retire()
        self._start(fleet)

    def _start(self, fleet: Fleet) -> None:
        self._sharing.attach([backend.prover for backend in fleet.backends])
        fleet.start()

    def _limits(self) -> Limits:
        return self.pipeline.snapshot.config.settings.limits

    def _use_current_certificate(
        self, connection: ssl.SSLSocket | ssl.SSLObject, *_: object
    ) -> None:
        if current := self.pipeline.snapshot.config.ssl:
            connection.context = current

    def _on_proof(self, upstream: str, event: ProofEvent) -> None:
        self._counts.proofs[upstream, event.route, event.kind] += 1
        where = {"upstream": upstream, "model": event.model, "route": event.route}
        what = {"shape": event.shape, "kind": event.kind, "detail": event.detail}
        self._log.write({"event": "proof", **where, **what})

    async def _log_readiness(self) -> None:
        logged: dict[str, str | None] = {}
        while True:
            now = {b.name: b.not_ready for b in self.pipeline.snapshot.fleet.backends}
            for name, why in now.items() - logged.items():
                entry = {"event": "upstream", "upstream": name, "ready": not why, "reason": why}
                self._log.write(entry)
            logged = now
            await asyncio.sleep(_WATCH_SECONDS)

    def _status(self) -> Gauges:
        pipeline = self.pipeline
        active = sum(pipeline.quotas.active.values())
        backends = pipeline.snapshot.fleet.backends
        tenants = pipeline.snapshot.tenants
        return Gauges(backends, not pipeline.not_ready, active, self._log.dropped, tenants)

    async def _scrape(self, request: HttpRequest) -> None:
        if request.path == "/metrics":
            request.respond(200, self._metrics.render(), (), "text/plain; version=0.0.4")
        elif request.path == "/readyz":
            reasons = "".join(f"{why}\n" for why in self.pipeline.not_ready)
            request.respond(503 if reasons else 200, (reasons or "ok\n").encode(), (), "text/plain")
        elif request.path == "/routes":
            backends = self.pipeline.snapshot.fleet.backends
            lines = "".join(f"{b.name} {line}\n" for b in backends for line in b.prover.report())
            request.respond(200, lines.encode(), (), "text/plain")
        else:
            request.respond(404, b"try /metrics\n", (), "text/plain")


async def _hand_over(before: list[Backend], after: list[Backend]) -> None:
    """Give each changed upstream its old proofs, if none of the changes bears on them.

    The old one serves until the new one knows its models and limit, so that there is no gap.
    """
    leaving = [backend for backend in before if backend not in after]
    pairs = []
    for new in (backend for backend in after if backend not in before):
        alike = [old for old in leaving if old.prover.subject == new.prover.subject]
        if alike:
            leaving.remove(old := min(alike, key=lambda old: old.name != new.name))
            pairs.append((old, new))
            new.prepare()
    with suppress(TimeoutError):
        async with asyncio.timeout(_SUCCESSOR_SECONDS):
            for old, new in pairs:
                while new.admission.not_ready and not old.admission.not_ready:  # noqa: ASYNC110
                    await asyncio.sleep(0.02)
    for old, new in pairs:
        new.take_proofs(old)


def _fixed_part(config: Config) -> object:
    return config.listen, config.metrics_listen, config.settings.workers, bool(config.ssl)
