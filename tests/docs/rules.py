"""What cannot run in a test, and the placeholders that a reader fills in."""

import re

SKIPPED = {
    r"make (demo|test|verify)": "a make target, which .ci/run runs",
    r"\. \.venv/bin/activate": "it needs the environment that make installs",
    r"(\S+/python -m )?pip install \S+": "an install, which installs.sh tests",
    r"\.venv/bin/python -m docgen": "it rewrites the pages, which a test compares with it",
    r"docker (build|push) .*": "it needs Docker",
    r"(kubectl (apply|create|exec|logs|patch|rollout)|helm install) .*": "it needs a cluster",
    r"kvfence check .*--namespace .*": "it needs a cluster, and make test-cluster runs it on one",
    r"(engine=\$\()?python -m lab (fetch|install|isolated|run)\b.*": "it needs a real engine",
    r"PYTHONPATH=src \"\$engine/bin/python\" -m benchmarks\..*": "it needs a real engine",
    r"PYTHONPATH=src python -m benchmarks\.guard\.gpu": "it needs a GPU",
    r"curl -s http://NODE:PORT/metrics .*": "it needs a real engine with the guard",
    r"export KVFENCE_GUARD_\w+_HOSTS=\"[\w./, -]+\"": "it names a real engine's peers",
    r"(?s).*^from lab import .*": "it needs a real engine",
    r"python -m benchmarks\.timing_power": "it takes minutes, and make benchmark runs it",
    r"python -m benchmarks\.audit_faults": "it takes minutes, and make benchmark runs it",
}


def is_skipped(code):
    return any(re.fullmatch(pattern, code, re.M) for pattern in SKIPPED)


def fill_placeholders(line):
    return re.sub(r"(\w+)=\.\.\.", r"\1=trial-\1", line)
