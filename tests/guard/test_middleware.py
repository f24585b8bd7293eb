import pytest
from prometheus_client.parser import text_string_to_metric_families

from kvfence.guard.counters import SharedCounters
from kvfence.guard.middleware import GuardMiddleware
from kvfence.guard.settings import Mode


def engine(status=200, parts=(b"engine_up ", b"1")):
    async def app(scope, receive, send):
        compressed = b"accept-encoding" in dict(scope["headers"])
        await send({"type": "http.response.start", "status": status, "headers": []})
        for part in [b"\x1f\x8b"] if compressed else parts:
            await send({"type": "http.response.body", "body": part})

    return app


async def call(front, path, **scope):
    events = []

    async def send(event):
        events.append(event)

    await front({"type": "http", "method": "GET", "path": path, "headers": [], **scope}, None, send)
    return events[0].get("status"), b"".join(event.get("body", b"") for event in events).decode()


def names(page):
    return {family.name for family in text_string_to_metric_families(page)}


@pytest.mark.parametrize("path", ["/generate", "/health"])
async def test_nothing_is_served_until_a_scheduler_is_active(path):
    front = GuardMiddleware(engine(), Mode.ENFORCE)
    status, body = await call(front, path)
    assert (status, "not active" in body) == (503, True)
    SharedCounters()["active"] = 1
    assert await call(front, path) == (200, "engine_up 1")


async def test_a_websocket_waits_too_but_start_up_does_not():
    front = GuardMiddleware(engine(), Mode.ENFORCE)
    assert await call(front, "/", type="lifespan") == (200, "engine_up 1")
    assert await call(front, "/", type="websocket") == (None, "")
    SharedCounters()["active"] = 1
    assert await call(front, "/", type="websocket") == (200, "engine_up 1")


async def test_draining_fails_only_the_health_check():
    front, figures = GuardMiddleware(engine(), Mode.ENFORCE), SharedCounters()
    figures["active"] = 1
    assert (await call(front, "/health"))[0] == 200
    figures["draining"] = 1
    assert (await call(front, "/health"))[0] == 503
    assert (await call(front, "/api/health/", root_path="/api"))[0] == 503
    assert (await call(front, "/abort_request"))[0] == 200


async def test_an_observer_changes_no_answer():
    SharedCounters()["draining"] = 1
    assert await call(GuardMiddleware(engine(), Mode.OBSERVE), "/health") == (200, "engine_up 1")


async def test_metrics_follow_the_engines_own():
    headers = [(b"accept-encoding", b"gzip")]
    status, page = await call(GuardMiddleware(engine(), Mode.ENFORCE), "/metrics", headers=headers)
    assert status == 200
    assert {"engine_up", "kvfence_guard_active"} <= names(page)


async def test_metrics_are_served_when_the_engine_has_none():
    status, page = await call(
        GuardMiddleware(engine(404, [b"not found"]), Mode.ENFORCE), "/metrics"
    )
    assert status == 200
    assert all(name.startswith("kvfence_guard_") for name in names(page))


async def test_metrics_stay_behind_the_engines_key():
    assert await call(GuardMiddleware(engine(401, [b"no"]), Mode.ENFORCE), "/metrics") == (
        401,
        "no",
    )
