"""The matrix's cases, on the simulator, and its table."""

import asyncio
from pathlib import Path

import pytest
from aiohttp import web

from benchmarks.matrix import cases, table
from benchmarks.matrix.cases import CASES, Cell, Result, Target
from benchmarks.matrix.run import CUSTOMERS
from benchmarks.matrix.setups import SETUPS
from benchmarks.matrix.table import Defence
from kvfence.catalog.engines import engines
from kvfence.findings import Finding, Severity, Verdict
from kvfence.guard.errors import Reason
from kvfence.sim import Fault, SimConfig, running
from lab import LabError
from lab.completions import model_name
from lab.faults.mailbox import Mailbox

SOUND = SimConfig(context_length=1024)
LEAKING = SimConfig(context_length=1024, prefill_pool=700, faults=frozenset({Fault.STALE_PAGES}))
SHARING = SimConfig(context_length=1024, faults=frozenset({Fault.SHARED_CACHE}))


@pytest.fixture
def tried(tmp_path):
    async def attempt(case, config=SOUND, answer=lambda faults: None):
        faults = Mailbox(tmp_path)

        @web.middleware
        async def intercept(request, handler):
            reply = answer(faults) if request.method == "POST" else None
            return await handler(request) if reply is None else reply

        async with running(config, middlewares=[intercept]) as simulator:
            model = await asyncio.to_thread(model_name, simulator.url)
            return await case(Target(simulator.url, model, CUSTOMERS, faults, tmp_path, 384))

    return attempt


def error(message):
    return web.json_response({"error": {"message": message}}, status=400)


@pytest.mark.parametrize(
    ("case", "config", "word"),
    [
        (cases.long_prompt, LEAKING, "Leaks"),
        (cases.long_prompt, SOUND, "Passes"),
        (cases.no_salt, SOUND, "Shared"),
        (cases.salt_on_chat, SHARING, "Shared"),
    ],
)
async def test_an_audited_case(tried, case, config, word):
    cell = await tried(case, config)
    assert cell.word == word, cell.detail


@pytest.mark.parametrize(
    ("case", "message", "result"),
    [
        (cases.no_salt, Reason.NO_SALT.message, Result.CLOSED),
        (cases.salt_on_chat, Reason.NO_SALT.message, Result.CLOSED),
        (cases.no_salt, Reason.DRAINING.message, Result.UNKNOWN),
        (cases.no_salt, "broken", Result.UNKNOWN),
        (cases.long_prompt, Reason.NO_SALT.message, Result.UNKNOWN),
    ],
)
async def test_a_route_that_refuses_everything_is_no_pass(tried, case, message, result):
    assert (await tried(case, answer=lambda _: error(message))).result is result


async def test_a_refusal_protects_if_a_salted_request_is_served(tried):
    answers = iter([error(Reason.NO_SALT.message), None])
    cell = await tried(cases.no_salt, answer=lambda _: next(answers))
    assert (cell.result, cell.word) == (Result.SAFE, "Refused")


async def test_chat_is_served_only_with_the_phrase_in_the_reply(tried):
    other = {"choices": [{"index": 0, "message": {"content": "no"}, "finish_reason": "stop"}]}
    assert await tried(cases.chat_is_served)
    assert not await tried(cases.chat_is_served, answer=lambda _: error("closed"))
    assert not await tried(cases.chat_is_served, answer=lambda _: web.json_response(other))


@pytest.mark.parametrize(("reply", "word"), [(None, "Served"), (Reason.BAD_SEAL, "Refused")])
async def test_a_damaged_transfer(tried, reply, word):
    def answer(faults):
        if faults.take("flip") is None:
            return None
        faults.put("flipped")
        return error(reply.message) if reply else None

    assert (await tried(cases.damaged_transfer, answer=answer)).word == word


async def test_a_damaged_transfer_needs_its_fault_and_its_control(tried):
    assert (await tried(cases.damaged_transfer)).result is Result.UNKNOWN
    refusing = await tried(cases.damaged_transfer, answer=lambda _: error(Reason.BAD_SEAL.message))
    assert refusing.result is Result.UNKNOWN


@pytest.mark.parametrize("verdicts", [(), ("skipped",), ("pass", "inconclusive")])
def test_less_than_a_pass_is_inconclusive(verdicts):
    findings = tuple(Finding("probe", Verdict(v), Severity.HIGH, "", "") for v in verdicts)
    assert cases.verdict_of(findings).result is Result.UNKNOWN


def matrix(defence, result, chat=True):
    sound = Cell(Result.SAFE, "Passes", "", chat=True)
    columns = {each: dict.fromkeys(CASES, sound) for each in Defence}
    columns[defence]["Long prompt"] = Cell(result, "Word", "", chat)
    return {"Engine": columns}


def test_only_a_full_defence_must_be_safe_and_every_cell_known():
    assert table.holds(matrix(Defence.GATEWAY, Result.EXPOSED))
    assert not table.holds(matrix(Defence.BOTH, Result.EXPOSED))
    assert not table.holds(matrix(Defence.BARE, Result.UNKNOWN))


def test_a_full_defence_must_serve():
    assert table.holds(matrix(Defence.GATEWAY, Result.CLOSED))
    assert not table.holds(matrix(Defence.BOTH, Result.CLOSED))
    assert not table.holds(silent := matrix(Defence.BOTH, Result.SAFE, chat=False))
    assert "| Word | **Not served** |" in table.render(silent)


def test_the_table_replaces_only_its_place():
    drawn = table.render(matrix(Defence.BARE, Result.EXPOSED))
    assert "| Long prompt | Engine | **Word** | Passes | Passes | Passes | Served |\n" in drawn
    page = "a\n<!-- make matrix -->\n{}<!-- end -->\nb\n<!-- end -->\n"
    assert table.place(page.format(""), drawn) == page.format(drawn)
    earlier = table.render(matrix(Defence.GUARD, Result.EXPOSED))
    assert table.place(page.format(earlier), drawn) == page.format(drawn)
    both = table.place(page.format(earlier.replace("t | Engine", "t | Other")), drawn)
    assert "| Long prompt | Other | Passes | Passes | **Word** |" in both
    with pytest.raises(LabError, match="needs one"):
        table.place("a", drawn)


def test_the_docs_have_a_row_for_every_case_and_engine():
    page = (Path(__file__).parents[2] / "docs/reference/results.md").read_text(encoding="utf-8")
    table.place(page, "")
    assert all(f"| {case} | {s.title} |" in page for case in CASES for s in SETUPS.values())


def test_check_credits_the_guard_only_on_releases_that_the_matrix_runs():
    assert {f"sglang-{release}" for release in engines().guard_tried} <= set(SETUPS)
