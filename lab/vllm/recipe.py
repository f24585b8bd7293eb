"""What goes into a vLLM environment. Any change here gives a new cache entry."""

from dataclasses import dataclass, replace

from lab.errors import LabError

VERSIONS = ("0.31.0", "0.33.0", "0.36.0")

TORCH = "torch==2.13.0"

LIBRARIES = {"libnuma.so.1": "libnuma1"}
BUILD_LIBRARIES = {"libnuma.so": "libnuma-dev"}

BUILD_TOOLS = "uv setuptools==78.1.1 setuptools-scm setuptools-rust wheel jinja2"

# Under csrc/cpu, slowest first. `bindings` is torch_bindings.cpp less its oneDNN block.
UNITS = """
    cpu_attn bindings sgl-kernels/fla cpu_fused_moe utils spec_decode_utils cpu_isa mamba_cpu
    sampling_kernels fp8_quant activation layernorm mla_decode pos_encoding dynamic_4bit_int_moe_cpu
"""
EXTENSION = "_C_AVX2"
COMPILE = f"""
    -std=c++20 -O2 -DNDEBUG -fPIC -fopenmp -mf16c -mavx2 -w
    -DVLLM_CPU_EXTENSION -DTORCH_EXTENSION_NAME={EXTENSION} -DPy_LIMITED_API=3
"""
LINK = "-fopenmp -ltorch -ltorch_cpu -lc10 -lnuma"
# Every unit includes this, and parsing it is most of a small unit's compilation.
PRECOMPILED = "torch_all.h"

# Stock Triton, for its interpreter. It is kept apart: with it, 0.33.0 takes the V2 model runner.
TRITON = ("triton==3.8.0",)
ONLY_V2 = ("0.36.0",)  # releases that have no other model runner


@dataclass(frozen=True)
class Recipe:
    version: str
    through_pip: list[str]
    with_dependencies: list[str]
    without_dependencies: list[str]
    overrides: list[str]
    router: str
    units: list[str]
    compile_flags: list[str]
    link_flags: list[str]


def recipe_for(version: str) -> Recipe:
    if version not in VERSIONS:
        raise LabError(f"the lab has no recipe for vLLM {version}, only {', '.join(VERSIONS)}")
    recipe = Recipe(
        version=version,
        through_pip=[TORCH, *BUILD_TOOLS.split()],
        # Beside the release's own requirements. Naming torch again keeps the build that pip chose.
        with_dependencies=[TORCH, "numba==0.65.0"],
        without_dependencies=["nixl==1.5.0", "nixl-cu12==1.5.0"],
        # A marker that is never true keeps Triton, a GPU compiler, out.
        overrides=['triton; sys_platform == "never"'],
        router="vllm-router==0.1.17",
        units=UNITS.split(),
        compile_flags=COMPILE.split(),
        link_flags=LINK.split(),
    )
    if version == "0.33.0":
        return recipe
    # Unoptimised kernels build sooner, and Triton's interpreter is the slower part of a step.
    flags = [*recipe.compile_flags, "-O0", "-include", PRECOMPILED]
    if version == "0.31.0":
        absent = ("sampling_kernels", "fp8_quant", "dynamic_4bit_int_moe_cpu")
        units = [*(each for each in recipe.units if each not in absent), f"../moe/{absent[-1]}"]
        return replace(recipe, units=units, compile_flags=flags)
    return replace(recipe, units=[*recipe.units, "topk_topp_exact"], compile_flags=flags)
