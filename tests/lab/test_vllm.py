"""vLLM's layouts over a stand-in, and the parts of its build that need no compiler."""

import re
from pathlib import Path

import pytest

from lab import LabError, cli, vllm
from lab.vllm import installer
from lab.vllm.kernels import ONEDNN_OPERATOR, without_onednn


@pytest.mark.usefixtures("stand_in")
def test_single_by_default_counts_hits_and_wants_no_key(tmp_path: Path) -> None:
    with vllm.single("0.33.0", logs=tmp_path) as single:
        assert single.nodes == {"engine": single.url}
    log = (tmp_path / "engine.log").read_text()
    assert "--enable-prompt-tokens-details" in log
    assert "--api-key" not in log


@pytest.mark.usefixtures("stand_in")
def test_run_passes_every_option_on(tmp_path: Path) -> None:
    line = "run vllm 0.33.0 single --key a --key b --no-cache-report --env MARK=x=y --context 99"
    assert cli.main([*line.split(), "--flag=--last", f"--logs={tmp_path}", "--", "true"]) == 0
    log = (tmp_path / "engine.log").read_text()
    for expected in ("--api-key a b --", "--max-model-len 99 ", "--last\n", "MARK=x=y\n"):
        assert expected in log
    assert "--enable-prompt-tokens-details" not in log


@pytest.mark.usefixtures("stand_in")
def test_pair_gives_each_node_a_role_and_a_side_channel(tmp_path: Path) -> None:
    with vllm.pair("0.33.0", logs=tmp_path) as pair:
        prefill, decode, router = (
            (tmp_path / f"{name}.log").read_text() for name in ("prefill", "decode", "router")
        )
    assert '"kv_role": "kv_producer"' in prefill
    assert '"kv_role": "kv_consumer"' in decode
    assert len(set(re.findall(r"SIDE_CHANNEL_PORT=(\d+)", prefill + decode))) == 2
    assert f"--prefill {pair.nodes['prefill']} --decode {pair.nodes['decode']}" in router


@pytest.mark.usefixtures("stand_in")
def test_a_pairs_halves_take_flags_of_their_own(tmp_path: Path) -> None:
    flags = {"flags": ["--both"], "prefill_flags": ["--first"], "decode_flags": ["--second"]}
    with vllm.pair("0.33.0", logs=tmp_path, fork=True, **flags):
        prefill, decode = ((tmp_path / f"{name}.log").read_text() for name in ("prefill", "decode"))
    assert "--both --first\n" in prefill
    assert "--both --second\n" in decode
    assert "forking/script.py" in decode


@pytest.mark.usefixtures("stand_in")
@pytest.mark.parametrize(
    ("words", "has_triton"), [("0.33.0 single", 0), ("0.33.0 single --v2", 1), ("0.36.0 single", 1)]
)
def test_only_the_v2_runner_gets_triton(
    tmp_path: Path, monkeypatch: pytest.MonkeyPatch, words: str, has_triton: int
) -> None:
    monkeypatch.setattr(vllm.layouts, "install_triton", lambda _: tmp_path / "triton")
    assert cli.main(["run", "vllm", *words.split(), f"--logs={tmp_path}", "--", "true"]) == 0
    assert (tmp_path / "engine.log").read_text().count("TRITON_INTERPRET=1") == has_triton


def test_only_the_onednn_block_is_cut() -> None:
    kept = "a\n#if ONE\nb\n#endif"
    text = f'{kept}\n#if DNNL\n  {ONEDNN_OPERATOR}");\n#endif\n{kept}'
    assert without_onednn(text) == f"{kept}\n{kept}"
    with pytest.raises(LabError, match="cannot find the oneDNN block"):
        without_onednn(kept)


def test_a_missing_compiler_is_named_before_any_download(monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setattr(installer, "LIBRARIES", {})
    monkeypatch.setenv("PATH", "")
    with pytest.raises(LabError, match=r"needs g\+\+"):
        vllm.install("0.33.0")


def test_unknown_version() -> None:
    with pytest.raises(LabError, match=r"no recipe for vLLM 9\.9"):
        vllm.install("9.9")
