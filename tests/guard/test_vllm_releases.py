"""vLLM 0.36's cache groups, as stand-ins."""

from types import SimpleNamespace

import pytest

from kvfence.guard.errors import GuardError
from kvfence.guard.vllm import coverage


def layout(manager, *specs, replayed=0):
    group = SimpleNamespace(
        manager_cls=type(manager, (), {}),
        kv_cache_specs={str(at): type(name, (), {})() for at, name in enumerate(specs)},
        prefix_replay_tokens=replayed,
        host_resident=False,
        enable_kv_transfer=True,
    )
    return coverage.check_layout(SimpleNamespace(kv_cache_groups=[group]))


def test_a_group_is_known_by_its_manager_and_its_layers():
    assert layout("FullAttentionManager", "AttentionSpec", "AttentionSpec") == "mha"
    assert layout("FullAttentionManager", "MLAAttentionSpec", "AttentionSpec") == "mla"
    assert layout("SlidingWindowManager", "AttentionSpec") == "window"
    assert layout("MambaManager", "MambaSpec") == "state"


@pytest.mark.parametrize(
    "names",
    [
        ("RSWAManager", "AttentionSpec"),
        ("SlidingWindowManager", "MLAAttentionSpec"),
        ("FullAttentionManager", "AttentionSpec", "NVFP4AttentionSpec"),
        ("FullAttentionManager",),
    ],
    ids=" ".join,
)
def test_any_other_is_refused_by_name(names):
    with pytest.raises(GuardError, match=f"not covered: {names[0]} with"):
        layout(*names)


def test_a_window_that_is_replayed_is_refused():
    with pytest.raises(GuardError, match="replaying a cached prefix"):
        layout("SlidingWindowManager", "AttentionSpec", replayed=32)
