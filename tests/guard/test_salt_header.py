from types import SimpleNamespace

import pytest
from multidict import CIMultiDict

from kvfence.gateway.stamp.headers import SALT_HEADER
from kvfence.guard.checks import Check
from kvfence.guard.settings import read_settings
from kvfence.guard.sglang.salt_header import generate


def salted(obj, *values):
    headers = CIMultiDict([(SALT_HEADER, value) for value in values])
    request = SimpleNamespace(headers=SimpleNamespace(getlist=lambda n: headers.getall(n, [])))
    return generate(lambda _, given, __: vars(given).copy(), None, obj, request)


@pytest.mark.parametrize(
    ("body", "values", "salt"),
    [
        (None, ["ours"], "ours"),
        ("theirs", ["ours"], "ours"),
        (["one", "two"], ["ours"], "ours"),
        ("body", [], "body"),
        ("body", [""], "body"),
        (None, [], None),
        (None, ["theirs", "ours"], "theirs,ours"),
    ],
)
def test_the_header_outranks_the_body(body, values, salt):
    assert salted(SimpleNamespace(cache_salt=body), *values) == {"cache_salt": salt}


def test_a_request_with_no_such_field_or_no_headers_is_left_alone():
    assert salted(SimpleNamespace(), "ours") == {}
    obj = SimpleNamespace(cache_salt="body")
    assert generate(lambda _, given, __: given.cache_salt, None, obj) == "body"


def test_it_is_off_unless_asked_for_and_stands_alone():
    assert Check.SALT_HEADER not in read_settings({}).wanted
    assert Check.SALT_HEADER in read_settings({"KVFENCE_GUARD_SALT_HEADER": "1"}).wanted
    alone = read_settings({"KVFENCE_GUARD_CHECKS": "salt_header"})
    assert (alone.wanted, alone.salt_header) == ({Check.SALT_HEADER}, True)
