"""Stress the sound design, then each faulty one under the same settings.

python -m benchmarks.stress [--requests N] [--seed S]
"""

import argparse
import sys
import time

from kvfence.protocol.designs import FAULTY, SOUND
from kvfence.verify.stress import stress


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=1_000_000)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    if args.requests < 1:
        parser.error("--requests must be at least 1")

    start = time.process_time()
    sound = stress(SOUND, args.requests, args.seed)
    spent = time.process_time() - start
    print(f"sound: {sound.requests:,} requests, seed {args.seed}, {spent:.0f} s of CPU")
    print(sound.violation or "No violation.")
    for name, count in sound.counts.items():
        print(f"{count:>12,}  {name}")

    wrong = sound.violation is not None
    for design in FAULTY:
        outcome = stress(design, args.requests, args.seed)
        if outcome.violation:
            print(f"{design.name}: caught at request {outcome.requests:,}. {outcome.violation}")
        else:
            print(f"{design.name}: NOT CAUGHT in {outcome.requests:,} requests.")
            wrong = True
    return int(wrong)


if __name__ == "__main__":
    sys.exit(main())
