"""What cannot run in a test, and what runs in a shorter form."""

import re

SKIPPED = {
    r"make (demo|test|verify)": "a make target, which .ci/run runs",
    r"\. \.venv/bin/activate": "it needs the environment that make installs",
    r"(\S+/python -m )?pip install \S+": "an install, which installs.sh tests",
    r"\.venv/bin/python -m docgen": "it rewrites the pages, which a test compares with it",
    r"docker (build|push) .*": "it needs Docker",
    r"(kubectl (create|logs|patch|rollout)|helm install) .*": "it needs a cluster",
    r"(engine=\$\()?python -m lab (fetch|install|isolated|run)\b.*": "it needs a real engine",
    r"PYTHONPATH=src \"\$engine/bin/python\" -m benchmarks\..*": "it needs a real engine",
    r"PYTHONPATH=src python -m benchmarks\.guard\.gpu": "it needs a GPU",
    r"curl -s http://NODE:PORT/metrics .*": "it needs a real engine with the guard",
    r"export KVFENCE_GUARD_\w+_HOSTS=\"[\w./, -]+\"": "it names a real engine's peers",
    r"(?s).*^from lab import .*": "it needs a real engine",
    r"python -m benchmarks\.timing_power": "it takes minutes, and make benchmark runs it",
    r"python -m benchmarks\.audit_faults": "it takes minutes, and make benchmark runs it",
}

# Ruling out a small saving takes thousands of requests on a loaded machine. With no prefill time,
# there is no saving, and the token counts decide.
UNTIMED = "--prefill-seconds-per-token 0"

REWRITES = {
    r"(\w+)=\.\.\.": r"\1=trial-\1",
    r"^kvfence sim\b(?!.*--prefill-seconds)": rf"\g<0> {UNTIMED}",
    # A pass of a cache probe rests on real timing, so those run only where a page is about them.
    r"^kvfence audit\b(?!.*--probe).*--route chat": r"\g<0> --probe prefix-sharing",
    r"^kvfence (audit|watch)\b(?!.*--probe)": r"\g<0> --probe cross-canary --probe length-boundary",
    r"^kvfence (audit|watch)\b(?!.*--route)": r"\g<0> --route completions",
    # The whole proof takes half a minute, and `make verify` runs it.
    r"^kvfence verify\b(?!.*--(stress|design (?!sound)))": r"\g<0> --stress 100",
    r"--stress \d+": "--stress 100",
}


def is_skipped(code):
    return any(re.fullmatch(pattern, code, re.M) for pattern in SKIPPED)


def rewrite(line):
    for pattern, replacement in REWRITES.items():
        line = re.sub(pattern, replacement, line)
    return line
