"""What the guard's parts share in one scheduler process."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any
from weakref import WeakSet

from sglang.srt.disaggregation.utils import FAKE_BOOTSTRAP_HOST
from sglang.srt.runtime_context import get_schedule

from kvfence.guard.checks import ON_BYTES, Check
from kvfence.guard.errors import Reason
from kvfence.guard.monitor import Monitor
from kvfence.guard.sglang import coverage
from kvfence.guard.sglang.aborts import Aborts
from kvfence.guard.sglang.ranks import Ranks
from kvfence.guard.sglang.salts import own_salt, salt_of, secret

if TYPE_CHECKING:
    from kvfence.guard.digest import Digester
    from kvfence.guard.sglang.ownership import Ownership


class Node:
    """`ownership` is None if only the checks that stand alone are in force."""

    def __init__(self, monitor: Monitor, scheduler: Any, aborts: Aborts, arguments: Any) -> None:
        self.monitor, self.scheduler, self.aborts = monitor, scheduler, aborts
        self.arguments = arguments  # the server's, as the engine has resolved them
        self.role = coverage.role(arguments)
        self.overlaps: bool = not get_schedule().disable_overlap_schedule
        self.ranks = Ranks(monitor, scheduler)
        monitor.counts = self.ranks.rank == 0
        self.before_release: Callable[[Any], None] | None = None
        self.tainted: WeakSet[Any] = WeakSet()
        self.needs_flush = False
        self._own_salt = own_salt(monitor.settings)
        self.ownership: Ownership | None = None
        self.digester: Digester | None = None
        if Check.TAGS in monitor.checks:
            self.ranks.connect(across_machines=arguments.nnodes > 1)
            self._follow_pages()

    def _follow_pages(self) -> None:
        """These are imported late, so that the checks that stand alone need nothing of them."""
        from kvfence.guard import selftest
        from kvfence.guard.digest import Digester
        from kvfence.guard.sglang import pools
        from kvfence.guard.sglang.ownership import Ownership

        monitor, scheduler, key = self.monitor, self.scheduler, secret(self.monitor.settings)
        selftest.check_tags()
        if monitor.checks & ON_BYTES:
            self.digester = Digester(key, scheduler.req_to_token_pool.req_to_token.device)
            selftest.check_digests(self.digester, pools.find(scheduler)[pools.Kind.MAIN].buffers())
        self.ownership = Ownership(monitor, scheduler, self.digester, self.after_forward)

    def is_own(self, req: Any) -> bool:
        """The engine's log can show that salt, so it never excuses a real transfer."""
        local = req.bootstrap_host in (None, FAKE_BOOTSTRAP_HOST)
        return local and salt_of(req) == self._own_salt

    def refuse_running(self, req: Any, reason: Reason) -> None:
        """End a request whose pages are wrong, at the engine's next look at it."""
        if not self.aborts.refuse(req, reason):
            return
        req.to_finish = self.aborts.abort(req)
        req.skip_radix_cache_insert = True
        if req is self.scheduler.chunked_req:
            self.scheduler._pending_chunked_abort_req = req
        # A bad transfer is in no cache yet.
        if self.ownership and reason in (Reason.STALE_TAG, Reason.OVERWRITTEN):
            self.ownership.disown(req)
            self.tainted.add(req)
            self.needs_flush = True

    def after_forward(self) -> None:
        """Order the device's next work after any forward pass that is under way."""
        if self.overlaps and self.scheduler.device != "cpu":
            stream = self.scheduler.device_module.current_stream()
            stream.wait_stream(self.scheduler.forward_stream)
