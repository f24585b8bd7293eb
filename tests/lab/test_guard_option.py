import pytest

from lab import cli, plugins
from lab.supervisor import Supervisor


@pytest.fixture
def variables(stand_in, tmp_path, monkeypatch):
    def run(*options):
        seen = {}

        def spy(folder, env):
            seen.update(env)
            return Supervisor(folder, env)

        monkeypatch.setattr("lab.vllm.layouts.Supervisor", spy)
        argv = ["run", "vllm", "0.33.0", "single", *options, f"--logs={tmp_path}", "--", "true"]
        assert cli.main(argv) == 0
        return seen

    return run


def test_the_guard_is_loaded_beside_the_callers_variables(variables):
    seen = variables("--guard=observe", "--env=KVFENCE_GUARD_WIPE=1", "--env=PYTHONPATH=mine")
    assert (seen["KVFENCE_GUARD"], seen["KVFENCE_GUARD_WIPE"]) == ("observe", "1")
    assert seen["KVFENCE_GUARD_KEY"] == plugins.KEY
    assert seen["PYTHONPATH"] == plugins.environment("observe")["PYTHONPATH"] + ":mine"


def test_there_is_no_guard_by_default(variables):
    assert "KVFENCE_GUARD" not in variables()


@pytest.mark.parametrize(
    "line", ["llamacpp single --guard=enforce", "vllm 0.33.0 single --guard=1"]
)
def test_a_guard_that_cannot_be_had_is_refused(line, capsys):
    with pytest.raises(SystemExit):
        cli.main(["run", *line.split(), "--", "true"])
    assert "--guard" in capsys.readouterr().err
