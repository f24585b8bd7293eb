"""Each page's shell and Python blocks run, in order, and exit as the page says."""

import ast
import os
import subprocess
import sys
from contextlib import closing

import pytest

from tests.docs.pages import PAGES, RECIPES, ROOT, blocks, commands, name
from tests.docs.rules import fill_placeholders, is_skipped
from tests.docs.setups import PYTHON, SETUPS, captures
from tests.docs.shell import PATIENCE, RefusedError, Shell

DATA = ("json", "mermaid", "text", "toml", "yaml")
# Like `python -c`, but an example may use `await` and `async with` outside a function.
RUN_PYTHON = """
import ast, asyncio, sys
if coroutine := eval(compile(sys.argv[1], "page", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT), {}):
    asyncio.run(coroutine)
"""


@pytest.fixture
def shell(tmp_path):
    with closing(Shell(tmp_path)) as shell:
        yield shell


def follow(shell, text, around=("", "")):
    for language, block in blocks(text):
        if language == "python":
            run_python(shell, block, *around)
        elif language in ("sh", "console"):
            for command in commands(language, block):
                run_command(shell, *command)
        elif language not in DATA:
            raise RefusedError(f"no rule says to run or to skip a block of {language!r}")


def run_command(shell, line, expected):
    subprocess.run(["bash", "-n", "-c", line], check=True)
    if not is_skipped(line):
        status, output = shell.run(fill_placeholders(line))
        assert status == expected, f"exit status {status}, not {expected}: {line}\n{output}"


def run_python(shell, block, before, after):
    ast.parse(block)
    if not is_skipped(block):
        result = subprocess.run(
            [sys.executable, "-c", RUN_PYTHON, f"{before}\n{shell.redirect(block)}\n{after}"],
            cwd=shell.folder,
            env=shell.environment,
            capture_output=True,
            text=True,
            timeout=PATIENCE,
        )
        assert result.returncode == 0, result.stderr


def sh(*lines):
    return "\n".join(["```sh", *lines, "```"])


@pytest.mark.parametrize("page", [page for page in PAGES if page not in RECIPES], ids=name)
def test_the_page_can_be_followed(shell, page):
    for set_up in SETUPS.get(name(page), []):
        set_up(shell)
    follow(shell, page.read_text(encoding="utf-8"), PYTHON.get(name(page), ("", "")))


@pytest.mark.parametrize("page", RECIPES, ids=name)
def test_a_recipe_is_left_to_a_test_on_real_programs(page):
    tests = (ROOT / "tests/engines/recipes").glob("test_*.py")
    assert any(f'"{page.name}"' in test.read_text(encoding="utf-8") for test in tests)


def test_the_readme_shows_a_finding_as_it_is_printed(shell):
    block = dict(blocks((ROOT / "README.md").read_text(encoding="utf-8")))["console"]
    [command] = commands("console", block)
    captures(shell)
    shell.run("export COLUMNS=100")
    _, output = shell.run(command.line)
    assert block.partition("\n")[2] in output


@pytest.mark.parametrize(
    ("page", "complaint"),
    [
        (sh("kvfence explain no-such-rule"), "exit status 2, not 0"),
        (sh("kvfence sim --fault no-such-fault &"), "exit status 2, not 0"),
        (sh("cat missing.tsv | cut -f2"), "exit status 1, not 0"),
        (sh("test a = a    # exits 1"), "exit status 0, not 1"),
        ("```console\n$ test a = b  # exits 3\nsome output\n```", "exit status 1, not 3"),
        ("```python\nfrom kvfence import no_such_name\n```", "ImportError"),
        ("```python\nimport asyncio\nawait asyncio.sleep(0)\n1 / 0\n```", "ZeroDivisionError"),
    ],
)
def test_a_wrong_command_or_status_is_caught(shell, page, complaint):
    with pytest.raises(AssertionError, match=complaint):
        follow(shell, page)


@pytest.mark.parametrize(
    "page",
    [
        sh("kvfence audit http://127.0.0.1:8000 --salted"),
        sh("kvfence gate node.invalid"),
        sh("kvfence watch http://ours.invalid --listen 127.0.0.1:9464"),
        sh("kvfence sim --host node.invalid"),
        sh("test a = a && kvfence sim"),
        sh("export URL=https://other.invalid/v1"),
        sh("curl http://ours.invalid@other.invalid"),
        sh("curl http://ours.invalid other.invalid"),
        sh("export A=$(wget other.invalid)"),
        sh("kill 12345"),
        sh("make no-such-target"),
        sh("kvfence gateway --config default-upstream.toml"),
        "```python\nurl = 'http://other.invalid'\n```",
        "```bash\ntest a = a\n```",
    ],
)
def test_what_could_reach_a_stranger_is_not_run(shell, monkeypatch, page):
    shell.urls["http://ours.invalid"] = "http://ours.invalid"
    settings = 'listen = "127.0.0.1:8080"\n[[upstream]]\nurl = "http://127.0.0.1:30000"'
    (shell.folder / "default-upstream.toml").write_text(settings)
    # So that nothing is sent even if a refusal is lost.
    monkeypatch.setattr(shell, "_send", lambda line, _: pytest.fail(f"it ran {line}"))
    with pytest.raises(RefusedError):
        follow(shell, page)


def test_a_server_takes_a_free_port_and_is_stopped(tmp_path):
    with closing(Shell(tmp_path)) as shell:
        follow(shell, sh("kvfence sim &", "curl --fail http://127.0.0.1:8000/v1/models"))
        assert shell.urls["http://127.0.0.1:8000"] != "http://127.0.0.1:8000"
        pid = int(shell.run("cat - <<< $!")[1])
    with pytest.raises(ProcessLookupError):
        os.kill(pid, 0)
