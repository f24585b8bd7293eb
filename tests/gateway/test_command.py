"""`kvfence gateway` as a process: init, signals, workers and TLS."""

import json
import signal
import socket
import urllib.request

import pytest

from kvfence.sim.api.base import MODEL_NAME
from tests.cli.conftest import kvfence, serve  # noqa: F401
from tests.gateway.certificates import certify
from tests.gateway.rig import COMPLETIONS, KEYS, SECRET, UNPROVEN, configuration
from tests.gateway.running import call, gateway_process, wait_for

BODY = {"model": MODEL_NAME, "prompt": "Hello there.", "max_tokens": 2}
LIMITED = f"{UNPROVEN}\nmax_input_tokens = 400"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "kvfence.toml"


def test_init_writes_a_configuration_that_works(kvfence, serve, path):  # noqa: F811
    url = serve(keys={}, context_length=2048, routes={"completions"})
    flags = "--config", path, "--upstream", url, "--tenant=acme", "--max-input-tokens=1500"
    name, key = kvfence("gateway", "init", *flags).out.split()
    assert (name, key in path.read_text()) == ("acme", False)
    assert kvfence("gateway", "init", *flags).status == 2
    path.write_text(path.read_text().replace(":8080", ":0"))
    with gateway_process(path) as (_, url):
        assert [call(url + COMPLETIONS, BODY, k)[0] for k in (key, key[:-1])] == [200, 401]


def test_init_takes_a_header_in_any_case(kvfence, path):  # noqa: F811
    assert kvfence("gateway", "init", "--config", path, "--salt-header=X-Tenant-ID").status == 0
    assert '\nsalt_header = "x-tenant-id"' in path.read_text()


@pytest.mark.parametrize(
    ("flag", "value", "said"),
    [
        ("--salt-header", "x-team", "x-request-id-kvfence or x-tenant-id, not 'x-team'"),
        ("--salt-header", "", "x-request-id-kvfence or x-tenant-id, not ''"),
        ("--tokenizer", "./nope", "--tokenizer nope: "),
    ],
)
def test_init_names_a_wrong_flag(kvfence, path, flag, value, said):  # noqa: F811
    result = kvfence("gateway", "init", "--config", path, flag, value)
    assert (result.status, said in result.err, path.name in result.err) == (2, True, False)
    assert not list(path.parent.glob("kvfence.*"))


@pytest.mark.parametrize("workers", [1, 2])
def test_sighup_reloads_and_sigterm_lets_a_stream_end(serve, path, workers):  # noqa: F811
    upstream = serve(keys={}, decode_seconds_per_token=0.01)
    text = configuration({upstream: LIMITED}, f"workers = {workers}")
    path.write_text(text)
    with gateway_process(path) as (process, url):
        log = path.with_suffix(".log")
        wait_for(lambda: log.read_text().count('"ready":true') == workers)
        path.write_text(text[: text.rindex("[[tenant]]")])
        process.send_signal(signal.SIGHUP)
        wait_for(lambda: log.read_text().count('"reloaded"') == workers)
        assert call(url + COMPLETIONS, BODY, KEYS["globex"])[0] == 401
        body = json.dumps(BODY | {"stream": True, "max_tokens": 50}).encode()
        request = urllib.request.Request(url + COMPLETIONS, body, {"x-api-key": KEYS["acme"]})
        with urllib.request.urlopen(request, timeout=30) as stream:
            process.terminate()
            assert stream.read().endswith(b"[DONE]\n\n")
        assert (process.wait(30), process.stderr.read()) == (0, "")


def test_a_reload_renews_the_certificate(serve, path):  # noqa: F811
    pem = path.parent / "tls.pem"
    tls = 'tls = {cert_file = "tls.pem", key_file = "tls.pem"}'
    path.write_text(configuration({serve(keys={}): LIMITED}, tls))
    with gateway_process(path, context=certify(pem)) as (process, url):
        renewed = certify(pem)
        process.send_signal(signal.SIGHUP)
        wait_for(lambda: '"reloaded"' in path.with_suffix(".log").read_text())
        assert call(url + COMPLETIONS, BODY, context=renewed)[0] == 200


def test_a_busy_port_or_no_file_is_a_message(kvfence, path, monkeypatch):  # noqa: F811
    assert "cannot read" in kvfence("gateway", "--config", path).err
    monkeypatch.setenv("KVFENCE_SECRET", SECRET)
    with socket.create_server(("127.0.0.1", 0)) as busy:
        address = f"127.0.0.1:{busy.getsockname()[1]}"
        path.write_text(configuration({f"http://{address}": ""}).replace("127.0.0.1:0", address))
        result = kvfence("gateway", "--config", path)
    assert (result.status, "in use" in result.err) == (2, True)


@pytest.mark.parametrize(
    ("lines", "status", "said"),
    [
        ("", 0, "is valid: 1 upstream, 2 tenants, 2 keys"),
        (UNPROVEN, 0, "warning: upstream[0].verify_salt"),
        ('models = ["small"]', 0, "no upstream serves 'large'"),
        ("modles = []", 2, "modles"),
        ('key_env = "KVFENCE_UNSET"', 2, "KVFENCE_UNSET"),
        ('tokenizer = "absent"', 2, "upstream[0]: the `tokenizer` folder"),
    ],
)
def test_validate(kvfence, path, monkeypatch, lines, status, said):  # noqa: F811
    monkeypatch.setenv("KVFENCE_SECRET", SECRET)
    path.write_text(configuration({"http://127.0.0.1:1": lines}, tenant='models = ["large"]'))
    result = kvfence("gateway", "validate", "--config", path)
    assert (result.status, said in result.out + result.err) == (status, True)
