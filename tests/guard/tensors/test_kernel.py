"""The Triton kernel without a GPU: run in the interpreter, and compiled for three GPUs."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("triton", reason="needs an engine's triton: make test-guard")

import triton
from triton.backends.compiler import GPUTarget

from kvfence.guard.digest.kernel import NARROW, WIDE, digest_kernel

HERE = Path(__file__).parent


def interpreted(*arguments):
    """Triton chooses its interpreter when it is imported, so this takes a process."""
    environment = {**os.environ, "TRITON_INTERPRET": "1", "KVFENCE_TEST_DEVICE": "cpu"}
    done = subprocess.run(
        [sys.executable, *arguments], env=environment, capture_output=True, text=True, check=False
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_the_kernel_passes_the_digests_tests_in_the_interpreter():
    output = interpreted("-m", "pytest", "-v", "--confcutdir", HERE, HERE / "test_digest.py")
    assert re.search(r"several_plans\w+\[triton\] PASSED", output)


def test_the_gpu_command_runs_in_the_interpreter():
    output = interpreted("-m", "benchmarks.guard.gpu")
    assert "The kernel equals the CPU and torch paths" in output
    assert "The sweep found the overwritten page" in output


PTX = ("ptx", r"ld\.global\.v4\.b32", r"ld\.global\.b8")
AMD = ("amdgcn", r"(global|buffer)_load_dwordx4", r"(global|buffer)_load_[us]byte")


@pytest.mark.parametrize(
    ("target", "assembly", "wide_load", "byte_load"),
    [
        (GPUTarget("cuda", 90, 32), *PTX),
        (GPUTarget("cuda", 100, 32), *PTX),
        (GPUTarget("hip", "gfx942", 64), *AMD),
    ],
    ids=["sm_90", "sm_100", "gfx942"],
)
def test_the_kernel_compiles_with_wide_loads(target, assembly, wide_load, byte_load):
    signature = {"job": "*i64", "matrix": "*i8", "unit": "constexpr", "width": "constexpr"}
    aligned = {(index,): [["tt.divisibility", 16]] for index in range(2)}
    sources = (
        triton.compiler.ASTSource(digest_kernel, signature, each, aligned)
        for each in (WIDE, NARROW)
    )
    wide, narrow = (triton.compile(each, target=target).asm[assembly] for each in sources)
    assert re.search(wide_load, wide)
    assert re.search(byte_load, narrow)
    assert not re.search(byte_load, wide)


def test_no_size_is_an_argument_that_would_compile_it_again():
    assert digest_kernel.arg_names == ["job", "matrix", *WIDE]
