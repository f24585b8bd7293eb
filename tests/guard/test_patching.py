import pytest

from kvfence.guard.errors import GuardError
from kvfence.guard.patching import around, require


@pytest.fixture
def allocator():
    class Allocator:
        def alloc(self, size, extra=0):
            return size + extra

        @staticmethod
        def pages(size):
            return size

        @classmethod
        def create(cls, size):
            return size

    return Allocator


def doubled(original, *args, **kwargs):
    return 2 * original(*args, **kwargs)


@pytest.mark.parametrize("name", ["alloc", "pages", "create"])
def test_every_kind_of_method_is_wrapped_and_can_be_again(allocator, name):
    for _ in range(2):
        around(allocator, name, doubled, "size")
    assert getattr(allocator(), name)(3) == 12


@pytest.mark.parametrize("name", ["alloc", "pages", "create"])
def test_one_object_is_wrapped_alone(allocator, name):
    one = allocator()
    around(one, name, doubled, "size")
    assert (getattr(one, name)(size=3), getattr(allocator(), name)(3)) == (6, 3)


def test_a_missing_function_is_named(allocator):
    with pytest.raises(GuardError, match=r"has no Allocator\.free"):
        require(allocator, "free")


def test_other_parameters_are_named_and_nothing_is_patched(allocator):
    with pytest.raises(GuardError, match=r"takes \(size, extra\), not \(extra\)"):
        around(allocator, "alloc", doubled, "extra")
    assert allocator().alloc(3) == 3
