"""Proves the hand-over protocol, and ties the proof to the classes that run."""
