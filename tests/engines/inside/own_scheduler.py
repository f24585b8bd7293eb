"""Scheduler classes of an operator's own, for vLLM's `--scheduler-cls`."""

from vllm.v1.core.sched.scheduler import Scheduler


class Derived(Scheduler):
    """Built on vLLM's, as Dynamo's is."""

    def update_from_output(self, scheduler_output, model_runner_output):
        return super().update_from_output(scheduler_output, model_runner_output)


class Unrelated:
    """Has the interface, but none of vLLM's classes for a base."""

    def __init__(self, **arguments):
        self._inner = Scheduler(**arguments)

    def __getattr__(self, name):
        return getattr(self._inner, name)
