"""What goes into an SGLang environment. Any change here gives a new cache entry."""

from dataclasses import dataclass

from lab.errors import LabError

TORCH = "torch==2.13.0"

LIBRARIES = {"libibverbs.so.1": "libibverbs1", "libnuma.so.1": "libnuma1"}

# Each release's own pins, and what it imports beyond IMPORTED.
PINS = {
    "0.5.19": "openai==2.6.1 transformers==5.12.1 xgrammar==0.2.1",
    "0.5.23": "openai==2.8.0 transformers==5.19.0 xgrammar==0.2.7",
    "1.0.1": "openai==2.8.0 transformers==5.19.0 xgrammar==0.2.9 blake3 meteorjson",
}
VERSIONS = tuple(PINS)

# SGLang's declared dependencies bring gigabytes of GPU kernels. Its CPU path imports only these.
IMPORTED = """
    aiohttp anthropic apache-tvm-ffi==0.1.11 compressed-tensors==0.18.0 dill distro einops fastapi
    gguf interegular IPython jsonschema msgspec numpy openai-harmony==0.0.4 orjson packaging
    partial_json_parser pillow prometheus-client psutil pybase64 pydantic python-multipart pyzmq
    regex requests scipy sentencepiece setproctitle soundfile tiktoken tqdm triton uvicorn uvloop
    watchfiles xxhash zstandard
"""
COMPANIONS = """
    mooncake-transfer-engine-non-cuda==0.3.13.post1 sglang-router==0.3.2 torchvision==0.28.0
"""

# For the mode `nixl`, in a folder of its own. NIXL's CUDA build moves host memory too.
NIXL = ("nixl==1.5.0", "nixl-cu12==1.5.0")

# Files added to site-packages. None replaces a file of SGLang's.
SHIMS = {
    # torchvision's compiled operators do not load beside CPU torch, so do not register them.
    "lab_torchvision.pth": (
        "import sys, types; name = 'torchvision._meta_registrations'; "
        "sys.modules.setdefault(name, types.ModuleType(name))\n"
    ),
    # SGLang imports these kernels, which have no AVX2 build, but does not call them on this path.
    "sgl_kernel/__init__.py": """\
def __getattr__(kernel):
    if kernel.startswith("__"):
        raise AttributeError(kernel)

    def refuse(*_args, **_kwargs):
        raise NotImplementedError(f"the lab has no CPU build of sgl_kernel.{kernel}")

    return refuse
""",
    # The Mooncake sender's host-tensor path pins memory, which needs CUDA.
    "lab_mooncake.py": """\
def avoid_pinned_memory():
    from sglang.srt.disaggregation.mooncake import conn

    conn.MooncakeKVSender.supports_host_tensor_indices = False
""",
    "lab_mooncake-0.dist-info/METADATA": "Metadata-Version: 2.1\nName: lab_mooncake\nVersion: 0\n",
    "lab_mooncake-0.dist-info/entry_points.txt": (
        "[sglang.srt.plugins]\nlab_mooncake = lab_mooncake:avoid_pinned_memory\n"
    ),
}


@dataclass(frozen=True)
class Recipe:
    through_pip: list[str]
    with_dependencies: list[str]
    without_dependencies: list[str]
    shims: dict[str, str]


def recipe_for(version: str) -> Recipe:
    if version not in PINS:
        raise LabError(f"the lab has no recipe for SGLang {version}, only {', '.join(VERSIONS)}")
    return Recipe(
        # pip finds a CPU build of torch where one is configured; uv reads none of pip's settings.
        through_pip=[TORCH, "uv"],
        # Naming torch again makes uv keep whichever build pip chose.
        with_dependencies=[TORCH, *PINS[version].split(), *IMPORTED.split()],
        without_dependencies=[f"sglang=={version}", *COMPANIONS.split()],
        shims=SHIMS,
    )
