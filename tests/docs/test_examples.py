"""The docs' sample files load, and the commands that no test can run name things that exist."""

import re
import shlex
from importlib.util import find_spec

import pytest

from kvfence.audit.accounts import load_accounts
from kvfence.check.catalogue import read_catalogue
from kvfence.check.rules import RULES
from kvfence.check.waivers import read_waivers
from kvfence.gateway import config
from kvfence.guard.public.declarations import read_declarations
from kvfence.report import saved
from lab import cli, engines
from tests.docs.pages import PAGES, RECIPES, ROOT, blocks, commands, name
from tests.docs.rules import is_skipped

LOADERS = {
    ("docs/guides/reports.md", "json"): saved.load,
    ("docs/guides/audit.md", "toml"): lambda path: load_accounts(config=path),
    ("docs/reference/providers.md", "toml"): lambda path: load_accounts(config=path),
    ("docs/reference/gateway-settings.md", "toml"): config.load,
    ("docs/guides/gateway.md", "toml"): config.load,
    ("docs/guides/guard.md", "json"): read_declarations,
    ("docs/guides/check.md", "toml"): read_catalogue,
    ("docs/guides/reports.md", "toml"): lambda path: read_waivers(path, RULES),
    **{(name(page), "toml"): config.load for page in RECIPES},
}
BLOCKS = [
    (name(page), *each) for page in PAGES for each in blocks(page.read_text(encoding="utf-8"))
]
SAMPLES = [each for each in BLOCKS if each[1] in ("json", "toml")]
SKIPPED = [
    line
    for _, language, block in BLOCKS
    if language in ("sh", "console")
    for line, _ in commands(language, block)
    if is_skipped(line)
]


@pytest.mark.parametrize(("page", "language", "text"), SAMPLES, ids=[s[0] for s in SAMPLES])
def test_a_sample_file_loads(tmp_path, monkeypatch, page, language, text):
    for variable in re.findall(r'"([A-Z][A-Z_]+)"', text):
        monkeypatch.setenv(variable, variable * 8)
    path = tmp_path / f"sample.{language}"
    path.write_text(re.sub("<hex SHA-256 .*>", "0" * 64, text), encoding="utf-8")
    assert LOADERS[page, language](path)


def check_names(line):
    for path in re.findall(r"(?<![\w/])(?:deploy|tests)/[\w./-]+", line):
        assert (ROOT / path).exists(), path
    for module in re.findall(r'python"? -m ([\w.]+)', line):
        assert find_spec(module), module
    if lab := re.search(r"-m lab (.*?)(?: -- |\)|$)", line):
        options = cli._parser().parse_args(shlex.split(lab[1]))
        if options.action == "install":
            engines.releases(options.words)


def test_a_command_that_cannot_run_here_names_what_exists():
    assert SKIPPED
    for line in SKIPPED:
        check_names(line)


@pytest.mark.parametrize(
    "line",
    [
        "kubectl patch x --patch-file deploy/gone.yaml",
        "python -m benchmarks.gone",
        "python -m lab run sglang 9.9 pair -- true",
    ],
)
def test_a_name_that_is_gone_is_caught(line):
    with pytest.raises((AssertionError, SystemExit)):
        check_names(line)
