import asyncio
from dataclasses import replace

import pytest
from aiohttp import web

from kvfence.audit.accounts import load_accounts
from kvfence.audit.discovery import Model
from kvfence.audit.judge import judge
from kvfence.audit.length_schedule import UNKNOWN_CEILING
from kvfence.audit.options import AuditOptions
from kvfence.audit.run import look_up_model, run_audit
from kvfence.errors import InputError
from kvfence.sim import SimConfig, running
from kvfence.sim.api.base import MODEL_NAME
from kvfence.wire.endpoint import Endpoint
from kvfence.wire.messages import Route
from tests.wire.helpers import ACCOUNT, answering, fixed

PROBES = ("length-boundary", "cross-canary")


async def run(action, *middlewares, advertise=True, **options):
    config = SimConfig(context_length=512, advertise_context=advertise)
    async with running(config, middlewares=middlewares) as simulator:
        accounts = load_accounts(salted=True)
        return await action(AuditOptions(Endpoint.parse(simulator.url), accounts, **options))


def on(path, respond):
    return answering(respond, lambda request: request.path == path)


@pytest.mark.parametrize(
    ("models", "options", "expected"),
    [
        ([{"id": "m", "max_model_len": 4096}], {}, Model("m", 4096)),
        ([{"id": "m", "meta": {"n_ctx": 4096}}], {}, Model("m", 4096)),
        ([{"id": "m", "max_model_len": 4096}], {"context_length": 999}, Model("m", 999)),
        ([{"id": "m", "max_model_len": 10**30, "context_length": True}], {}, Model("m", None)),
        ([{"id": "lora", "parent": "m"}, {"id": "m"}, 7], {}, Model("m", None)),
        ([{"id": "m", "root": "r"}, {"id": "alias", "root": "r"}], {}, Model("m", None)),
        ([{"id": "m"}, {"id": "n", "context_window": 256}], {"model": "n"}, Model("n", 256)),
        (None, {"model": "n"}, Model("n", None)),
    ],
)
async def test_the_model_and_its_context(models, options, expected):
    assert await run(look_up_model, answering(fixed({"data": models})), **options) == expected


@pytest.mark.parametrize("models", [[], [{"id": 1}], [{"id": "m"}, {"id": "n"}]])
async def test_no_one_model_asks_for_a_name(models):
    with pytest.raises(InputError, match="--model"):
        await run(look_up_model, answering(fixed({"data": models})))


async def test_a_name_that_echoes_a_secret_is_not_shown():
    async def with_key(options):
        return await look_up_model(replace(options, accounts=(ACCOUNT,)))

    listing = fixed({"data": [{"id": f"tuned:{ACCOUNT.key}"}]})
    assert (await run(with_key, answering(listing))).name == "[hidden]"


@pytest.mark.parametrize("earlier", ["kvfence-history", ""])
async def test_an_interruption_before_any_answer_leaves_the_last_history(tmp_path, earlier):
    path, task = tmp_path / "history", asyncio.current_task()
    path.write_text(earlier)

    async def interrupt(request):
        task.cancel()
        await asyncio.Event().wait()

    history = await run(run_audit, answering(interrupt), history=path)
    task.uncancel()
    assert history.stopped == "it was interrupted"
    assert path.read_text() == earlier if earlier else history.stopped in path.read_text()


async def test_a_wrong_model_is_explained():
    with pytest.raises(InputError, match="model does not exist"):
        await run(run_audit, model="other")


# This budget is too small to ask for an over-long reply, so the sweep must find the context.
@pytest.mark.parametrize("budget", [None, 3 * UNKNOWN_CEILING])
async def test_a_context_that_is_not_listed_is_learnt(budget):
    routes = (Route.COMPLETIONS, Route.CHAT)
    history = await run(run_audit, advertise=False, budget=budget, routes=routes, probes=PROBES)
    assert {(s.model, s.context_length) for s in history.served.values()} == {(MODEL_NAME, 512)}


@pytest.mark.parametrize(
    ("respond", "routes", "verdict"),
    [
        (fixed({}, 404), (), "skipped"),
        (fixed({"error": "the model has no chat template"}, 400), (), "skipped"),
        (fixed({}, 404), (Route.COMPLETIONS, Route.CHAT), "inconclusive"),
        (fixed({}, 500), (), "inconclusive"),
        (fixed({"error": "no"}, 400), (), "inconclusive"),
    ],
)
async def test_a_route_that_does_not_answer(respond, routes, verdict):
    report = judge(await run(run_audit, on(Route.CHAT.path, respond), routes=routes, probes=PROBES))
    paths = (Route.COMPLETIONS.path, Route.CHAT.path)
    verdicts = {(f.subject, f.verdict) for f in report.findings if f.subject in paths}
    assert verdicts == {(Route.COMPLETIONS.path, "pass"), (Route.CHAT.path, verdict)}


@pytest.mark.parametrize(
    ("field", "message"),
    [
        ("max_tokens", "Use 'max_completion_tokens' instead."),
        ("temperature", "'temperature' does not support 0"),
        ("stream_options", "unknown field stream_options"),
    ],
)
async def test_a_field_that_the_route_objects_to_is_given_up(field, message):
    @web.middleware
    async def strict(request, handler):
        if request.method == "POST" and field in await request.json():
            return web.json_response({"error": message}, status=400)
        return await handler(request)

    report = judge(await run(run_audit, strict, routes=(Route.CHAT,), probes=PROBES))
    assert {finding.verdict for finding in report.findings} == {"pass"}
