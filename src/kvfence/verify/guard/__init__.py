"""Runs `kvfence.guard.handover`, the code that the guard runs, inside a model of an engine."""
