"""Live nodes and the gate, against loopback servers that replay captured replies."""

import json
import socket
from collections.abc import Iterator
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread

import pytest
import typer
from typer.testing import CliRunner

from kvfence.check.facts import Program, Role
from kvfence.check.run import CheckOptions, run_check
from kvfence.check.sources.live import PATHS, read_urls
from kvfence.cli.gate import gate
from kvfence.errors import InputError
from tests.check.captures import capture

POOL = "pool-below-context"


def models(owner, **more):
    return json.dumps({"object": "list", "data": [{"id": "m", "owned_by": owner, **more}]})


def sglang(role):
    return {
        "/server_info": capture(f"sglang-0.5.23/{role}-server_info.json"),
        "/metrics": capture(f"sglang-0.5.23/{role}-metrics.txt"),
        "/v1/models": models("sglang", max_model_len=2048),
    }


VLLM = {
    "/version": '{"version":"0.33.0"}',
    "/metrics": capture("vllm-0.33.0/single-metrics.txt"),
    "/v1/models": models("vllm", max_model_len=4096),
}
# smg passes this route on to one of its workers.
SMG = {"/get_server_info": sglang("decode")["/server_info"], "/v1/models": models("self_hosted")}


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        server = self.server
        server.seen.append(self.path)
        reply = server.routes.get(self.path, 404)
        if len(server.seen) <= server.starting:
            reply = 503
        elif self.path != "/metrics" and server.key not in (None, self.headers["Authorization"]):
            reply = 401
        self.send_response(reply if isinstance(reply, int) else 200)
        self.send_header("Location", "/elsewhere")
        self.end_headers()
        self.wfile.write(str(reply).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def serve() -> Iterator:
    servers = []

    def start(routes, key=None, starting=0):
        server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        server.socket.listen(32)
        server.routes, server.seen, server.starting = routes, [], starting
        server.key, server.url = key and f"Bearer {key}", f"http://127.0.0.1:{server.server_port}"
        Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        servers.append(server)
        return server

    yield start
    for server in servers:
        server.shutdown()
        server.server_close()


@pytest.fixture
def own_socket():
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield held, f"http://127.0.0.1:{held.getsockname()[1]}"


def open_routes(reading):
    return {fact.value for node in reading.nodes for fact in node.open_routes}


def run_gate(url, *flags):
    app = typer.Typer()
    app.command()(gate)
    result = CliRunner().invoke(app, [url, "--wait", "0", *flags])
    assert len(result.output.splitlines()) == 1, result.exception
    return result.exit_code


@pytest.mark.parametrize("end", ["", "/v1/", "/v1/models", "/metrics", "/server_info"])
def test_a_view_for_each_reply(serve, own_socket, monkeypatch, end):
    monkeypatch.setenv("http_proxy", own_socket[1])
    server = serve(sglang("prefill"))
    reading = read_urls([server.url + end, server.url], None, 5)
    assert [(n.name, n.url) for n in reading.nodes] == [(server.url[7:], server.url)] * 3
    assert (open_routes(reading), reading.unread) == (set(server.routes), [])
    assert sorted(server.seen) == sorted(PATHS)


def test_key(serve):
    url = serve(sglang("prefill"), key="hush").url
    reading = read_urls([url], "hush", 5)
    assert (len(reading.nodes), reading.unread, reading.secrets) == (3, [], {"hush"})
    assert open_routes(reading) == {"/metrics"}
    for key in (None, "wrong"):
        (item,) = read_urls([url], key, 5).unread
        assert "--key-env" in item.remedy


@pytest.mark.parametrize(
    "routes",
    [SMG, {**SMG, "/v1/models": 404}, {"/get_server_info": '{"router_manager":true}'}],
    ids=range(3),
)
def test_router_is_not_taken_for_its_worker(serve, routes):
    reading = read_urls([serve(routes).url], None, 5)
    assert {(n.role.value, n.pool_tokens) for n in reading.nodes} == {(Role.ROUTER, None)}


@pytest.mark.parametrize(
    ("owner", "program"), [("local", Program.SGLANG_ROUTER), ("self_hosted", Program.SMG)]
)
def test_router_is_named_by_its_model_list(serve, owner, program):
    (node,) = read_urls([serve({"/v1/models": models(owner)}).url], None, 5).nodes
    assert node.program is program


def test_early_sglang_is_not_taken_for_a_router(serve):
    old = {"/get_server_info": '{"max_total_num_tokens":9,"version":"0.5.2"}'}
    (node,) = read_urls([serve(old).url], None, 5).nodes
    assert (node.program, node.pool_tokens.value) == (Program.SGLANG, 9)


@pytest.mark.parametrize("reply", [302, 500, 404, "<html>", "x" * 17 * 2**20], ids=range(5))
def test_anything_else_is_unread(serve, reply):
    server = serve({"/server_info": reply})
    reading = read_urls([server.url], None, 5)
    assert (reading.nodes, len(reading.unread)) == ([], 1)
    assert "/elsewhere" not in server.seen


def test_unreachable_or_silent(own_socket):
    held, url = own_socket
    with pytest.raises(InputError, match="no connection"):
        read_urls([url], None, 5)
    assert run_gate(url) == 2
    held.listen(32)
    with pytest.raises(InputError, match="no reply within"):
        read_urls([url], None, 0.1)


@pytest.mark.parametrize(
    ("routes", "flags", "status"),
    [
        (sglang("prefill"), (), 1),
        (sglang("prefill"), ("--context-length", "100"), 1),
        (sglang("decode"), (), 0),
        (sglang("decode"), ("--context-length", "4096"), 1),
        (VLLM, (), 0),
        (VLLM, ("--context-length", "30000"), 1),
        ({**VLLM, "/metrics": 404}, (), 3),
        ({**VLLM, "/v1/models": 401}, ("--context-length", "100"), 3),
        (SMG, (), 3),
        ({}, (), 3),
        (dict.fromkeys(PATHS, 503), (), 2),
    ],
)
def test_gate(serve, routes, flags, status):
    assert run_gate(serve(routes).url, *flags) == status


def paged(role, pool, context, page):
    info = json.loads(sglang(role)["/server_info"])
    info |= {"max_total_num_tokens": pool, "max_req_input_len": min(pool, context) - 6}
    info |= {"context_length": context, "page_size": page, "internal_states": []}
    return {"/server_info": json.dumps(info), "/v1/models": models("sglang", max_model_len=context)}


@pytest.mark.parametrize(
    ("node", "status", "verdict"),
    [
        (("prefill", 1024, 1024, 64), 1, "fail"),
        (("prefill", 1024, 904, 64), 1, "fail"),  # accepts 897 tokens
        (("prefill", 1024, 903, 64), 0, "pass"),
        (("prefill", 1152, 1024, 64), 0, "pass"),
        (("prefill", 1024, 1024, 1), 0, "pass"),
        (("decode", 1024, 1024, 64), 0, "pass"),
        (("prefill", 1024, 1024, None), 3, "inconclusive"),
        (("prefill", 2048, 1024, None), 0, "pass"),
    ],
)
def test_gate_and_check_agree_on_the_spare_page(serve, node, status, verdict):
    url = serve(paged(*node)).url
    found = [f.verdict for f in run_check(CheckOptions([url])).findings if f.id == POOL]
    assert (run_gate(url), found) == (status, [verdict])


def test_the_simulator_needs_no_spare_page(serve):
    info = {"disaggregation_mode": "both", "context_length": 1024, "max_req_input_len": 1018}
    assert run_gate(serve({"/server_info": json.dumps(info)}).url) == 0


@pytest.mark.parametrize(("asked", "status"), [("1024", 0), ("2048", 1)])
def test_gate_fails_a_prefill_whose_own_context_is_below_decodes(serve, asked, status):
    url = serve(paged("prefill", 8192, 1024, 1)).url
    assert run_gate(url, "--context-length", asked) == status


def test_gate_waits(serve, monkeypatch):
    monkeypatch.setattr("kvfence.check.gate.PAUSE_SECONDS", 0)
    assert run_gate(serve(sglang("decode"), starting=2 * len(PATHS)).url, "--wait", "30") == 0
