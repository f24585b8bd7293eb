"""The page that starts a real engine in the lab, typed into the shells that it opens."""

import os
import subprocess
import sysconfig

import pytest

from tests.docs.pages import ROOT, blocks, commands

pytestmark = pytest.mark.engine


def shells():
    """Each command that opens a shell, and those that are typed into it."""
    page = (ROOT / "docs/recipes" / "lab.md").read_text(encoding="utf-8")
    typed = (command for block in blocks(page) for command in commands(*block))
    for opening in typed:
        yield opening, list(iter(lambda: next(typed), ("exit", 0)))


@pytest.mark.parametrize(("opening", "typed"), [*shells()], ids=["leaking", "protected"])
def test_each_command_exits_as_the_page_says(opening, typed, tmp_path):
    # The page's port is free: the lab's network holds only what a test has started.
    statuses = tmp_path / "statuses"
    script = "".join(f"{command.line}\necho $? >> {statuses}\n" for command in typed)
    path = os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]])
    env = {**os.environ, "PATH": path, "TMPDIR": str(tmp_path)}
    subprocess.run(
        ["bash", "-c", opening.line], input=script, text=True, cwd=ROOT, env=env, timeout=1200
    )
    assert [*map(int, statuses.read_text().split())] == [command.status for command in typed]
