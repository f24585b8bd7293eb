"""Proof that an upstream keeps salts apart: the same salt hits its cache, and fresh ones never."""

from kvfence.gateway.proof.prover import Prover
from kvfence.gateway.proof.sharing import Follower, Leader
from kvfence.gateway.proof.states import Attempt, ProofEvent, RouteState

__all__ = ["Attempt", "Follower", "Leader", "ProofEvent", "Prover", "RouteState"]
