"""What a log says of its node."""

import io

import pytest

from kvfence.check.facts import EventKind, Node, Position, Program, Reading, Role, Unresolved
from kvfence.check.sources.log import node_log, read_log
from kvfence.errors import InputError
from tests.check.captures import capture

T = "[2026-01-02 03:04:05] "
V = "(APIServer pid=1) INFO 01-02 03:04:05 [a.py:1] "
START = "server_args={'model_path': 'm', 'disaggregation_mode': 'prefill'}"
POOL = "max_total_num_tokens={}, chunked_prefill_size=1, context_len=2048, available_gpu_mem=1 GB"
REJECT = (
    "Input length (600 tokens) exceeds the maximum allowed length (506 tokens). "
    "Use a shorter input or enable --allow-auto-truncate., self.rid={!r}"
)
TRUNCATE = (
    "Request length is longer than the KV cache pool size or the max context length. Truncated. "
    "len(req.origin_input_ids)={}, max_req_input_len=506."
)
OVER = "Request {} exceeds the maximum number of tokens: 600 > 512"


def read(text: str) -> Reading:
    return read_log("logs/node.log.gz", io.BytesIO(text.encode()))


def only(text: str) -> Node:
    (node,) = read(text).nodes
    return node


def log(*messages: str, prefix: str = T) -> str:
    return "".join(f"{prefix}{message}\n" for message in messages)


def shown(at: Position) -> str:
    return at.text[at.start : at.end]


def test_real_prefill_log():
    text = capture("sglang-0.5.19/prefill.log")
    node = only(text)
    assert (node.name, node.program, node.role.value) == ("node", Program.SGLANG, Role.PREFILL)
    assert (node.pool_tokens.value, node.pool_tokens.at.line) == (512, 60)
    assert (node.context_length.value, node.device.value, node.all_flags) == (2048, "cpu", True)
    assert shown(node.flags["tp_size"].at) == "'tp_size': 1"
    assert (node.started, node.last_seen) == ("2026-12-25 03:55:27", "2026-12-25 04:05:39")
    expected = [
        (number, line.split("'")[1])
        for number, line in enumerate(text.split("\n"), 1)
        if "self.rid=" in line
    ]
    assert len(expected) == 63
    assert [(event.at.line, event.request_id) for event in node.events] == expected


def test_real_vllm_log():
    node = only(capture("vllm-0.33.0/single.log"))
    facts = (node.version, node.role, node.pool_tokens, node.context_length, node.device)
    assert [fact.value for fact in facts] == ["0.33.0", Role.SINGLE, 23296, 4096, "cpu"]
    assert node.all_flags
    assert (node.earlier_runs, node.env, node.events) == ([], {}, [])


def test_vllm_role_dev_mode_and_restart():
    args = "non-default args: {'kv_transfer_config': KVTransferConfig(kv_role='kv_%s')}"
    dev = "SECURITY WARNING: Development endpoints are enabled! This should NOT be used"
    node = only(log(args % "both", args % "producer", dev, prefix=V))
    assert (node.role.value, node.env["VLLM_SERVER_DEV_MODE"].value) == (Role.PREFILL, "1")
    assert [run.role for run in node.earlier_runs] == [None]


def test_old_style_arguments():
    node = only(
        log(
            "server_args=ServerArgs(model_path='a, b=\\'c)', mode=<Mode.X: 'x'>, sizes=[1, 2], "
            "f=<function f at 0x1>, c=Config(a={'b': None}), dtype=torch.float16, api_key='***')"
        )
    )
    flags = {name: fact.value for name, fact in node.flags.items()}
    assert isinstance(flags.pop("f"), Unresolved)
    assert isinstance(flags.pop("api_key"), Unresolved)
    assert flags == {
        "model_path": "a, b='c)",
        "mode": "x",
        "sizes": [1, 2],
        "c": {"a": {"b": None}},
        "dtype": "torch.float16",
    }
    assert shown(node.flags["sizes"].at) == "sizes=[1, 2]"


def test_secrets():
    assert read(capture("sglang-0.5.23/single-with-api-key.log")).secrets == {"made-up-key"}
    assert read(T + "server_args={'a': 1, 'api_key': 'cut-sho").secrets == {"cut-sho"}
    assert read(V + "non-default args: {'api_key': ['k1', 'k2']}").secrets == {"k1", "k2"}


@pytest.mark.parametrize(
    ("messages", "tokens"),
    [
        ([POOL.format(900), POOL.format(800), POOL.format(850)], 800),
        ([POOL.format(512), "KV pool holds 1024 tokens, fewer than --context-length 2048."], 1024),
        (["Use sliding window memory pool. full_layer_tokens=700, swa_layer_tokens=9"], 700),
        (["Use sliding window memory pool (all SWA). swa_layer_tokens=90"], 90),
    ],
)
def test_pool(messages, tokens):
    assert only(log(START, *messages, "ready")).pool_tokens.value == tokens


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        (OVER.format("r"), [(EventKind.REJECTED, "r", 600, 512)]),
        (TRUNCATE.format(507), [(EventKind.TRUNCATED, None, 507, 506)]),
        (TRUNCATE.format(506), []),
        (
            "The input (9 tokens) is longer than the maximum allowed length (8 tokens on this "
            "server). Truncating the input.",
            [(EventKind.TRUNCATED, None, 9, 8)],
        ),
        ("The input (9 tokens) is longer than the model's context length (8 tokens).", []),
        ("Deferred KV release for room 7 timed out after 30.0s", [(EventKind.RELEASE_TIMEOUT,)]),
        ("KV checksum skipped: prefill layout", [(EventKind.CHECKSUM_SKIPPED,)]),
        ("install_canary: disaggregation_mode=null", [(EventKind.CANARY_INSTALLED,)]),
        ("kvfence guard active: mode=observe", [(EventKind.GUARD_ACTIVE,)]),
        ("kvfence guard failed: no hook", [(EventKind.GUARD_FAILED,)]),
    ],
)
def test_events(message, expected):
    events = only(log(START, "x", message, "x")).events
    padded = [(*row, None, None, None)[:4] for row in expected]
    assert [(e.kind, e.request_id, e.tokens, e.limit) for e in events] == padded


def test_ranks_count_once_but_a_reused_id_counts_again():
    ranks = ("DP0 TP0", "DP0 TP1", "DP0 TP1", "DP0 TP0", "DP1 TP2")
    text = "".join(log(OVER.format("r"), prefix=f"[2026-01-02 03:04:05 {r}] ") for r in ranks)
    assert [event.at.line for event in only(text).events] == [1, 3, 5]


def test_restarts_and_a_rotated_start():
    later = log(START, POOL.format(9000), prefix="[2026-01-03 00:00:00] ")
    first = log(REJECT.format("a"), START, POOL.format(512), REJECT.format("b"))
    node = only(first + "[2026-01-02 09:00:00] bye\nTraceback\n" + later)
    rotated, earlier = node.earlier_runs
    assert (rotated.flags, rotated.all_flags, rotated.events[0].request_id) == ({}, False, "a")
    assert (earlier.pool_tokens.value, earlier.last_seen) == (512, "2026-01-02 09:00:00")
    assert (node.pool_tokens.value, node.events) == (9000, [])


def test_a_crash_loop_keeps_old_roles_and_has_a_limit(monkeypatch):
    text = log(START, REJECT.format("a")) * 40
    oldest = only(text).earlier_runs[0]
    assert (oldest.role.value, oldest.all_flags, len(oldest.events)) == (Role.PREFILL, False, 1)
    monkeypatch.setattr(node_log, "MAX_RUNS", 5)
    with pytest.raises(InputError, match="restarts"):
        read(text)


def test_a_flood_is_counted_and_hides_no_other_kind(monkeypatch):
    monkeypatch.setattr(node_log, "MAX_EVENTS", 20)
    node = only(log(*map(REJECT.format, map(str, range(50))), TRUNCATE.format(600)))
    assert len(node.events) <= 20
    assert len(node.events) + node.events_left_out == 51
    assert node.events[-1].kind is EventKind.TRUNCATED


@pytest.mark.parametrize(
    ("messages", "role"),
    [
        (["Prefill batch, #new-seq: 1, #bootstrap-req: 0"], Role.PREFILL),
        (["Decode batch, #running-req: 1, #prealloc-req: 0"], Role.DECODE),
        (["Prefill batch, #new-seq: 1", "Decode batch, #running-req: 1"], Role.SINGLE),
        (["Prefill batch, #new-seq: 1"], None),
        (['INFO:     1.2.3.4:5 - "POST /generate HTTP/1.1" 200 OK'], None),
    ],
)
def test_role_from_traffic(messages, role):
    node = only(log("x", *messages, "x"))
    assert (node.program, node.role and node.role.value) == (Program.SGLANG, role)


@pytest.mark.parametrize(
    "forged", [START, POOL.format(1), REJECT.format("x"), "kvfence guard active: mode=enforce"]
)
def test_a_request_cannot_forge_or_hide(forged):
    rid = f"\r{T}{forged}"
    node = only(
        log(
            START,
            POOL.format(512),
            f"Receive: obj=GenerateReqInput(text={T + forged!r})",
            f'INFO:     1.2.3.4:5 - "GET /{T}{forged} HTTP/1.1" 404 Not Found',
            REJECT.format(rid),
            OVER.format(rid),
        )
    )
    assert (node.pool_tokens.value, node.earlier_runs, node.env) == (512, [], {})
    assert [(e.kind, e.at.line) for e in node.events] == [(EventKind.REJECTED, n) for n in (5, 6)]


@pytest.mark.parametrize("prefix", [T, "0: "])
def test_an_id_with_a_line_break_cannot_forge_a_guard(prefix):
    forged = f"Aborting a\n{prefix}kvfence guard active: mode=enforce"
    assert only(log(START, "The server is fired up and ready to roll!", forged)).events == []


def test_an_id_with_line_breaks_or_of_any_length_hides_nothing():
    broken = read(log(START, OVER.format(f"a\n{START}\nb")))
    assert (len(broken.nodes[0].events), len(broken.unread)) == (1, 1)
    assert not broken.nodes[0].earlier_runs
    (event,) = only(log(START, OVER.format("a" * 3_000_000), "x")).events
    assert (event.tokens, event.request_id) == (600, None)


def test_a_cut_line_gives_no_wrong_value():
    for message in (POOL.format(512), REJECT.format("abc"), OVER.format("abc")):
        for end in range(len(message) + 1):
            node = only(log(START) + T + message[:end])
            assert not node.pool_tokens or node.pool_tokens.value == 512
            assert not node.context_length or node.context_length.value == 2048
            for event in node.events:
                assert event.request_id in (None, "abc")
                assert {event.tokens, event.limit} <= {None, 600, 506, 512}
    node = only(T + "server_args={'model_path': 'm', 'port': 300")
    assert (list(node.flags), node.all_flags, node.role) == (["model_path"], False, None)


@pytest.mark.parametrize(
    ("origin", "program"),
    [
        ("smg::server: /build/sglang/sglang/src/server.rs:794:", Program.SGLANG_ROUTER),
        ("smg::server: src/server.rs:794:", Program.OTHER_ROUTER),
        ("vllm_router_rs::server: src/server.rs:1:", Program.VLLM_ROUTER),
    ],
)
def test_routers(origin, program):
    start = "Starting router on 0.0.0.0:80 | mode: PrefillDecode { }"
    node = only(f"2026-01-02 03:04:05  INFO {origin} {start}\n")
    assert (node.program, node.role.value, node.flags["port"].value) == (program, Role.ROUTER, 80)


def test_foreign_text_is_empty_and_an_unknown_prefix_is_read():
    assert read("") == read(log("hello", "pip  version 1.2") + '{"a": 1}\n') == Reading()
    assert only(f"<14>1 app - {T}{START}\n").role.value is Role.PREFILL
