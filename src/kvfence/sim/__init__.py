"""A simulator of a disaggregated engine, whose faults are switches in its mechanism."""

from kvfence.sim.api.base import MODEL_NAME
from kvfence.sim.config import SimConfig
from kvfence.sim.faults import Fault
from kvfence.sim.request import Route
from kvfence.sim.server import Simulator, running

__all__ = ["MODEL_NAME", "Fault", "Route", "SimConfig", "Simulator", "running"]
