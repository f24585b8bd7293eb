"""How many requests it takes to meet a rare fault, and what a number of them could meet. Pure."""

from math import ceil, log

# What an audit covers unless told otherwise: without `--disruptive`, and with it.
MIXUP_RATES = (0.03, 0.01)
IN_FLIGHT = (32, 64)
MAX_IN_FLIGHT = 100  # the client's connections
WORKERS = 8
# A fault at the edge of what a pass claims goes unseen in this share of audits.
MISS = 0.01


def tries_for(rate: float, miss: float = MISS) -> int:
    """The requests that meet a fault which strikes this share of them."""
    return ceil(log(miss) / log(1 - rate)) if rate < 1 else 1


def smallest_rate(tries: int) -> float:
    """The inverse of `tries_for`, rounded up to a tenth of a percent."""
    return ceil(1000 * (1 - float(MISS ** (1 / tries)))) / 1000 if tries > 0 else 1.0


def tries_for_workers(workers: int) -> int:
    """Enough for a balancer that picks at random. Sent in a row, they cover any round robin too."""
    return tries_for(1 / workers)


def tries_for_both_rows(workers: int) -> int:
    """The length of each of two rows that must both reach one worker."""
    return tries_for(1 / workers, MISS / 2)


def workers_reached(tries: int, miss: float = MISS) -> int:
    """The inverse of `tries_for_workers`."""
    return max(1, int(1 / (1 - float(miss ** (1 / max(1, tries))))))


def load_requests(rate: float, in_flight: int) -> int:
    """Twice `tries_for`: where replies end together, half of the next requests find few others."""
    return 2 * tries_for(rate) + in_flight


def which_workers(workers: int) -> str:
    """The workers that a pass covers, in words."""
    return "a single worker" if workers == 1 else f"any one of {workers} workers"
