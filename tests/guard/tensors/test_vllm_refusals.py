"""A refusal on its way from the scheduler to a caller, through vLLM's own output processor."""

import inspect
from types import SimpleNamespace

import pytest

pytest.importorskip("vllm", reason="needs vLLM's Python: make test-guard")

from vllm import SamplingParams
from vllm.exceptions import VLLMValidationError
from vllm.v1.engine import EngineCoreOutput, EngineCoreRequest, FinishReason
from vllm.v1.engine.output_processor import OutputProcessor, RequestOutputCollector

from kvfence.guard.errors import Reason
from kvfence.guard.vllm import releases
from kvfence.guard.vllm.stand_alone import Refusals


@pytest.fixture
def processor(monkeypatch):
    monkeypatch.setattr(OutputProcessor, "process_outputs", OutputProcessor.process_outputs)
    releases.raise_refusals()
    stats = inspect.getfullargspec(OutputProcessor).kwonlyargs[0]  # 0.36 renames it
    return OutputProcessor(None, **{stats: False})


def submit(processor, name):
    sampling = SamplingParams()
    absent = ("mm_features", "pooling_params", "lora_request", "cache_salt", "data_parallel_rank")
    request = EngineCoreRequest(
        request_id=name,
        external_req_id=name,
        prompt_token_ids=[1],
        sampling_params=sampling,
        arrival_time=0.0,
        **dict.fromkeys(absent),
    )
    queue = RequestOutputCollector(sampling.output_kind, name)
    processor.add_request(request, None, queue=queue)
    return queue


def test_only_the_refused_request_raises_and_it_is_forgotten(processor):
    refused, failed, served = (submit(processor, name) for name in ("refused", "failed", "served"))
    refusals = Refusals(SimpleNamespace(finish_requests=lambda *_: None))
    refusals.end(SimpleNamespace(request_id="refused", client_index=0), Reason.STALE_TAG)
    others = [
        EngineCoreOutput("refused", [5]),
        EngineCoreOutput("failed", [], finish_reason=FinishReason.ERROR),
        EngineCoreOutput("served", [7]),
    ]
    processor.process_outputs([*others, *refusals.deliver({})[0].outputs])
    with pytest.raises(VLLMValidationError) as caught:
        refused.get_nowait()
    assert str(caught.value) == Reason.STALE_TAG.message
    assert failed.get_nowait().outputs[0].finish_reason == "error"
    assert list(served.get_nowait().outputs[0].token_ids) == [7]
    assert list(processor.request_states) == ["served"]
