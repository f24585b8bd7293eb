"""Scripts, units, Dockerfiles and pasted terminals."""

import contextlib
import subprocess

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kvfence.check.facts import Role, Unresolved
from kvfence.check.sources.shell import read_script
from kvfence.errors import InputError


def read(text):
    return read_script("run.sh", text)


def node(text):
    (only,) = read(text).nodes
    return only


@pytest.mark.parametrize(
    "script",
    [
        'P=1; P=2$P; vllm serve m --port "$P"',
        "vllm serve m --port ${UNSET:-${ALSO_UNSET:-80}}",
        'A="--host h  --port 3"; vllm serve m $A',
        "A=; vllm serve m ${A:---host h --port 3}",
        'P=3; vllm serve m ${P:+--port "$P"}',
        ': "${P:=7}"; vllm serve m --port=$P',
        'a=(--host h # why\n); a+=(--port "4 5"); vllm serve m "${a[@]}"',
        'f() { local p=$1; shift; vllm serve m --port $p "$@"; }; f 1; f 2 --port 3',
        "for i in 1 {3..4}; do vllm serve m --port $((8000 + i * 2)); done",
        "for i in 1 2 3; do [ $i = 2 ] && continue; vllm serve m --port $i; done",
        "M=b; case $M in a) P=1;; b|c) P=2;; *) P=3;; esac; vllm serve m --port $P",
        'M=b; if [ "$M" = a ]; then P=1; elif [[ -n $M ]]; then P=2; fi; vllm serve m --port $P',
        "P=1; (P=2); P=3 true; vllm serve m --port $P",
        "P=a/b/c.d; Q=${P##*/}; vllm serve m --port ${Q%.*}",
        'A=1 B=2; vllm serve m --port "é $A $B \\"x\\""\'$A\'',
        "vllm serve m \\\n  2>/dev/null --port 6 | cat",
        'P=1; eval "vllm serve m --port $P"',
    ],
)
def test_agrees_with_bash(script):
    stub = "vllm() { while (($#)); do case $1 in --port) p_=$2;; --port=*) p_=${1#*=};; esac; "
    stub += 'shift; done; echo "$p_"; }\n'
    real = subprocess.run(["bash", "-c", stub + script], capture_output=True, check=True, timeout=9)
    reading = read(script)
    assert [n.flags["port"].value for n in reading.nodes] == real.stdout.decode().splitlines()
    assert all(n.all_flags for n in reading.nodes)
    assert not reading.unread


@pytest.mark.parametrize(
    "setup",
    [
        "export G=$(cat f)",
        "if [ -f x ]; then export G=1; else export G=0; fi",
        "grep -q x f && export G=1",
        "export G=0; case $1 in a) G=1;; esac",
        "export G=0; f() { [ -f x ] && return; G=1; }; f",
        "export G=0; while read -r x; do G=1; done",
        "export G=1; read G",
    ],
)
def test_undecided_values_are_unresolved(setup):
    assert isinstance(node(f"{setup}\nsglang serve m").env["G"].value, Unresolved)


def test_only_exported_variables_reach_the_engine():
    found = node("A=1; export B=2 U=1; unset U; cd /x && export C=3 && D=4 env E=5 sglang serve m")
    assert {k: v.value for k, v in found.env.items()} == {"B": "2", "C": "3", "D": "4", "E": "5"}
    assert found.all_env
    assert not node("source gone.sh; sglang serve m").all_env
    assert isinstance(node("export A=1; sudo sglang serve m").env["A"].value, Unresolved)


@pytest.mark.parametrize("extra", ["$MORE", '"$@"', "${MORE:-}", "$(cat f)", '--odd "$X"'])
def test_unknown_arguments_leave_flags_open(extra):
    assert not node(f"sglang serve m {extra}").all_flags
    assert node('sglang serve m --port "$X"').all_flags


@pytest.mark.parametrize(
    "text",
    [
        "sglang serve m \u2013allow-auto-truncate",
        "sglang serve m \\\n# note\n --allow-auto-truncate",
        "sglang serve m \\ \n --allow-auto-truncate",
        'sglang serve m --host "open',
        "$LAUNCHER --model-path m",
        "cat > later.sh <<EOF\nvllm serve m\nEOF\n",
    ],
)
def test_damaged_commands_are_unread(text):
    reading = read(text)
    assert reading.unread
    assert not any(n.all_flags for n in reading.nodes)


@pytest.mark.parametrize(
    "text",
    [
        "sglang serve m \\\r\n  --disaggregation-mode decode\r\n",
        "\nsglang serve m --disaggregation-mode \u201cdecode\u201d",
        "$ ls\n$ sglang serve m --disaggregation-mode decode\nit's (up",
        "bash <<'EOF'\nsglang serve m --disaggregation-mode decode\nEOF\n",
        "M=decode; ssh h <<EOF\nsglang serve m --disaggregation-mode $M\nEOF\n",
        "[Service]\nExecStart=/bin/sglang serve m --disaggregation-mode ${M}\nEnvironment=M=decode",
        'FROM x\nCMD ["sglang", "serve", "m", "--disaggregation-mode", "decode"]',
        "PID\nroot 7 1.0 ? Sl 09:00 1:02 python /v/sglang serve --disaggregation-mode decode",
    ],
)
def test_other_forms(text):
    role = node(text).role
    assert (role.value, role.at.line) == (Role.DECODE, 2)
    assert "--disaggregation-mode" in role.at.text[role.at.start : role.at.end]
    assert not read(text).unread


def test_pinned_version():
    assert node("pip install 'sglang[all]==0.5.19'\nsglang serve m").version.value == "0.5.19"
    assert node("pip install 'sglang>=0.5.19'\nsglang serve m").version is None


def test_secrets():
    text = "# HF_TOKEN=old\nK=abc; MAX_TOKENS=9\nvllm serve m --api-key $K def --max-total-tokens 5"
    assert read(text).secrets == {"old", "abc", "def"}


@pytest.mark.parametrize(
    "bomb",
    [
        "A=xx\n" + "A=$A$A\n" * 60,
        "a=(1)\n" + 'a+=("${a[@]}")\n' * 60,
        "f() { f; f; }; f",
        "for i in {1..999999999}; do :; done",
        "( " * 3000 + "x" + " )" * 3000,
        "X='eval $X'; eval $X",
    ],
    ids=range(6),
)
def test_bombs_are_refused(bomb):
    with pytest.raises(InputError, match=r"run\.sh"):
        read(bomb)


def test_a_parse_that_runs_long_is_refused(monkeypatch):
    monkeypatch.setattr("kvfence.check.sources.shell.scope.MAX_PARSE_SECONDS", 0)
    with pytest.raises(InputError, match="CPU time"):
        read("a@" * 20_000)


PIECES = [
    *"\n \"'\\(){};|&=$<#é\0",
    *("vllm serve ", "docker run ", "-e ", "bash -c ", "--port ", "${A:-", "$A", "A=", "$((", "f"),
    *("if ", "then ", "fi", "case ", " in ", "esac", "for ", "do ", "done", "<<E\n", "\nE\n"),
    *("export ", "[ ", " ]", "&&", "FROM ", "CMD ", "ENV ", "ExecStart=", '"$@"', "shift ", "exit"),
]


@settings(derandomize=True, max_examples=300, deadline=None)
@given(st.lists(st.sampled_from(PIECES), max_size=30).map("".join))
def test_any_text_gives_positions_on_its_own_lines(text):
    with contextlib.suppress(InputError):
        for found in read(text).nodes:
            for fact in found.flags.values():
                assert fact.at.text in text.split("\n")[fact.at.line - 1]
