"""A node that serves its model under another name than its weights have."""

import json

import pytest

from kvfence.check.run import CheckOptions, run_check

LOG = """\
[2026-11-02 10:00:00] server_args=ServerArgs(model_path='/weights/a', served_model_name='chat', \
disaggregation_mode='prefill', allow_auto_truncate=False)
[2026-11-02 10:00:30] max_total_num_tokens=512, chunked_prefill_size=2048, context_len=2048
[2026-11-02 11:00:00] Input length (600 tokens) exceeds the maximum allowed length (506 tokens). \
Use a shorter input or enable --allow-auto-truncate., self.rid='r1'
"""


@pytest.mark.parametrize(("weights", "verdict"), [("a", "fail"), ("b", "inconclusive")])
def test_a_log_takes_the_version_of_the_node_with_its_weights(tmp_path, weights, verdict):
    info = {"model_path": f"/weights/{weights}", "served_model_name": "chat", "version": "0.5.19"}
    info |= {"disaggregation_mode": "prefill", "max_total_num_tokens": 512}
    (tmp_path / "one.log").write_text(LOG)
    (tmp_path / "other.json").write_text(json.dumps(info))
    findings = run_check(CheckOptions([str(tmp_path)])).findings
    assert next(f.verdict for f in findings if f.id == "past-exposure") == verdict
