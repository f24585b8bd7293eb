from pathlib import Path

import pytest

from kvfence.audit.accounts import load_accounts
from kvfence.cli.target import Target
from kvfence.errors import InputError
from kvfence.wire.account import Account
from kvfence.wire.endpoint import Endpoint

SECRET = "sk-alpha-0123456789"
# The stored format is a promise: add a file for a new version, and never change this one.
CONFIG = (Path(__file__).parents[1] / "fixtures/formats/accounts-1.toml").read_text("utf-8")


@pytest.fixture(autouse=True)
def keys(monkeypatch):
    monkeypatch.setenv("KEY_A", f" {SECRET}\r\n")
    monkeypatch.setenv("KEY_B", "lowercase")
    monkeypatch.setenv("TWO_LINES", f"{SECRET}\nmore")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_version_1_opens_as_any_editor_saves_it(tmp_path, encoding, newline):
    (tmp_path / "a.toml").write_text(CONFIG, encoding, newline=newline)
    accounts = load_accounts(config=tmp_path / "a.toml")
    own_url = Endpoint.parse("http://127.0.0.1:8000/b/v1")
    assert accounts == (
        Account("acme", SECRET, {"X-Team": "red"}),
        Account("B", None, {"X-Api-Key": "lowercase"}, {"user": "zoë"}, own_url),
    )
    assert SECRET not in repr(accounts)


@pytest.mark.parametrize("variables", [[], ["KEY_A"], ["KEY_A", "KEY_B"]])
def test_salted_gives_two_accounts_fresh_salts(variables):
    accounts = [*load_accounts(variables, salted=True), *load_accounts(variables, salted=True)]
    assert len({account.body["cache_salt"] for account in accounts}) == 4


@pytest.mark.parametrize(
    ("text", "says"),
    [
        ("", r"no \[\[account\]\]"),
        ("version = 2", "version = 1"),
        ("version = '1'", "Expected `int`"),
        ("[[account]\n", "line 1"),
        ("[[account]]\nname =\u00a0'a'", "Line 2 has a no-break space"),
        ("[[account]]\nname = \u201ca\u201d", "Line 2 has a left double quotation mark"),
        ("[account]\nname = 'a'", r"Each \[\[account\]\]"),
        (f"[[account]]\nkey = '{SECRET}'", "key_env"),
        (f"[[account]]\nkey_env = '{SECRET}'", "not the key itself"),
        ("[[account]]\nkey_env = 'TWO_LINES'", "one line"),
        ("[[account]]\nkey_env = 'KVFENCE_UNSET'", "KVFENCE_UNSET is not set"),
        ("[[account]]\nheaders = { 'a b' = 'c' }", "HTTP does not allow"),
        (f'[[account]]\nheaders = {{ a = "{SECRET}\\r\\nb: c" }}', "one line"),
        ("[[account]]\nheaders = { Content-Length = '1' }", "choose itself"),
        ("[[account]]\nbody = { max_completion_tokens = 9999 }", "choose itself"),
        ("[[account]]\n[[account]]\nname = 'A'", "named A"),
        (
            "[[account]]\nkey_env = 'KEY_A'\n"
            f"[[account]]\nheaders.Authorization = 'Bearer {SECRET}'",
            "one account",
        ),
        ("[[account]]\n" * 27, "at most 26"),
        pytest.param("a = " + "[" * 5000, "nested", id="deep"),
    ],
)
def test_a_bad_file_is_explained(tmp_path, text, says):
    (tmp_path / "a.toml").write_text(text)
    with pytest.raises(InputError, match=says) as error:
        load_accounts(config=tmp_path / "a.toml")
    assert SECRET not in str(error.value)


@pytest.mark.parametrize("key", [SECRET, "lowercase", "A1B2C3D4E5F60718293A"])
def test_a_key_given_in_place_of_its_variable_is_not_printed(key):
    with pytest.raises(InputError, match="not the key itself") as error:
        load_accounts([key])
    assert key not in str(error.value)


def test_two_sources_are_refused(tmp_path):
    with pytest.raises(InputError, match="not both"):
        load_accounts(["KEY_A"], config=tmp_path / "a.toml")


def test_an_account_may_have_its_own_url(tmp_path):
    config = tmp_path / "accounts.toml"
    config.write_text('[[account]]\n[[account]]\nurl = "http://127.0.0.1/b/v1?key=hunter22"')
    one, other = load_accounts(config=config)
    assert (one.endpoint, other.endpoint.url("/v1/models").path) == (None, "/b/v1/models")
    assert "hunter22" in other.secrets
    config.write_text('[[account]]\nurl = "/b/v1"')
    with pytest.raises(InputError, match="account A: the URL"):
        load_accounts(config=config)


def test_accounts_may_differ_by_model_alone(tmp_path):
    path = tmp_path / "accounts.toml"
    path.write_text('[[account]]\nmodel = "one"\n[[account]]\nmodel = "two"\n')
    assert [account.model for account in load_accounts(config=path)] == ["one", "two"]


def test_model_is_given_once_or_for_each_account():
    def options(*models):
        return Target("http://127.0.0.1:1", model=list(models), salted=True).options()

    assert options("one").model == "one"
    assert [account.model for account in options("one", "two").accounts] == ["one", "two"]
    with pytest.raises(InputError, match="once for each of the 2 accounts"):
        options("one", "two", "three")
