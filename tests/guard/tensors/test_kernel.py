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

from kvfence.guard.digest.kernel import digest_kernel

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


@pytest.mark.parametrize(
    ("target", "assembly", "wide_load", "matrix_unit"),
    [
        (GPUTarget("cuda", 90, 32), "ptx", r"ld\.global\.v4\.b32", r"mma.*s8"),
        (GPUTarget("cuda", 100, 32), "ptx", r"ld\.global\.v4\.b32", r"mma.*[is]8"),
        (GPUTarget("hip", "gfx942", 64), "amdgcn", r"load_dwordx4", r"mfma_i32.*i8"),
    ],
    ids=["sm_90", "sm_100", "gfx942"],
)
def test_the_kernel_compiles_with_wide_loads(target, assembly, wide_load, matrix_unit):
    aligned = {(index,): [["tt.divisibility", 16]] for index in range(2)}
    source = triton.compiler.ASTSource(digest_kernel, {"job": "*i64", "matrix": "*i8"}, {}, aligned)
    code = triton.compile(source, target=target).asm[assembly]
    assert len(re.findall(wide_load, code)) >= 2  # one would be the weights alone
    assert re.search(matrix_unit, code)


def test_no_size_is_an_argument_that_would_compile_it_again():
    assert digest_kernel.arg_names == ["job", "matrix"]
