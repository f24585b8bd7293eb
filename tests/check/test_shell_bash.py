"""The shell reader against bash: whatever it claims to know is what a stub `vllm` was given."""

import os
import random
import subprocess

import pytest

from kvfence.check.inputs import read_inputs
from kvfence.check.sources.shell import read_script

SEEDS = int(os.environ.get("KVFENCE_SEEDS", "150"))
STUB = '#!/bin/sh\necho "$4|${A-unset}|${B-unset}|${C-unset}" >> launches\n'
LAUNCH = 'vllm serve m --host "{e}"'
# In a template, v and w are variables, x is a text, e an expansion, and s and t are statements.
EXPANSIONS = [
    *["${v}", "{x}", "${v}-${w}", "${{{v}:-{x}}}", "${{{v}-{x}}}", "${{{v}:={x}}}"] * 2,
    *["${{{v}:+{x}}}", "${{{v}%1}}", "${{{v}^^}}", "$(echo {x})", "${{{v}/a/b}}", "${{1:-{x}}}"],
]
PLAIN = [
    *['{v}="{e}"', 'export {v}="{e}"', "{v}={x}"] * 3,
    *['{v}+="{x}"', "export {v}", "unset {v}", 'export {v}={x} {w}="${v}"', "{v}={x} true"],
    *["set -a", "set +a", "set -e +e -o allexport", "export -n {v}", 'eval "{v}={x}"', "shift"],
    *["( {s} )", "{{ {s}; }} | cat", "{{ {s}; }} & wait", "declare -x {v}={x}", "set -- {x}"],
    *['if [ "${v}" = {x} ]; then {s}; else {t}; fi', "for {v} in a1 b; do {s}; done"],
    *["case ${v} in a*) {s};; *) {t};; esac", "f{n}() {{ local {v}; {s}; }}; f{n} {x}"],
    *["f{n}() {{ {s}; }}; {v}={x} f{n}", ". ./seen.sh", "true && {{ {s}; }}"],
]
HIDDEN = [
    *[". ./hidden.sh", "export $(cat hidden.env)", 'eval "$(cat hidden.env)"', "hidden_function"],
    *["read {v} < hidden.env", "printf -v {v} %s {x}", "declare -u {v}", "(({v}=7))", "let {v}=8"],
    *["declare -n R={v}; R={x}; unset -n R", ': "$(({v}=9))"', "{v}=$(false) || {v}={x}"],
    *["if [ -f hidden.env ]; then {s}; fi", "[ -f gone ] || {{ {s}; }}", "command export {v}={x}"],
    *["for i in $(echo 1 2); do {s}; {t}; done", "while read -r {v}; do {s}; done < hidden.env"],
    *["case {x} in a1) {s};& b) {t};; esac", "echo {v}={x} >> seen.sh; . ./seen.sh"],
    *["if [ -f hidden.env ]; then g{n}() {{ {s}; }}; else g{n}() {{ {t}; }}; fi; g{n}"],
    *["f{n}() {{ [ -f gone ] && local {v}; {v}={x}; }}; f{n}", "$(echo export) {v}={x}"],
    *["for (({v}=0; {v}<2; {v}++)); do :; done", "trap '{v}={x}' DEBUG", "builtin eval {v}={x}"],
]
FILES = {
    "seen.sh": "B=seen\n",
    "hidden.sh": "A=hidden\nexport C=hidden\nhidden_function() { B=function; }\n",
    "hidden.env": "A=one\nC=two\n",
}


def fill(rng, template, depth=0):
    names = dict(zip("vw", rng.sample("ABC", 2), strict=True), x=rng.choice(["a1", "b", "c1"]))
    if "{e}" in template:
        names["e"] = fill(rng, rng.choice(EXPANSIONS))
    for key in "st" if "{s}" in template else "":
        pool = PLAIN[:9] if depth > 1 else HIDDEN if rng.random() < 0.15 else PLAIN
        names[key] = fill(rng, rng.choice(pool), depth + 1)
    return template.format(n=rng.randrange(10**6), **names)


def test_what_is_known_is_what_bash_does(tmp_path):
    (tmp_path / "vllm").write_text(STUB)
    (tmp_path / "vllm").chmod(0o755)
    known = compared = 0
    for seed in range(SEEDS):
        rng = random.Random(seed)
        lines = [fill(rng, "{s}") for _ in range(rng.randint(2, 7))]
        script = "\n".join(["#!/bin/bash", "A=a1", *lines, fill(rng, LAUNCH)])
        for name, text in (FILES | {"launches": ""}).items():
            (tmp_path / name).write_text(text)
        env = {"PATH": f"{tmp_path}:{os.defpath}"}
        subprocess.run(
            ["bash", "-c", script], cwd=tmp_path, env=env, input=b"", capture_output=True, timeout=9
        )
        reading = read_script("run.sh", script, lambda p: (p, "B=seen\n") if "seen" in p else None)
        [node] = reading.nodes
        claims = [node.flags["host"].value]
        claims += [node.env[v].value if v in node.env else node.all_env and "unset" for v in "ABC"]
        for launch in (tmp_path / "launches").read_text().splitlines():
            for claim, real in zip(claims, launch.split("|"), strict=True):
                assert not isinstance(claim, str) or claim == real, f"{claims} {launch}\n{script}"
            known, compared = known + isinstance(claims[0], str), compared + 1
    assert known > compared * 0.4 > SEEDS * 0.3


@pytest.mark.parametrize(
    ("flags", "known"),
    [
        ("{} sha256 $MORE", False),
        ('{} sha256 "$@"', False),
        ("$MORE {} sha256", True),
        ("{} sha256 --port $PORT", True),
        ("{} xxhash $MORE", True),
    ],
)
def test_unknown_words_may_replace_a_safe_flag(flags, known):
    script = "vllm serve m " + flags.format("--prefix-caching-hash-algo")
    [node] = read_script("run.sh", script).nodes
    assert isinstance(node.flags["prefix_caching_hash_algo"].value, str) is known


def test_a_units_environment_file_wins():
    unit = "[Service]\nEnvironmentFile=/etc/x\nEnvironment=H=a\nExecStart=vllm serve m --host ${H}"
    assert not isinstance(read_script("a.service", unit).nodes[0].flags["host"].value, str)


def test_a_dockerfile_finds_its_script_through_copy():
    def nodes(copy):
        text = f'FROM x\nWORKDIR /app\n{copy}\nCMD ["/app/start.sh"]'
        files = {"start.sh": ("start.sh", "vllm serve m")}
        return read_script("Dockerfile", text, lambda p: files.get(os.path.normpath(p))).nodes

    assert nodes("COPY start.sh .")
    assert nodes("COPY . /app")
    assert not nodes("COPY --from=build start.sh .")


def host(folder, script):
    (folder / "conf").mkdir()
    (folder / "conf/c.yaml").write_text("host: file\n")
    (folder / "env.sh").write_text("H=file\n")
    (folder / "run.sh").write_text(f"#!/bin/bash\nH=old\n{script}\n")
    [node] = read_inputs([str(folder / "run.sh")])[0].nodes
    return node.flags["host"].value if "host" in node.flags else None


SERVE = 'vllm serve m --host "$H"'
DOCKER = "docker run {} vllm/vllm-openai --model m --config /conf/c.yaml"


@pytest.mark.parametrize(
    "script",
    [
        f". /etc/env.sh; {SERVE}",
        f". ../env.sh; {SERVE}",
        f"cd /etc; . ./env.sh; {SERVE}",
        f"sed -i s/file/new/ env.sh; . ./env.sh; {SERVE}",
        f"while sleep 1; do {SERVE}; H=new; done",
        f"readonly H; H=new\n{SERVE}",
        f"local H=new; {SERVE}",
        f"conda activate x; {SERVE}",
        "IFS=l; vllm serve m --host $H",
        ". /etc/x; bash -c 'vllm serve m --host \"${G:-default}\"'",
        "vllm serve m --config /etc/conf/c.yaml",
        DOCKER.format('-v "$ELSEWHERE/conf:/conf"'),
        DOCKER.format("-v conf:/conf"),
    ],
)
def test_what_the_text_does_not_decide_is_unknown(tmp_path, script):
    assert not isinstance(host(tmp_path, script), str)


@pytest.mark.parametrize(
    "script",
    [
        f'cd "$(dirname "$0")"; . ./env.sh; {SERVE}',
        f". /etc/x; H=file; mkdir -p logs; trap 'kill 0' EXIT INT; {SERVE}",
        "cd conf; vllm serve m --config c.yaml",
        DOCKER.format("-v $PWD/conf:/conf"),
    ],
)
def test_what_the_text_decides_is_known(tmp_path, script):
    assert host(tmp_path, script) == "file"
