"""The proof of one model, route and shape: a series of salt tests."""

from dataclasses import replace
from random import Random

from kvfence.gateway.proof.experiment import (
    AFTER_LEAK,
    FULL,
    MAX_WORKERS,
    SPOT,
    ProofBounds,
    SaltResult,
    SaltTest,
)
from kvfence.gateway.proof.prompts import Place, PromptSpec, places
from kvfence.gateway.proof.samples import Arm, Sample, Samples
from kvfence.gateway.proof.sender import ProofError, ProofSender, fresh_salt
from kvfence.wire.messages import Ending, Route

# In words: past a block of 128, then past the smallest prefixes of hosted APIs.
LENGTHS = (176, 1400, 4800)
LONG_WORDS = 320  # an external cache tier stores only whole chunks of 256 tokens
_FIRST_MISSES = 8


class RouteProof:
    _sender: ProofSender  # the present attempt's

    def __init__(self, model: str, route: Route, shape: str, random: Random) -> None:
        self._random = random
        self._spec = PromptSpec(model, route, shape, places(shape)[0], LENGTHS[0])
        self._misses = _FIRST_MISSES
        self.workers = 1
        self._bounds = FULL
        self._turn = 0

    async def prove(self, sender: ProofSender, replicas: int) -> SaltResult:
        """A full test at the first length that hits, then a long prompt in each place."""
        self._sender, self.workers = sender, max(self.workers, replicas)
        result, tried = SaltResult.NO_HIT, 0
        for words in LENGTHS:
            spec = await self._sender.fit(replace(self._spec, words=words), self._random)
            if spec.words <= tried * 1.2:
                break
            result, tried = await self._experiment(spec, self._bounds), spec.words
            if result is not SaltResult.NO_HIT:
                break
        if result is SaltResult.NO_HIT:
            self._misses = MAX_WORKERS  # a large balancer may be why
        if result is not SaltResult.SOUND:
            return result
        self._spec = replace(self._spec, words=tried)
        for place in places(self._spec.shape):
            if (result := await self._spot(place)) is not SaltResult.SOUND:
                break
        return result

    async def recheck(self, sender: ProofSender, replicas: int) -> SaltResult:
        """A spot check of one place, each in its turn."""
        self._sender, self.workers = sender, max(self.workers, replicas)
        self._turn += 1
        choices = places(self._spec.shape)
        return await self._spot(choices[self._turn % len(choices)])

    async def _spot(self, place: Place) -> SaltResult:
        spec = replace(self._spec, place=place, words=max(self._spec.words, LONG_WORDS))
        return await self._experiment(await self._sender.fit(spec, self._random), SPOT)

    async def _experiment(self, spec: PromptSpec, bounds: ProofBounds) -> SaltResult:
        send, salt = self._sender.send, fresh_salt()
        fields = spec.fields(self._random)
        try:
            first = await send(spec, fields, salt)
        except ProofError as error:
            if error.ending is not Ending.REFUSED or not spec.route.generates:
                raise
            spec = replace(spec, openai=not spec.openai)
            fields = spec.fields(self._random)
            first = await send(spec, fields, salt)
            self._spec = replace(self._spec, openai=spec.openai)
        if spec.place is not Place.USER and (first.prompt_tokens or spec.words) < spec.words:
            # The template leaves this place out, and what remains may be too short to hit.
            return await self._experiment(replace(spec, place=Place.USER), bounds)

        async def ask(arm: Arm) -> Sample:
            sent = spec.fields(self._random) if arm is Arm.COLD else fields
            return await send(spec, sent, salt if arm is Arm.SAME_SALT else fresh_salt())

        samples = Samples(spec.words, first)
        misses = max(self._misses, self.workers + 1)
        small_pool = self._sender.small_pool(spec)
        test = SaltTest(ask, samples, bounds, self._random, misses, self.workers, small_pool)
        try:
            result = await test.run()
        finally:
            # An error while confirming a leak must not erase the suspicion.
            if samples.counted(samples.other):
                self._bounds = AFTER_LEAK
        if result in (SaltResult.LEAK, SaltResult.SUSPECT):
            self._bounds = AFTER_LEAK
        # A spot check's misses may be evictions, which would make every later one dearer.
        if bounds.proves and result is SaltResult.SOUND and samples.counted(samples.same):
            self.workers = samples.workers
        return result
