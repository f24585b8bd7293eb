"""The cap on a server's connections, and which one is closed to keep to it."""

import resource
from collections.abc import Callable, Hashable

from kvfence.gateway.http.connection import ClientConnection

MOST_WITH_NO_KEY = 8192
_SPARE_FILES = 64


def most_connections() -> int:
    """Half of the files that the process may open: a request also needs one to its upstream."""
    files, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return 2**20 if files == resource.RLIM_INFINITY else max(8, (files - _SPARE_FILES) // 2)


class ConnectionCap:
    """Connections with no key only ever push out each other, the oldest first.

    They always have an eighth of the cap, as every caller starts as one of them.
    """

    def __init__(self, most: Callable[[], int]) -> None:
        self._most = most
        self._keyless: dict[Hashable, Callable[[], object]] = {}  # each with a way to close it
        self._by_tenant: dict[str, dict[ClientConnection, None]] = {}
        self._identified = 0

    def add(self, connection: Hashable, close: Callable[[], object]) -> None:
        self._keyless[connection] = close
        most = self._most()
        room = min(max(most - self._identified, most // 8, 1), MOST_WITH_NO_KEY)
        while len(self._keyless) > room:
            self._keyless.pop(next(iter(self._keyless)))()

    def identify(self, connection: ClientConnection, tenant: str) -> None:
        """Over the cap, the tenant that has the most connections loses an idle one."""
        self._keyless.pop(connection, None)
        connection.tenant = tenant
        self._by_tenant.setdefault(tenant, {})[connection] = None
        self._identified += 1
        if self._identified > self._most():
            largest = max(self._by_tenant.values(), key=len)
            if oldest := next((each for each in largest if each.idle), None):
                self.remove(oldest)
                oldest.drop()
            else:
                connection.stop()  # once it is answered

    def remove(self, connection: Hashable) -> None:
        self._keyless.pop(connection, None)
        if isinstance(connection, ClientConnection) and (tenant := connection.tenant) is not None:
            own, connection.tenant = self._by_tenant[tenant], None
            del own[connection]
            self._identified -= 1
            if not own:
                del self._by_tenant[tenant]
