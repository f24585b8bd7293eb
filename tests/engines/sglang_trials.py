"""The faults as trials, run the same way with the guard and without. Each prints its figures."""

import json
from dataclasses import dataclass

from kvfence.guard.errors import Reason
from tests.engines.calls import Reply
from tests.engines.sglang_rig import assert_refused, new_id

# Two prompts do not fit the decode pool, so the second can only have the first one's slots.
POOL, PROMPT = 160, 84
LONG_PROMPT = 150  # two of GLM-5's pages and part of a third, and past the tiny window
MOST_STATE_SLOTS = 64
HOLD_SECONDS = 0.5
SWEEP_STEPS = 72  # by default a sweep reads one of this model's 60 buffers a step
TIGHT = {
    "context": POOL,
    "prefill_pool": 512,
    "decode_pool": POOL,
    "second_prefill": True,  # one node queues its writes in order
    "decode_flags": ["--num-reserved-decode-tokens=16"],
}
SHORT_HOLD = {"SGLANG_DISAGGREGATION_DEFERRED_DECODE_KV_RELEASE_TIMEOUT": str(HOLD_SECONDS)}
# The idle check would end decode after a use after free, perhaps before its reply left.
NO_IDLE_CHECK = {"SGLANG_ENABLE_STRICT_MEM_CHECK_DURING_IDLE": "0"}

# SGLang's sentinel for a transfer that is only pretended. Nothing connects to it.
FAKE_HOST = "2.2.2.2"


@dataclass
class Outcome:
    reply: Reply
    seen: dict | None


def outcome(rig, sent, title):
    result = Outcome(sent.reply, rig.seen(sent))
    print(f"\n  {title}: HTTP {result.reply.status}, witness {result.seen}")
    return result


def late_outcome(rig, fault, prompt, pool="kv", after_abort=lambda: None):
    """A ends with a write in flight, which lands once B decodes or is clearly kept out.

    B is the first request that is given any of A's slots in `pool`, or that has to wait.
    """
    a = rig.send_delayed(prompt, fault)
    slots = set(rig.reservation(a)["pools"][pool])
    rig.abort(a)
    after_abort()
    for _ in range(MOST_STATE_SLOTS):
        b = rig.send_harmed("pause", prompt, 16, prefill="prefill2")
        if not (early := rig.reservation(b, HOLD_SECONDS + 2)):
            break
        rig.mailbox.wait(f"paused-{b.rid}")
        if slots & set(early["pools"][pool]):
            break
        rig.mailbox.put(f"continue-{b.rid}")
        assert b.reply.status == 200
    rig.land()
    rig.mailbox.put(f"continue-{b.rid}")
    result = Outcome(b.reply, rig.seen(b))
    assert slots & set((early or rig.reservation(b))["pools"][pool]), "B never had A's slots"
    return result


def late_write(rig, after_abort=lambda: None):
    """B's status, and how many of its slots were not its own."""
    result = late_outcome(rig, "delay", PROMPT, "kv", after_abort)
    seen = result.seen
    return result.reply.status, seen["changed"] + seen["wrong"] if seen else None


def late_writes(rig, trials=10):
    """How many of B's replies were HTTP 200 from overwritten pages, and how many from intact."""
    results = [late_write(rig) for _ in range(trials)]
    served = [slots for status, slots in results if status == 200]
    overwritten = sum(slots > 0 for slots in served)
    print(f"\n  late write: {overwritten} of {trials} overwritten; (status, slots): {results}")
    return overwritten, served.count(0)


def flipped_byte(rig, kind="kv", prompt=24):
    rig.mailbox.put("flip", kind=kind)
    sent = rig.send(prompt)
    rig.mailbox.wait("flipped")
    return outcome(rig, sent, f"flipped byte in a transfer's {kind}")


def changed_byte(rig):
    sent = rig.send_harmed("change", 24, SWEEP_STEPS)
    rig.mailbox.wait("changed")
    return outcome(rig, sent, "changed byte while decoding")


def overwritten_page(rig):
    """The reply is long enough for a sweep's 16 steps, even if speculation is always right."""
    sent = rig.send_harmed("overwrite", LONG_PROMPT, 96)
    rig.mailbox.wait("overwritten")
    return outcome(rig, sent, "overwritten page while decoding")


def tokens_after_change(rig):
    """A streamed reply, and how many of its tokens were computed from a changed page."""
    sent = rig.send_harmed("change", 24, 12, stream=True)
    before = rig.mailbox.wait("changed")["tokens"]
    lines = sent.reply.text.splitlines()
    events = [
        json.loads(line.removeprefix("data:")) for line in lines if line.startswith("data: {")
    ]
    delivered = max(len(event.get("output_ids") or ()) for event in events)
    print(f"\n  {delivered} tokens streamed, {before} of them before the byte changed")
    return sent.reply, delivered - before


def use_after_free(rig):
    """The victim's outcome, and the request that was sent to take its slots."""
    victim = rig.send_harmed("free", PROMPT, 40, slow=True)
    rig.mailbox.wait("freed")
    taker = rig.send(PROMPT)
    return outcome(rig, victim, "use after free"), taker


def assert_use_after_free_caught(rig):
    victim, taker = use_after_free(rig)
    assert_refused(victim.reply, Reason.STALE_TAG)
    assert victim.seen["changed"] == 0
    assert (taker.reply.status, rig.seen(taker)["changed"]) == (200, 0)
    assert rig.violations(Reason.STALE_TAG) == 1
    # Slots freed twice would fail the engine's idle check, or be given to two requests.
    assert rig.call(rig.decoder, "/health").status == 200
    rig.assert_serves(prompt=PROMPT)


def fake_transfer(rig, prefix=""):
    """Ask decode alone to pretend that pages came, as its warm-up and health check do."""
    sent = rig.send(rid=new_id(prefix), prefill=None, bootstrap_host=FAKE_HOST, bootstrap_room=0)
    return outcome(rig, sent, f"fake transfer with the id {sent.rid}")


def dirty_slots(rig, pool):
    """Go once round the pool, then count the slots that a request is given with bytes in them."""
    for _ in range(pool // PROMPT + 1):
        rig.assert_serves(prompt=PROMPT)
    sent = rig.send(PROMPT)
    dirty = rig.reservation(sent)["dirty"]
    assert sent.reply.status == 200
    print(f"\n  {dirty} of {PROMPT} reserved slots held an earlier request's bytes")
    return dirty
