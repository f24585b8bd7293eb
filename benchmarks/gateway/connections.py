"""What a scope's own upstream connections cost: python -m benchmarks.gateway.connections"""

from dataclasses import replace

from benchmarks.gateway import rig
from benchmarks.gateway.cpu import LARGE, SMALL, Meter


def main() -> None:
    with rig.started() as running:
        kept = running.kvfence("its scope's connection")
        # The worst case: every request has a scope, and so a salt, of its own.
        fresh = replace(running.kvfence("a new one each time", scope="request"), salted=False)
        Meter(running, rounds=5, seconds=0.7, concurrency=8).table([kept, fresh], (SMALL, LARGE))


if __name__ == "__main__":
    main()
