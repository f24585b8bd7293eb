"""What the tests of deploy/ share."""

import shutil
import subprocess
from pathlib import Path

import pytest
import typer
import yaml

from kvfence.cli import app

ROOT = Path(__file__).parents[2]
DEPLOY = ROOT / "deploy"


def needs(tool):
    reason = f"{tool} is not on PATH: `make test-deploy` installs it"
    return pytest.mark.skipif(not shutil.which(tool), reason=reason)


def run(*words, **options):
    return subprocess.run(words, capture_output=True, text=True, check=False, **options)


def succeed(*words, **options):
    done = run(*words, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def read_yaml(path):
    return yaml.safe_load(path.read_text())


def parse(words):
    """The parameters that kvfence reads from a command line, without running it."""
    name, *rest = words
    return typer.main.get_command(app).commands[name].make_context(name, rest).params
