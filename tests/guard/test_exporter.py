import pytest

from kvfence.guard import counters
from kvfence.guard.errors import GuardError
from kvfence.guard.exporter import serve
from kvfence.guard.settings import Mode
from tests.engines.calls import call


@pytest.fixture
def server():
    with serve(("127.0.0.1", 0), Mode.ENFORCE) as server:
        yield server
        server.shutdown()


def test_health_and_metrics_follow_the_counters(server):
    url, figures = f"http://127.0.0.1:{server.server_address[1]}", counters.SharedCounters()
    assert call(f"{url}/health").status == 503
    figures["active"] = 1
    assert call(f"{url}/health").status == 200
    figures["draining"] = 1
    assert (call(f"{url}/health").status, call(f"{url}/other").status) == (503, 404)
    assert "kvfence_guard_draining 1.0" in call(f"{url}/metrics").text


def test_an_address_in_use_is_named(server):
    with pytest.raises(GuardError, match="cannot listen at KVFENCE_GUARD_METRICS_ADDRESS"):
        serve(server.server_address, Mode.ENFORCE)
