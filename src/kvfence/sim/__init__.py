"""A simulator of a disaggregated engine, whose faults are switches in its mechanism."""

from kvfence.sim.api.base import MODEL_NAME
from kvfence.sim.config import Fault, Route, SimConfig
from kvfence.sim.server import Simulator, running

__all__ = ["MODEL_NAME", "Fault", "Route", "SimConfig", "Simulator", "running"]
