"""What all engines share."""

import pytest

from lab import LabError, launch, namespace
from lab.engines import ENGINES, releases


def test_several_engines_in_one_install() -> None:
    assert releases(["sglang", "0.5.19", "1.0.1", "llamacpp", "vllm", "0.33.0"]) == [
        ("sglang", "0.5.19"),
        ("sglang", "1.0.1"),
        ("llamacpp",),
        ("vllm", "0.33.0"),
    ]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("sglang", "sglang needs a version"),
        ("vllm 0.5.19", "invalid choice '0.5.19'"),
        ("llamacpp 1", "invalid choice '1'"),
        ("0.33.0 vllm", "invalid choice '0.33.0'"),
    ],
)
def test_bad_install(line: str, message: str) -> None:
    with pytest.raises(LabError, match=message):
        releases(line.split())


@pytest.mark.parametrize("name", ENGINES)
def test_no_layout_starts_outside_a_namespace(name: str, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setattr(namespace, "is_isolated", lambda: False)
    engine = ENGINES[name]
    for layout in engine.layouts:
        with pytest.raises(LabError, match="refusing to start"), layout(*engine.versions[:1]):
            pass


@pytest.mark.parametrize("keys", ["hush", ["hush,b"], ["--hush"], ["hush b"], [""]])
def test_a_key_that_an_engine_would_misread_is_refused_unquoted(keys: list[str]) -> None:
    with pytest.raises(LabError, match="key") as refusal:
        launch.check((), keys)
    assert "hush" not in str(refusal.value)


def test_the_callers_variables_win_and_proxies_go(monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setenv("HTTP_PROXY", "http://127.0.0.1:9")
    monkeypatch.setenv("A", "inherited")
    env = launch.torch_environment({"A": "lab", "B": "lab"}, {"B": "caller"})
    assert (env["A"], env["B"], env.get("HTTP_PROXY")) == ("lab", "caller", None)
    with pytest.raises(LabError, match="name cannot be"):
        launch.torch_environment({}, {"A=B": ""})
