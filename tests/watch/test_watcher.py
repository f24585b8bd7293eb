import gc

import pytest
from aiohttp import web

from kvfence.audit.history import History
from kvfence.errors import InputError
from kvfence.sim import Fault
from kvfence.watch.budget import DailyBudget
from kvfence.watch.settings import DAY
from kvfence.wire.messages import Route

LEAKING = {"context_length": 1024, "prefill_pool": 500}


def refusal(status):
    return web.json_response({"error": {"message": "Not now."}}, status=status)


def refuse(status, *runs):
    async def proxy(run, request):
        return refusal(status) if run in runs else None

    return proxy


async def test_a_sound_endpoint_passes_on_schedule(watch, clock):
    posts = []

    async def tally(run, request):
        posts.append(request.method == "POST")

    watched = await watch(proxy=tally, runs=3, every=600)
    last = watched.runs[-1]
    assert (watched.outcomes, watched.status) == (["pass"] * 3, 0)
    assert len(set(clock.sleeps)) == 2
    assert all(570 <= pause <= 630 for pause in clock.sleeps)
    assert last.verdicts() == {"pass"}
    assert last.sum("verdict") == 2
    assert last.sum("runs_total", outcome="pass") == last.sum("runs_total") == 3
    assert last.sum("requests_total") == sum(posts)
    assert last.sum("budget_left_tokens") == 5_000_000 - last.sum("tokens_total")
    assert last.sum("last_run_timestamp_seconds") == clock.now()
    assert last.sum("last_conclusive_timestamp_seconds", probe="cross-canary") == clock.now()
    assert last.sum("failures_total") == last.sum("hold_left_seconds") == 0


async def test_a_run_that_overruns_is_followed_by_a_rest(watch, clock):
    async def slow(run, request):
        clock.time += 100

    await watch(proxy=slow, runs=2, every=60)
    assert clock.sleeps == [6]


async def test_an_outage_withdraws_a_pass_and_the_watch_goes_on(watch):
    watched = await watch(proxy=refuse(503, 1), runs=3)
    before, during, after = watched.runs
    assert watched.outcomes == ["pass", "error", "pass"]
    assert (during.verdicts(), after.verdicts()) == ({"inconclusive"}, {"pass"})
    name = "last_conclusive_timestamp_seconds"
    assert before.sum(name) == during.sum(name) < after.sum(name)


async def test_a_wrong_key_ends_only_a_first_run(watch):
    with pytest.raises(InputError, match="rejects account"):
        await watch(proxy=refuse(401, 0), runs=2)
    watched = await watch(proxy=refuse(401, 1), runs=2)
    assert (watched.outcomes, watched.status) == (["pass", "error"], 2)
    assert (await watch(proxy=refuse(503, 0), runs=2)).outcomes == ["error", "pass"]


async def test_a_broken_run_pays_for_what_it_sent(watch):
    posts = []

    async def second_account_fails(run, request):
        posts.append(request.method == "POST")
        return refusal(500) if sum(posts) > 1 else None

    watched = await watch(proxy=second_account_fails, runs=1)
    (run,) = watched.runs
    assert watched.outcomes == ["error"]
    assert run.sum("requests_total") == sum(posts)
    assert 0 < run.sum("tokens_total") == 5_000_000 - run.sum("budget_left_tokens")


async def test_a_bug_in_a_later_run_shows_no_message(watch, monkeypatch):
    async def sabotage(run, request):
        if run == 1:
            monkeypatch.setattr("kvfence.watch.watcher.judge", lambda history: {}["sk-secret"])

    last = (await watch(proxy=sabotage, runs=2)).runs[-1]
    assert "internal error, KeyError" in last.line
    assert "sk-secret" not in last.line
    assert last.verdicts() == {"inconclusive"}


async def test_a_route_that_goes_missing_is_not_merely_skipped(watch):
    async def routes(run, request):
        served = ["/v1/models", Route.COMPLETIONS.path] + [Route.CHAT.path] * (run != 1)
        return None if request.path in served else refusal(404)

    watched = await watch(proxy=routes, options={"routes": ()}, runs=3)
    gone = watched.runs[1]
    assert watched.outcomes == ["pass", "inconclusive", "pass"]
    assert [run.sum("route_lost") for run in watched.runs] == [0, 1, 0]
    assert gone.verdicts(route="chat") == {"inconclusive"}
    assert "chat no longer answers" in gone.line
    assert gone.verdicts(route="messages") == {"skipped"}
    assert not gone.all("last_conclusive_timestamp_seconds", route="messages")


@pytest.mark.parametrize("fixed", [True, False])
async def test_a_run_that_cannot_be_afforded_is_put_off(watch, fixed):
    price = int((await watch(runs=1)).runs[0].sum("tokens_total"))
    options = {"budget": price * 3 // 2} if fixed else {}
    watched = await watch(options=options, daily_budget=price * 8 // 5, every=DAY * 0.6, runs=3)
    first, put_off, _ = watched.runs
    assert watched.outcomes == ["pass", "deferred", "pass"]
    assert put_off.sum("requests_total") == first.sum("requests_total")
    assert put_off.sum("runs_total", outcome="deferred") == 1
    assert put_off.verdicts() == {"inconclusive"}


async def test_the_daily_budget_bounds_a_run_with_no_budget_of_its_own(watch):
    watched = await watch(daily_budget=1500, runs=4)
    assert 0 < watched.runs[-1].sum("tokens_total") <= 1500
    assert watched.status == 3


async def test_a_small_budget_starves_no_route(watch):
    price = int((await watch(runs=1)).runs[0].sum("tokens_total"))
    options = {"routes": (Route.COMPLETIONS, Route.CHAT), "budget": price * 3 // 2}
    first, second = (await watch(options=options, runs=2)).runs
    assert first.verdicts(route="completions") == second.verdicts(route="chat") == {"pass"}
    assert "inconclusive" in first.verdicts(route="chat")
    assert second.verdicts(route="completions") == {"inconclusive"}
    assert all(sample.value for sample in second.all("last_conclusive_timestamp_seconds"))


async def test_a_small_budget_starves_no_probe(watch):
    alone = await watch(options={"probes": ("length-boundary",)}, runs=1)
    budget = int(alone.runs[0].sum("tokens_total")) + 900
    watched = await watch(options={"budget": budget}, runs=4)
    assert watched.runs[0].verdicts() == {"inconclusive"}
    assert watched.runs[2].verdicts(probe="length-boundary") == {"pass"}
    assert watched.runs[3].verdicts() == {"inconclusive"}  # the next round


@pytest.mark.parametrize(
    ("fault", "options"), [(Fault.STALE_PAGES, {}), (Fault.HANG, {"timeout": 0.5})]
)
async def test_a_harmful_failure_stands_but_is_not_repeated(watch, fault, options):
    watched = await watch(fault, sim=LEAKING, options=options, every=DAY * 0.6, runs=3)
    found, held, again = watched.runs
    assert (watched.outcomes, watched.status) == (["fail", "held", "fail"], 1)
    assert held.sum("requests_total") == found.sum("requests_total") < again.sum("requests_total")
    assert held.sum("verdict", verdict="fail") == found.sum("verdict", verdict="fail") > 0
    assert held.sum("failures_total") == found.sum("failures_total") > 0
    assert 0 < held.sum("hold_left_seconds") < DAY


async def test_a_long_prompt_that_crashes_the_endpoint_is_not_repeated(watch):
    async def crash(run, request):
        return refusal(500) if (request.content_length or 0) > 3000 else None

    watched = await watch(proxy=crash, sim={"context_length": 2048}, runs=2)
    assert (watched.outcomes[1], watched.status) == ("held", 3)


async def test_a_shared_cache_fails_every_run_and_causes_no_hold(watch):
    options = {"probes": ("prefix-sharing",)}
    watched = await watch(Fault.SHARED_CACHE, sim={"context_length": 2048}, options=options, runs=2)
    assert watched.outcomes == ["fail", "fail"]
    assert watched.runs[-1].sum("failures_total") == 2


async def test_an_outage_does_not_clear_the_last_failure(watch):
    watched = await watch(Fault.STALE_PAGES, sim=LEAKING, proxy=refuse(503, 1), hold=0, runs=2)
    found, down = watched.runs
    assert down.verdicts() == {"inconclusive"}
    assert down.sum("last_conclusive_failed") == found.sum("last_conclusive_failed") > 0


async def test_salts_are_fresh_and_stay_out_of_metrics_and_logs(watch):
    salts, prompts = [set(), set()], []

    async def note(run, request):
        if request.method == "POST":
            body = await request.json()
            salts[run].add(body["cache_salt"])
            prompts.append(body["prompt"][:24])

    watched = await watch(Fault.STALE_PAGES, sim=LEAKING, proxy=note, hold=0, runs=2)
    assert len(salts[0] | salts[1]) == 4
    shown = "".join(run.line + run.text for run in watched.runs)
    assert not [secret for secret in (*salts[0], *salts[1], *prompts) if secret in shown]


async def test_no_history_outlives_its_run(watch):
    alive = []

    async def census(run, request):
        if run in (1, 5) and request.path == "/v1/models":
            gc.collect()
            alive.append(sum(isinstance(thing, History) for thing in gc.get_objects()))

    watched = await watch(proxy=census, options={"budget": 500}, runs=6)
    assert alive[0] == alive[-1]
    assert len(watched.runs[0].samples) == len(watched.runs[-1].samples)


def test_spending_expires_after_a_day_and_no_sooner(clock):
    budget = DailyBudget(100, clock)
    budget.spend(70)
    clock.time = DAY - 1
    budget.spend(40)
    assert budget.left == 0
    clock.time = DAY + 60
    assert budget.left == 60
