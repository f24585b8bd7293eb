"""One route's length sweep and cache experiment, which its probes share to pay for them once."""

from kvfence.audit.lengths import longest_safe, sort_lengths
from kvfence.audit.marker_sender import MarkerSender
from kvfence.audit.route_profile import RouteProfile
from kvfence.audit.runner import Runner
from kvfence.audit.sharing.experiment import CacheExperiment
from kvfence.audit.sweep import LengthSweep


class RouteSession:
    def __init__(self, runner: Runner, profile: RouteProfile, filling: bool) -> None:
        self.runner = runner
        self.profile = profile
        self.route = profile.route
        self._sweep = LengthSweep(MarkerSender(runner, profile), filling)
        self._controlled: bool | None = None
        self._experiment: CacheExperiment | None = None

    async def sweep(self) -> LengthSweep | None:
        """The sweep, once it has climbed; None if the model does not repeat a marker."""
        if self._controlled is None:
            self._controlled = await self._sweep.sender.control()
            if self._controlled:
                await self._sweep.run()
        return self._sweep if self._controlled else None

    async def experiment(self) -> CacheExperiment | None:
        """The experiment, once it is calibrated; None if no account hits even its own cache."""
        if self._experiment is None:
            experiment = CacheExperiment(self.runner, self.profile, self._longest_safe())
            await experiment.calibrate()
            # Only now: a calibration that the budget cut short must not read as "no cache".
            self._experiment = experiment
        return self._experiment if self._experiment.calibrated else None

    def _longest_safe(self) -> int | None:
        lengths = sort_lengths(self.runner.history, self.route)
        return longest_safe(lengths) if len(lengths) > 1 else self.profile.context_length
