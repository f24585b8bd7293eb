"""The experiment's error rates and costs, on a model of workers that needs no sockets."""

from collections import Counter
from itertools import cycle
from random import Random

import pytest

from kvfence.gateway.proof.experiment import FULL, SaltResult, SaltTest
from kvfence.gateway.proof.samples import Arm, Sample, Samples

TOKENS, FRAME = 400, 200


def experiment(
    seed,
    workers=1,
    leaking=0,
    *,
    strict=False,
    counts=True,
    noise=0.0,
    saving=0.4,
    small_pool=False,
):
    """The result and its cost in requests. Every worker that was used holds a template's frame."""
    random, turns = Random(seed), cycle(range(workers))
    for _ in range(seed % workers):
        next(turns)
    seen = [set() for _ in range(workers)]
    sent = 0

    def read(arm):
        nonlocal sent
        sent += 1
        at = next(turns) if strict else random.randrange(workers)
        wanted = {Arm.SAME_SALT, Arm.OTHER_SALT} if at < leaking else {Arm.SAME_SALT}
        hit = arm in wanted and bool(wanted & seen[at])
        cached = TOKENS if hit else FRAME if seen[at] else 0
        seen[at].add(arm)
        seconds = 0.5 - saving * hit + noise * random.lognormvariate(0, 0.7)
        return Sample(seconds, cached if counts else None, TOKENS)

    async def ask(arm):
        return read(arm)

    running = SaltTest(
        ask, Samples(TOKENS - FRAME, read(Arm.SAME_SALT)), FULL, random, 32, 1, small_pool
    ).run()
    with pytest.raises(StopIteration) as stop:
        running.send(None)
    return stop.value.value, sent


def results(runs, *args, **settings):
    return Counter(experiment(seed, *args, **settings)[0] for seed in range(runs))


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize(("workers", "leaking"), [(1, 1), (2, 2), (2, 1), (3, 1), (4, 1), (8, 1)])
def test_a_leaking_worker_is_found(workers, leaking, strict):
    found = results(150, workers, leaking, strict=strict)
    assert found[SaltResult.SOUND] <= 1
    assert found[SaltResult.LEAK] >= 140


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("workers", [1, 2, 4])
def test_a_frame_on_sound_workers_is_no_leak(workers, strict):
    found = results(60, workers, strict=strict, noise=0.05)
    assert found[SaltResult.LEAK] == 0
    assert found[SaltResult.SOUND] >= 57


@pytest.mark.parametrize("noise", [0.02, 0.1])
def test_times_alone_tell_the_two_apart(noise):
    sound = results(30, counts=False, noise=noise)
    assert sound[SaltResult.LEAK] == 0
    assert sound[SaltResult.SOUND] >= 24
    lost = results(30, 1, 1, counts=False, noise=noise)
    assert lost[SaltResult.SOUND] == 0
    assert lost[SaltResult.LEAK] >= 24


def test_noise_is_neither_proof_nor_leak():
    assert set(results(30, counts=False, noise=0.3, saving=0)).isdisjoint(
        {SaltResult.SOUND, SaltResult.LEAK}
    )


@pytest.mark.parametrize("strict", [True, False])
@pytest.mark.parametrize("workers", [1, 2, 3, 4])
def test_keeping_the_prompt_cached_hides_no_leaking_worker(workers, strict):
    runs = [experiment(seed, workers, 1, strict=strict, small_pool=True)[0] for seed in range(200)]
    assert runs.count(SaltResult.SOUND) <= 1
    assert experiment(0, workers, strict=strict, small_pool=True)[0] is SaltResult.SOUND
