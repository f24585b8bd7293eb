"""What a family or a mode adds to a node's command, over a stand-in for the engine."""

import pytest

from lab import LabError, cli, sglang

pytestmark = pytest.mark.usefixtures("stand_in")


def halves(folder):
    return [(folder / f"{name}.log").read_text() for name in ("prefill", "decode")]


def test_each_half_gets_its_own_modes(tmp_path):
    line = "run sglang 1.0.1 pair --model tiny-glm5 --mode mtp --mode hicache --decode-mode tp2"
    assert cli.main([*line.split(), f"--logs={tmp_path}", "--", "true"]) == 0
    wanted = {
        "--load-format=dummy": [True, True],
        "--speculative-algorithm=EAGLE": [True, True],
        "--enable-hierarchical-cache": [True, False],
        "--tp-size=2": [False, True],
    }
    assert {flag: [flag in log for log in halves(tmp_path)] for flag in wanted} == wanted


def test_the_callers_flags_come_after_a_modes(tmp_path):
    with sglang.pair("1.0.1", modes=["hicache"], flags=["--hicache-ratio=2"], logs=tmp_path):
        prefill, _ = halves(tmp_path)
    assert prefill.index("--hicache-ratio=4") < prefill.index("--hicache-ratio=2")


@pytest.mark.parametrize(
    ("version", "options", "message"),
    [
        ("1.0.1", {"modes": ["quick"]}, "unknown mode 'quick': choose mtp"),
        ("1.0.1", {"modes": "mtp"}, "a sequence of names"),
        (
            "1.0.1",
            {"modes": ["mtp"]},
            "mtp needs the model tiny-glm5 or tiny-glm5-copy or tiny-mla",
        ),
        ("0.5.23", {"modes": ["ngram"]}, "ngram only on SGLang 1.0.1"),
        ("0.5.19", {"model": "tiny-glm5"}, "tiny-glm5 only on SGLang 1.0.1"),
    ],
)
def test_what_cannot_run_is_refused_with_the_reason(version, options, message):
    with pytest.raises(LabError, match=message), sglang.single(version, **options):
        pass
