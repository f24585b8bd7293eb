import hashlib
import re
import stat
from pathlib import Path

import msgspec
import pytest

from kvfence.errors import InputError
from kvfence.gateway import config, settings
from kvfence.gateway.init import init
from kvfence.gateway.tenants import Tenants
from tests.gateway.admission.examples import write_tokenizer
from tests.gateway.certificates import certify

SECRET = "hunter2-hunter2-hunter2"
HASH = hashlib.sha256(b"key").hexdigest()
TOP = 'secret_env = "KVFENCE_SECRET"\n'
UP = '[[upstream]]\nurl = "http://127.0.0.1:30000"\n'
ACME = f'[[tenant]]\nid = "acme"\nkey_sha256 = ["{HASH}"]\n'
GOOD = TOP + UP + ACME
MARKED_SCORES = 'isolation = "marker"\nunproven_routes = ["score"]\n'
JWT = '[jwt]\nissuer = "i"\naudience = "a"\n'
MANUAL = (Path(__file__).parents[2] / "docs/reference/gateway-settings.md").read_text()


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.setenv("KVFENCE_SECRET", SECRET)
    monkeypatch.setenv("SHORT", "hunter2")
    (tmp_path / "junk").write_text("hunter2\nhunter2")

    def load(document):
        (tmp_path / "g.toml").write_text(document)
        return config.load(tmp_path / "g.toml")

    return load


def test_the_manuals_smallest_configuration_loads(load):
    loaded = load(re.sub("<.*>", HASH, MANUAL.split("```toml")[1].split("```")[0]))
    assert (loaded.listen, loaded.secret) == (("127.0.0.1", 8080), SECRET.encode())
    assert loaded.upstream_keys == {"127.0.0.1:30000": None}
    assert "hunter2" not in repr(loaded)


MISTAKES = [
    (TOP + ACME, "no [[upstream]]"),
    (TOP + UP, "nobody can authenticate"),
    (TOP + UP + '[[tenant]]\nid = "a"', "nobody can authenticate"),
    (TOP + UP + JWT + 'jwks_url = "https://127.0.0.1/k"', "nobody can authenticate"),
    (UP + ACME, "set secret_env or secret_file"),
    ('secret_file = "junk"\n' + GOOD, "only one of secret_env and secret_file"),
    ('previous_secret_env = "SHORT"\n' + GOOD, "previous_secret_env: the secret is under 16"),
    ('secret_file = "junk"\n' + UP + ACME, "secret_file: the file must be one line"),
    (f'secret_file = "{SECRET}"\n' + UP + ACME, "secret_file: cannot read"),
    (f'secret_env = "{SECRET}"\n' + UP + ACME, "secret_env: no such"),
    (GOOD.replace(HASH, "sk-hunter2"), "key_sha256[0]: it is not 64 hex"),
    (GOOD.replace(HASH, HASH + "0"), "key_sha256[0]: it is not 64 hex"),
    (GOOD.replace(HASH, f"{HASH} {HASH}"), "key_sha256[0]: it is not 64 hex"),
    (GOOD.replace(HASH, hashlib.sha256(b"").hexdigest()), "empty key"),
    (GOOD.replace(HASH, hashlib.sha256(b"\n").hexdigest()), "empty key"),
    (GOOD + f'[[tenant]]\nid = "b"\nkey = [{{sha256 = "{HASH.upper()}"}}]', "already has this key"),
    (GOOD + '[[tenant]]\nid = "acme"', "tenant[1].id: two tenants"),
    (GOOD + '[[tenant]]\nid = "acme "', "tenant[1].id"),
    (GOOD + (UP + 'name = "a"\n') * 2, "two upstreams"),
    (GOOD + 'class = "pii"', "tenant[0].class: 'pii' is not one of"),
    (GOOD + 'class = "dedicated"', "no upstream has 'acme'"),
    (GOOD + f'key = [{{sha256 = "{"1" * 64}", class = "dedicated"}}]', "key.class: no upstream"),
    (GOOD + UP + 'dedicated_to = ["b"]', "dedicated_to: there is no tenant"),
    ('classes = {refuse = "shared"}\n' + GOOD, "built in"),
    ('classes = {"a,b" = "shared"}\n' + GOOD, "may hold only"),
    (GOOD.replace("//", "//me:hunter2@"), "url: a URL must not hold credentials"),
    (GOOD + UP + 'nodes = ["http://hunter2@127.0.0.1"]', "nodes[0]: a URL must not hold"),
    (GOOD.replace("30000", "1?key=hunter2"), "query"),
    (GOOD.replace("http://", ""), "url: write an http"),
    (GOOD.replace("30000", "99999"), "url: write an http"),
    (GOOD + UP + 'nodes = ["http://prefill..test"]', "nodes[0]: write an http"),
    (GOOD + UP + 'isolation = "marker"\nverify_salt = false', "upstream[1].verify_salt"),
    (GOOD + UP + MARKED_SCORES, "upstream[1].unproven_routes"),
    (GOOD + UP + "routes = []", "routes"),
    (GOOD + UP + 'ca_file = "junk"', "ca_file"),
    (GOOD + UP + 'key_env = "NOT_SET"', "key_env"),
    *[
        (f'listen = "{bad}"\n' + GOOD, "listen: write")
        for bad in ("8080", ":80", "::1:80", "[x]:80", "a:65536", "1.2.3.999:80", "http://a:1")
    ],
    ('metrics_listen = "127.0.0.1:8080"\n' + GOOD, "metrics_listen"),
    (GOOD + '[tls]\ncert_file = "junk"\nkey_file = "no"', "tls.key_file: cannot read"),
    (GOOD + '[tls]\ncert_file = "junk"\nkey_file = "junk"', "not a PEM certificate"),
    (GOOD + '[tls]\ncert_file = "\\u0000"\nkey_file = "junk"', "not a path"),
    (GOOD + JWT + 'jwks_url = "http://[::1]@"', "write an http or https URL"),
    (GOOD + JWT, "exactly one of jwt.jwks_url"),
    (GOOD + JWT + 'jwks_url = "http://issuer.invalid/k"', "use https"),
    (GOOD + JWT + 'jwks_file = "junk"', "jwt.jwks_file: it is not a JSON key set"),
    (GOOD + '[trusted_proxy]\naddresses = ["::ffff:0:0/96"]', "anyone be any tenant"),
    (GOOD + '[trusted_proxy]\naddresses = ["10.0.0.5/8"]', "host bits"),
    (GOOD + '[trusted_proxy]\naddresses = ["::1"]\nuser_header = "X-Api-Key"', "carries keys"),
    ("listn = 1\n" + GOOD, "listn"),
]


@pytest.mark.parametrize(("document", "message"), MISTAKES, ids=[m for _, m in MISTAKES])
def test_a_mistake_is_named_and_shows_no_secret(load, document, message):
    with pytest.raises(InputError, match=re.escape(message)) as caught:
        load(document)
    assert "hunter2" not in str(caught.value)


@pytest.mark.parametrize(
    "form", ["{}", "{}  -", " {} *key.txt", "SHA2-256(stdin)= {}", "sha256:{}"]
)
def test_hashes_are_read_as_tools_print_them(load, form):
    loaded = load(GOOD.replace(HASH, form.format(HASH.upper())))
    assert Tenants(loaded).authenticate({"x-api-key": "key"}, "").tenant == "acme"


def test_addresses_names_and_files_are_resolved(load, tmp_path):
    (tmp_path / "old").write_text("0123456789abcdef\r\n", encoding="utf-16")
    top = 'listen = "[::1]:0"\nmetrics_listen = "[::1]:0"\nprevious_secret_file = "old"\n'
    loaded = load(top + GOOD + UP + UP + 'name = "127.0.0.1:30000#2"\ntokenizer = "t"')
    assert loaded.listen == loaded.metrics_listen == ("::1", 0)
    assert loaded.previous_secret == b"0123456789abcdef"
    assert [name[15:] for name in loaded.upstream_keys] == ["", "#3", "#2"]
    assert loaded.settings.upstream[2].tokenizer == str(tmp_path / "t")


def test_tls_loads_and_never_asks_for_a_passphrase(load, tmp_path):
    certify(tmp_path / "c")
    (tmp_path / "k").write_bytes((tmp_path / "c").read_bytes())
    document = GOOD + '[tls]\ncert_file = "c"\nkey_file = "k"'
    assert load(document).ssl is not None
    certify(tmp_path / "k", b"passphrase")
    with pytest.raises(InputError, match="encrypted"):
        load(document)


def test_a_list_of_tenants_may_pass_a_mebibyte(load):
    many = "".join(f'[[tenant]]\nid = "t{n}"\nkey_sha256 = ["{n:064x}"]\n' for n in range(12_000))
    assert len(many) > 2**20
    assert len(load(GOOD + many).settings.tenant) == 12_001


def test_the_manual_has_every_setting_with_its_default():
    sections = {
        "Top level": settings.ConfigFile,
        "`[[upstream]]`": settings.Upstream,
        "`[[upstream.model]]`": settings.Model,
        "`[[tenant]]`": settings.Tenant,
        "`[[tenant.key]]`": settings.Key,
        "`[jwt]`": settings.Jwt,
        "`[trusted_proxy]`": settings.TrustedProxy,
        "`[tls]`": settings.Tls,
        "`[limits]`": settings.Limits,
    }
    tables = {title.strip("`[]").split(".")[-1] for title in sections}

    def default(field):
        if field.required:
            return "required"
        if field.default in (None, (), msgspec.NODEFAULT):
            return "none"
        return (
            "all" if field.name == "routes" else f"`{msgspec.json.encode(field.default).decode()}`"
        )

    for title, struct in sections.items():
        page = MANUAL.split(f"\n## {title}\n")[1].split("\n## ")[0]
        fields = [f for f in msgspec.structs.fields(struct) if f.name not in tables]
        listed = dict(re.findall(r"^\| `(\w+)` \| (.+?) \|", page, re.M))
        assert listed == {field.encode_name: default(field) for field in fields}


def test_init_writes_a_working_configuration_without_the_keys(tmp_path):
    path, names = tmp_path / "it's.toml", ["acme", 'q"\\ {x} é😀']
    keys = init(path, "http://127.0.0.1:1/v1", names, 505, ["http://127.0.0.1:2"])
    loaded = config.load(path)
    tenants = Tenants(loaded)
    assert [tenants.authenticate({"x-api-key": k}, "").tenant for k in keys.values()] == names
    upstream = loaded.settings.upstream[0]
    assert (upstream.max_input_tokens, upstream.nodes) == (505, ("http://127.0.0.1:2",))
    assert stat.S_IMODE(path.with_suffix(".secret").stat().st_mode) == 0o600
    assert not any(key in file.read_text() for key in keys.values() for file in tmp_path.iterdir())


@pytest.mark.parametrize("existing", ["g.toml", "g.secret"])
def test_init_overwrites_nothing(tmp_path, existing):
    (tmp_path / existing).write_text("mine")
    with pytest.raises(InputError, match="exists"):
        init(tmp_path / "g.toml", "http://127.0.0.1:1", ["a"], None, ())
    assert {file.name: file.read_text() for file in tmp_path.iterdir()} == {existing: "mine"}


@pytest.mark.parametrize(("names", "limit"), [([], 1), (["a", "a"], 1), (["a\n"], 1), (["a"], 0)])
def test_init_leaves_nothing_after_a_mistake(tmp_path, names, limit):
    with pytest.raises(InputError):
        init(tmp_path / "g.toml", "http://127.0.0.1:1", names, limit, ())
    assert not list(tmp_path.iterdir())


def test_init_takes_only_a_known_salt_header(tmp_path):
    path = tmp_path / "g.toml"
    with pytest.raises(InputError, match="--salt-header must be"):
        init(path, "http://127.0.0.1:1", ["a"], salt_header="authorization")
    init(path, "http://127.0.0.1:1", ["a"], salt_header="x-tenant-id")
    assert config.load(path).settings.upstream[0].salt_header == "x-tenant-id"


def test_init_finds_the_tokenizer_from_where_it_is_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    path, folder = tmp_path / "etc/g.toml", Path("model")
    path.parent.mkdir()
    folder.mkdir()
    with pytest.raises(InputError, match=r"tokenizer\.json"):
        init(path, "http://127.0.0.1:1", ["a"], tokenizer=folder)
    assert not list(path.parent.iterdir())
    write_tokenizer(folder, "{{ messages }}")
    init(path, "http://127.0.0.1:1", ["a"], tokenizer=folder)
    assert config.load(path).settings.upstream[0].tokenizer == str(tmp_path / "model")


def test_one_tenants_own_upstream_may_score_with_no_marker(load):
    config = load(GOOD + UP + MARKED_SCORES + 'dedicated_to = ["acme"]')
    assert config.settings.upstream[1].unproven_routes == ("score",)
