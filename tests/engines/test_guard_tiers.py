"""Storage tiers on real engines: which lose the salt, and what the guard does about it."""

import json
import random
from contextlib import contextmanager

import pytest

from lab import LabError, lmcache, plugins, sglang, vllm
from tests.engines.calls import call, until

pytestmark = pytest.mark.engine

TINY = {"model": "tiny-llama", "fork": True}
AUDIT = ("--salted", "--probe", "prefix-sharing", "--route", "completions")
PROMPT = random.Random(0).choices(range(20, 256), k=650)
PAGE = 16
STORED = len(PROMPT) // PAGE * PAGE


def guard(checks):
    return plugins.environment("enforce", **{"checks": checks} if checks else {})


def ask(node, salt, prompt=PROMPT):
    body = {"model": node.model, "prompt": prompt, "max_tokens": 8, "temperature": 0}
    reply = call(f"{node.url}/v1/completions", body | {"cache_salt": salt}, timeout=45)
    assert reply.status == 200, reply
    return reply


def text(reply):
    return reply.json["choices"][0]["text"]


def log(node):
    return (node.logs / "engine.log").read_text()


@contextmanager
def hicache(version, tmp_path, name, env=None):
    """A node whose file back end writes under `tmp_path`, as does every other of that test."""
    flags = [
        f"--page-size={PAGE}",
        # In one step a tiny model computes a prompt too quickly for the audit to time a hit.
        "--chunked-prefill-size=128",
        "--hicache-storage-backend=file",
        "--hicache-storage-prefetch-policy=wait_complete",
        f"--hicache-storage-backend-extra-config={json.dumps({'prefetch_threshold': PAGE})}",
    ]
    env = {"SGLANG_HICACHE_FILE_BACKEND_STORAGE_DIR": str(tmp_path / "store"), **(env or {})}
    with sglang.single(
        version, modes=["hicache"], flags=flags, env=env, logs=tmp_path / name, **TINY
    ) as node:
        yield node


def store(node, tmp_path, salt):
    """Send the prompt, and wait until its pages are in the store."""

    def pages():
        return len(list((tmp_path / "store").rglob("*.bin")))

    before, reply = pages(), ask(node, salt)
    assert reply.cached == 0
    until(lambda: pages() >= before + STORED // PAGE, "the pages to be written", 20)
    return reply


class TestHiCacheStorage:
    def test_0_5_19_shares_it_between_salts(self, tmp_path, kvfence_audit):
        """The list of checks leaves `tier_salt` out, so the engine's keys are its own."""
        with hicache("0.5.19", tmp_path, "node", guard("require_salt")) as node:
            store(node, tmp_path, "a")
            assert ask(node, "b").cached == STORED
            assert kvfence_audit(node.url, *AUDIT)[0] == 1
            assert "kvfence guard warning: HiCache's storage leaves the salt out" in log(node)

    @pytest.mark.parametrize(
        ("version", "env"),
        [
            pytest.param("0.5.19", lambda: guard("require_salt,tier_salt"), id="0.5.19-guarded"),
            pytest.param("0.5.23", dict, id="0.5.23-unguarded"),
            pytest.param("1.0.1", dict, id="1.0.1-unguarded"),
            pytest.param("1.0.1", lambda: guard(None), id="1.0.1-guarded"),
        ],
    )
    def test_only_the_same_salt_hits(self, version, env, tmp_path, kvfence_audit):
        with hicache(version, tmp_path, "first", env()) as node:
            computed = store(node, tmp_path, "a")
            store(node, tmp_path, "b")
            assert "kvfence guard warning" not in log(node)
        with hicache(version, tmp_path, "second", env()) as node:
            assert ask(node, "c").cached == 0
            loaded = ask(node, "a")
            assert (loaded.cached, text(loaded)) == (STORED, text(computed))
            assert kvfence_audit(node.url, *AUDIT)[0] == 0

    def test_a_tree_that_no_hook_reaches_does_not_start(self, tmp_path):
        env = guard("tier_salt") | {"SGLANG_UNIFIED_RADIX_TREE_CORE_BACKEND": "rust"}
        with pytest.raises(LabError), hicache("0.5.19", tmp_path, "node", env):
            pass
        said = (tmp_path / "node" / "engine.log").read_text()
        assert "under the 'rust' tree leaves the salt out" in said


def transfer(name, **extra):
    return {"kv_connector": name, "kv_role": "kv_both", "kv_connector_extra_config": extra}


@contextmanager
def connected(config, tmp_path, name, env=None, flags=(), **options):
    flags = [f"--kv-transfer-config={json.dumps(config)}", *flags]
    options = TINY | options
    with vllm.single("0.33.0", flags=flags, env=env, logs=tmp_path / name, **options) as node:
        yield node


class TestVllmConnectors:
    def test_the_example_connector_shares_between_salts(self, tmp_path, kvfence_audit):
        config = transfer("ExampleConnector", shared_storage_path=str(tmp_path / "store"))
        with connected(config, tmp_path, "node", guard("require_salt")) as node:
            assert [ask(node, salt).cached for salt in "ab"] == [0, STORED]
            assert kvfence_audit(node.url, *AUDIT)[0] == 1
            assert "warning: the KV connector 'ExampleConnector' leaves the salt out" in log(node)

    def test_the_guard_salts_it_alone_and_inside_another(self, tmp_path, kvfence_audit):
        config = transfer("ExampleConnector", shared_storage_path=str(tmp_path / "store"))
        env = guard("require_salt,tier_salt")
        with connected(config, tmp_path, "first", env) as node:
            computed = ask(node, "a")
            assert (computed.cached, ask(node, "b").cached) == (0, 0)
            assert kvfence_audit(node.url, *AUDIT)[0] == 0
        outer = transfer("MultiConnector", connectors=[config])
        with connected(outer, tmp_path, "second", env) as node:
            assert ask(node, "c").cached == 0
            loaded = ask(node, "a")
            assert (loaded.cached, text(loaded)) == (STORED, text(computed))

    def test_lmcaches_server_keeps_the_salt(self, tmp_path, kvfence_audit):
        env = lmcache.environment(guard("require_salt,tier_salt"))
        flags = ["--no-enable-prefix-caching"]  # so that every hit is the tier's
        with (
            lmcache.server(tmp_path / "server") as config,
            # A forked worker would inherit LMCache's imports, which vLLM's start trips over.
            connected(config, tmp_path, "node", env, flags, fork=False) as node,
        ):
            computed = ask(node, "a")
            until(lambda: ask(node, "a").cached, "the chunks to be stored", 20)
            loaded = ask(node, "a")
            assert (computed.cached, loaded.cached, text(loaded)) == (0, STORED, text(computed))
            assert ask(node, "b").cached == 0
            assert kvfence_audit(node.url, *AUDIT)[0] == 0

    def test_one_that_cannot_be_salted_does_not_start(self, tmp_path):
        config = transfer("MultiConnector", connectors=[transfer("LMCacheConnectorV1")])
        with pytest.raises(LabError), connected(config, tmp_path, "node", guard("tier_salt")):
            pass
        said = (tmp_path / "node" / "engine.log").read_text()
        assert "'LMCacheConnectorV1' leaves the salt out" in said
        assert "use LMCacheMPConnector instead" in said
