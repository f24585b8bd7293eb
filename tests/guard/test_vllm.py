"""The parts of the vLLM adapter that need no engine."""

import asyncio
import json
import sys
from types import SimpleNamespace

import pytest

from kvfence.guard.checks import Check
from kvfence.guard.errors import GuardError, Reason
from kvfence.guard.hosts import Hosts
from kvfence.guard.settings import Settings
from kvfence.guard.vllm import coverage, install, refusals
from kvfence.guard.vllm.admission import TransferDecision, judge_transfer
from kvfence.guard.vllm.groups import Group, Kind
from kvfence.guard.vllm.seals import FIELD, SCOPE_FIELD, Seal, Sealer, Section, prompt_of, scope_of
from kvfence.guard.vllm.wipes import Wipes

NOTARY = Sealer(b"k" * 16, "layout")
DIGESTS = [b"rank0-b0rank1-b0", b"rank0-b1rank1-b1"]
ADDRESS = {"do_remote_prefill": True, "remote_request_id": "r", "remote_block_ids": ([3, 4],)}
ADDRESS |= {"remote_num_tokens": 3}
FULL = Group(0, Kind.MHA, 2, SimpleNamespace(get_num_skipped_tokens=lambda _: 0))
STATE = Group(0, Kind.STATE, 2, SimpleNamespace(get_num_skipped_tokens=lambda tokens: tokens - 1))
SECTIONS = [Section(0, 0, DIGESTS), Section(1, 1, [b"window"]), Section(1, 1, [b"its copy"])]


def request(**changes):
    absent = dict.fromkeys(("lora_request", "prompt_embeds", "prompt_is_token_ids"))
    fields = {"cache_salt": "a", "prompt_token_ids": [1, 2, 3], "num_prompt_tokens": 3}
    return SimpleNamespace(
        **absent | fields | {"mm_features": [], "abort_immediately": False} | changes
    )


def judged(fields=None, sealer=NOTARY, sent=ADDRESS, group=FULL, tokens=3, **changes):
    sealed = sent | {FIELD: str(NOTARY.seal("a", prompt_of(request()), sent, SECTIONS))}
    params = json.loads(json.dumps(sealed)) | (fields or {})
    return judge_transfer(request(kv_transfer_params=params, **changes), sealer, [group], tokens)


class TestSeals:
    def test_a_requests_own_seal_matches_from_any_block(self):
        verdict = judged({"added_by_a_router": 1})
        assert (verdict.reason, verdict.is_own) == (None, True)
        assert NOTARY.matches(verdict.seal, SECTIONS)
        assert NOTARY.matches(verdict.seal, [Section(0, 1, DIGESTS[1:]), SECTIONS[2]])

    @pytest.mark.parametrize(
        ("digests", "first"),
        [
            (DIGESTS[::-1], 0),
            (DIGESTS[:1], 0),
            (DIGESTS[:1], 1),
            ([], 2),
            ([b"rank0-b1rank1-b0"], 1),
            ([b"rank1-b1rank0-b1"], 1),
        ],
    )
    def test_other_blocks_places_or_ranks_do_not(self, digests, first):
        assert not NOTARY.matches(judged().seal, [Section(0, first, digests)])

    @pytest.mark.parametrize(
        "wrong",
        [Section(1, 1, [b"changed"]), Section(1, 1, DIGESTS[1:]), Section(1, 1, [b"window"], 1)],
    )
    def test_every_group_must_match_its_own_marks(self, wrong):
        assert not NOTARY.matches(judged().seal, [SECTIONS[0], wrong])

    @pytest.mark.parametrize(
        ("group", "computed", "blocks", "fits"),
        [
            (FULL, 4, [[3, 4]], True),
            (FULL, 5, [[3, 4, 5]], False),
            (FULL, 2, [[3]], False),
            (FULL, 3, [[3]], False),
            (FULL, 3, [[3, 4], [5]], False),
            (STATE, 3, [[4]], True),
            (STATE, 4, [[4]], False),
        ],
    )
    def test_prefills_blocks_must_line_up_with_decodes(self, group, computed, blocks, fits):
        sent = ADDRESS | {"remote_num_tokens": computed, "remote_block_ids": blocks}
        verdict = judged(sent=sent, group=group)
        assert (verdict.reason, verdict.is_own) == (None if fits else Reason.BAD_SEAL, True)

    @pytest.mark.parametrize(
        "changes",
        [
            {"fields": {FIELD: "1." + "A" * 104}},
            {"fields": {FIELD: "3.anything"}},
            {"sealer": Sealer(b"k" * 16, "other layout")},
        ],
    )
    def test_a_mixed_pair_is_named_as_such(self, changes):
        assert judged(**changes) == TransferDecision(Reason.MIXED_PAIR)

    def test_a_field_nested_too_deeply_to_read_is_refused(self):
        nested = []
        for _ in range(sys.getrecursionlimit()):
            nested = [nested]
        assert judged({"remote_block_ids": nested}) == TransferDecision(Reason.BAD_SEAL)

    @pytest.mark.parametrize(
        "changes",
        [
            {"cache_salt": "b"},
            {"cache_salt": None},
            {"cache_salt": "b", "fields": {SCOPE_FIELD: scope_of("a")}},
            {"prompt_token_ids": [1, 2, 4]},
            {"lora_request": SimpleNamespace(lora_name="adapter")},
            {
                "mm_features": [
                    SimpleNamespace(identifier="x", mm_position=SimpleNamespace(offset=0, length=1))
                ]
            },
            {"fields": {"remote_request_id": "other"}},
            {"fields": {"remote_port": 1}},
            {"sealer": Sealer(b"j" * 16, "layout")},
        ],
    )
    def test_it_is_no_other_requests(self, changes):
        assert judged(**changes) == TransferDecision(Reason.BAD_SEAL)

    @pytest.mark.parametrize("text", [None, 1, [], "", "2.", "2.AAAA", "2." + "A" * 96, "2.\udc80"])
    def test_a_malformed_one_is_none(self, text):
        assert Seal.parse(text) is None
        assert judged({FIELD: text}) == TransferDecision(Reason.NO_SEAL)

    @pytest.mark.parametrize("salt", ["a", "b"])
    def test_only_its_tenant_can_have_the_blocks_freed_unread(self, salt):
        notice = {"abort_immediately": True, "cache_salt": None, "prompt_token_ids": [0]}
        assert judged({SCOPE_FIELD: scope_of(salt)}, **notice).is_own == (salt == "a")

    @pytest.mark.parametrize(
        ("params", "reason"),
        [
            (None, None),
            ({"do_remote_decode": True, "remote_block_ids": None}, None),
            ({"do_remote_decode": True, "remote_block_ids": [[1]]}, Reason.TRANSFER_FIELDS),
            ({"do_remote_prefill": True, "remote_blocks_expiry_time": ""}, Reason.TRANSFER_FIELDS),
            ("text", Reason.TRANSFER_FIELDS),
        ],
    )
    def test_other_fields(self, params, reason):
        assert (
            judge_transfer(request(kv_transfer_params=params), NOTARY, [FULL], 3).reason == reason
        )


def test_a_block_is_wiped_once_for_each_use():
    wipes = Wipes()
    wipes.allocated([1, 2, 3])
    assert wipes.take() == []
    states = [(1, 0, None), (2, 0, b"cached"), (3, 1, None)]
    wipes.released(SimpleNamespace(block_id=b, ref_cnt=r, block_hash=h) for b, r, h in states)
    assert wipes.take() == [1]
    wipes.allocated([1, 2])
    assert wipes.take() == [2]


def test_a_freed_block_is_not_wiped_before_the_step_that_copies_it():
    wipes = Wipes()
    wipes.allocated([1])
    wipes.copying.add(1)
    wipes.released([SimpleNamespace(block_id=1, ref_cnt=0, block_hash=None)])
    assert (wipes.take(), wipes.take()) == ([], [1])


class TestCoverage:
    def config(self, connector="NixlConnector", pipeline=1, method=None, **extra):
        sizes = dict.fromkeys(("data", "decode_context", "prefill_context"), 1)
        sizes = {f"{k}_parallel_size": v for k, v in (sizes | {"pipeline": pipeline}).items()}
        off = dict.fromkeys(("enable_elastic_ep", "enable_fault_tolerance"), False)
        return SimpleNamespace(
            parallel_config=SimpleNamespace(distributed_executor_backend="mp", **sizes, **off),
            model_config=SimpleNamespace(is_encoder_decoder=False, is_diffusion=False),
            cache_config=SimpleNamespace(
                kv_offloading_size=None, mamba_cache_mode=extra.get("states", "align")
            ),
            speculative_config=method and SimpleNamespace(method=method),
            ec_transfer_config=None,
            kv_transfer_config=SimpleNamespace(
                kv_connector=connector,
                kv_connector_module_path=None,
                enable_permute_local_kv=False,
                enable_kv_checksum=extra.get("checksum"),
                get_from_extra_config=extra.get,
            ),
        )

    def test_a_pair_needs_a_key(self):
        coverage.check_modes(self.config(), Settings(key=b"k" * 16))
        with pytest.raises(GuardError, match="KVFENCE_GUARD_KEY"):
            coverage.check_modes(self.config(), Settings())

    def test_a_setting_of_sglangs_is_refused(self):
        settings = Settings(key=b"k" * 16, prefill_hosts=Hosts.parse("prefill"))
        with pytest.raises(GuardError, match="for SGLang only"):
            coverage.check_modes(self.config(), settings)

    @pytest.mark.parametrize(
        ("changes", "cause"),
        [
            ({"connector": "LMCacheConnectorV1"}, "LMCache"),
            ({"pipeline": 2}, "pipeline"),
            ({"method": "custom_class"}, "speculation by 'custom_class'"),
            ({"bidirectional_kv_xfer": True}, "bidirectional"),
            ({"checksum": True}, "own KV checksums"),
            ({"states": "all"}, "recurrent state in every block"),
        ],
    )
    def test_other_modes_are_refused(self, changes, cause):
        with pytest.raises(GuardError, match=cause):
            coverage.check_modes(self.config(**changes), Settings(key=b"k" * 16))
        coverage.check_modes(self.config(**changes), Settings(checks=frozenset({Check.ADMISSION})))

    @pytest.mark.parametrize(
        "specs", [[], ["RSWASpec"], ["FullAttentionSpec", "CircularBufferSpec"]]
    )
    def test_other_layouts_are_refused(self, specs):
        groups = [SimpleNamespace(kv_cache_spec=type(name, (), {})()) for name in specs]
        with pytest.raises(GuardError, match="layout is not covered"):
            coverage.check_layout(SimpleNamespace(kv_cache_groups=groups))


def test_an_older_vllm_is_refused_by_name(monkeypatch):
    monkeypatch.setitem(sys.modules, "vllm.outputs", SimpleNamespace())
    monkeypatch.setitem(sys.modules, "vllm", SimpleNamespace(__version__="0.30.0"))
    with pytest.raises(GuardError, match=r"use vLLM 0\.31\.0 or later"):
        install(None)


def streamed(first, refusal, error=None):
    sent = []

    async def app(scope, receive, send):
        await send({"type": "http.response.start", "status": 200})
        await send({"type": "http.response.body", "body": first, "more_body": True})
        state = refusals.current.get()
        state.answered, state.refusal = True, refusal
        if error:
            raise error
        await send({"type": "http.response.body", "body": b"data: 2"})

    async def keep(event):
        sent.append(event)

    asyncio.run(refusals.RefusalStatus(app)({"type": "http", "method": "POST"}, None, keep))
    return sent[0]["status"], len(sent)


def test_a_streams_status_waits_for_the_engine():
    assert streamed(b"data: 1", None) == (200, 3)
    assert streamed(b"data: 1", "no") == (400, 2)
    assert streamed(b"data: 1", "no", ValueError()) == (400, 2)
    assert streamed(b": keep-alive", "no") == (200, 3)
    with pytest.raises(KeyError):
        streamed(b"data: 1", None, KeyError())
