import copy
import json
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks.fuzz_stamp import SEEDS, check, check_paths
from kvfence.catalog.routes import field_table

SEEDED = settings(derandomize=True, max_examples=200, deadline=None, database=None)
ROUTES = st.sampled_from(list(SEEDS))
NAMES = sorted({name for route in SEEDS for name in field_table(route).fields})
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=4),
    lambda inner: (
        st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=2), inner, max_size=2)
    ),
    max_leaves=4,
)


def members(value):
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from members(value[key])


@pytest.mark.parametrize("route", SEEDS)
def test_the_seeds_are_served(route):
    assert check(route, json.dumps(SEEDS[route]).encode(), marker=False)


@SEEDED
@given(
    ROUTES,
    st.lists(
        st.tuples(
            st.sampled_from(["cache_salt", "extra_key"]) | st.sampled_from(NAMES),
            VALUES,
            st.booleans(),
        ),
        max_size=3,
    ),
    st.booleans(),
)
def test_repeated_and_escaped_fields_never_move_the_salt(route, additions, marker):
    body = json.dumps(SEEDS[route])[:-1]
    for name, value, escaped in additions:
        key = "".join(f"\\u{ord(c):04x}" for c in name) if escaped else name
        body += f',"{key}":{json.dumps(value)}'
    check(route, f"{body}}}".encode(), marker)
    check_paths(route, f"{body}}}".encode(), marker)


@SEEDED
@given(ROUTES, st.integers(0, 400), st.integers(0, 3), st.binary(max_size=3), st.booleans())
def test_damaged_bytes_are_refused_or_salted(route, start, cut, noise, marker):
    body = json.dumps(SEEDS[route]).encode()
    start %= len(body)
    check(route, body[:start] + noise + body[start + cut :], marker)
    check_paths(route, body[:start] + noise + body[start + cut :], marker)


def test_any_member_in_any_place_is_refused_or_salted():
    rng = random.Random(0)
    pool = [(key, holder[key]) for holder, key in members(SEEDS)]
    pool += [("", value) for value in (None, "", [], {}, 0, True, [None], [[]], [{}])] * 12
    served = 0
    for _ in range(8000):
        route = rng.choice(list(SEEDS))
        fields = copy.deepcopy(SEEDS[route])
        for _ in range(rng.randint(1, 2)):
            holder, key = rng.choice(list(members(fields)))
            name, value = rng.choice(pool)
            if isinstance(holder, dict) and rng.random() < 0.4:
                key = name if name and isinstance(name, str) else rng.choice(NAMES)
            holder[key] = copy.deepcopy(value)
        served += check(route, json.dumps(fields).encode(), rng.random() < 0.5)
    assert 800 < served < 7200
