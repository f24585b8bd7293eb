"""What the probes share while they work on one route, so that nothing is paid for twice."""

from kvfence.audit.asker import Asker
from kvfence.audit.channel import Channel
from kvfence.audit.lengths import longest_safe, sort_lengths
from kvfence.audit.runner import Runner
from kvfence.audit.sharing.experiment import Experiment
from kvfence.audit.sweep import Sweep


class Visit:
    def __init__(self, runner: Runner, channel: Channel, filling: bool) -> None:
        self.runner = runner
        self.channel = channel
        self.route = channel.route
        self._sweep = Sweep(Asker(runner, channel), filling)
        self._controlled: bool | None = None
        self._experiment: Experiment | None = None

    async def sweep(self) -> Sweep | None:
        """The sweep, once it has climbed; None if the model does not repeat a marker."""
        if self._controlled is None:
            self._controlled = await self._sweep.asker.control()
            if self._controlled:
                await self._sweep.climb()
        return self._sweep if self._controlled else None

    async def experiment(self) -> Experiment | None:
        """The experiment, once it is calibrated; None if no account hits even its own cache."""
        if self._experiment is None:
            self._experiment = Experiment(self.runner, self.channel, self._longest_safe())
            await self._experiment.calibrate()
        return self._experiment if self._experiment.calibrated else None

    def _longest_safe(self) -> int | None:
        lengths = sort_lengths(self.runner.history, self.route)
        return longest_safe(lengths) if len(lengths) > 1 else self.channel.context_length
