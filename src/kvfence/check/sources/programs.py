"""Which program a command or an image starts."""

import re
from collections.abc import Sequence

from kvfence.catalog import engines
from kvfence.check.facts import Fact, Presumed, Program
from kvfence.check.sources.words import Env, Word, known, text_of

# Like a file of its settings, a command that prepares a gateway stands for that gateway.
_GATEWAY = {f"kvfence gateway{v}": Program.GATEWAY for v in ("", " init", " validate", " key")}
_MODULES = {
    "sglang.launch_server": Program.SGLANG,
    "dynamo.sglang": Program.SGLANG,
    "sglang_router.launch_server": Program.SGLANG,  # workers, with a router in the same process
    "vllm.entrypoints.openai.api_server": Program.VLLM,
    "vllm.entrypoints.api_server": Program.VLLM,
    "vllm.entrypoints.cli.main serve": Program.VLLM,
    "dynamo.vllm": Program.VLLM,
    "dynamo.frontend": Program.DYNAMO,
    "sglang_router.launch_router": Program.SGLANG_ROUTER,
    "sglang.srt.disaggregation.mini_lb": Program.SGLANG_ROUTER,
    "smg.launch_router": Program.SMG,
    "vllm_router.launch_router": Program.VLLM_ROUTER,
    **_GATEWAY,
}
_COMMANDS = {
    "sglang serve": Program.SGLANG,
    "vllm serve": Program.VLLM,
    **_GATEWAY,
    "sglang-router launch": Program.SGLANG_ROUTER,
    "sglang-router": Program.SGLANG_ROUTER,
    "sgl-model-gateway launch": Program.SGLANG_ROUTER,
    "sgl-model-gateway": Program.SGLANG_ROUTER,
    "vllm-router": Program.VLLM_ROUTER,
    # Two packages install these, so only the image can say which this is.
    **{
        f"{name} {verb}".strip(): Program.OTHER_ROUTER
        for name in ("smg", "amg")
        for verb in ("launch", "server", "serve", "")
    },
}
# By the last part of an image's name: what its entry point starts.
_ENTRY_POINTS = (
    (r"vllm-openai(-\w+)?|vllm-cpu-release-repo|llm-d(-(cuda|rocm|xpu|cpu|aws))?(-dev)?", "vllm"),
    (r"sglang-router|sgl-model-gateway", "sglang-router"),
    (r"smg", "smg"),
    (r"vllm-router", "vllm-router"),
    (r"llm-d-routing-sidecar|lmstack-router", "router"),
)
# Images whose tag is the program's own release, under any registry that mirrors them.
_OWN_IMAGES = {
    Program.SGLANG: r"lmsysorg[/_-]sglang",
    Program.VLLM: r"vllm[/_-]vllm-openai(-\w+)?",
    Program.SGLANG_ROUTER: r"lmsysorg[/_-](sglang-router|sgl-model-gateway)",
    Program.SMG: r"lightseekorg/smg",
    Program.VLLM_ROUTER: r"vllm[/_-]vllm-router",
    Program.DYNAMO: r"ai-dynamo/(\w+-runtime|dynamo-frontend)",
}
# A word in the name of a mirror's or a fork's image.
_NAMED_AFTER = {
    Program.SGLANG: r"sglang|sgl",
    Program.VLLM: r"vllm",
    Program.SGLANG_ROUTER: r"(?:sglang|sgl)[-_]router|sgl-model-gateway",
    Program.SMG: r"smg",
    Program.VLLM_ROUTER: r"vllm[-_]router",
    Program.DYNAMO: r"dynamo",
}
# Products that hold an engine, and are tagged with release numbers of their own.
_OTHER_PRODUCT = re.compile(
    r"dynamo|(?:sglang|vllm)-runtime|nvcr\.io|nvidia/|lmcache|llm-d|kserve|kaito|kubeai|-mock"
    r"|\bray\b|rayproject|anyscale|triton|redhat|rhaii|rhoai|rhel|modh/|opendatahub|runpod"
    r"|gaudi|habana|spyre|neuron|omni|scaler|-jax"
)
_NO_ENGINE = re.compile(
    r"router|gateway|operator|exporter|controller|bench|scheduler|sidecar|-sim\b|dashboard"
)
_ENGINE_NAME = re.compile(r"sglang|vllm|\bsgl\b|llm-d-(?:cuda|rocm|xpu|cpu|aws|hpu|dev)")
RELEASE = r"\d{1,4}\.\d{1,4}\.\d{1,4}(?:\.\d{1,4})?(?:\.?(?:post|rc)\d{1,4})?"
_PYTHON = re.compile(r"python[\d.]*")
_REQUIREMENT = re.compile(
    r"((?:sglang|vllm)(?:[-_]router)?|smg|ai[-_]dynamo)(?:\[[^]]*\])?([=<>~!@ ].*)?"
)


def base_name(word: Word) -> str:
    return text_of(word).rpartition("/")[2]


def _split(image: Fact[str] | None) -> tuple[str, str]:
    reference = image.value.partition("@")[0] if image else ""
    folder, slash, last = reference.rpartition("/")
    name, _, tag = last.partition(":")
    return folder + slash + name, tag


def entry_point(image: Fact[str] | None) -> Program | None:
    name = _split(image)[0].rpartition("/")[2]
    return next((Program(p) for pattern, p in _ENTRY_POINTS if re.fullmatch(pattern, name)), None)


def is_engine_image(image: Fact[str] | None) -> bool:
    if program := entry_point(image):
        return program.is_engine
    return bool(_ENGINE_NAME.search(_split(image)[0])) and not is_other_image(image)


def is_other_image(image: Fact[str] | None) -> bool:
    """Whether its name says that it holds something beside an engine, such as an operator."""
    return bool(_NO_ENGINE.search(_split(image)[0].rpartition("/")[2].lower()))


def image_version(image: Fact[str] | None, program: Program) -> Fact[str] | None:
    """The release in an image's tag. It is `Presumed` unless the image is the program's own."""
    name, tag = _split(image)
    if not image or program not in _OWN_IMAGES or re.search("nightly|dev", tag):
        return None
    tag = re.sub(r"(?<=\d)[-_](?=(?:rc|post)\d)", ".", tag)
    release = re.fullmatch(rf"v?({RELEASE})(?:[-_.].*)?", tag)
    if release and re.search(rf"(?:^|/){_OWN_IMAGES[program]}$", name):
        return Fact(release[1], image.at)
    word = rf"(?<![a-z])(?:{_NAMED_AFTER[program]})(?![a-uw-z])"
    if spelt := re.search(rf"{word}[-_]?v?({RELEASE})(?![\da-z])", tag):  # rocm7.0_vllm_0.11.1
        release = spelt
    elif (
        not re.search(word, name.rpartition("/")[2])
        or _OTHER_PRODUCT.search(name)
        or (program.is_engine and is_other_image(image))
    ):
        return None
    number = engines.release(release[1]) if release else None
    # A number that no release has reached is the builder's own.
    if not release or number is None or engines.is_newer(program.value, number):
        return None
    return Presumed(release[1], image.at)


def identify(words: Sequence[Word], image: Fact[str] | None) -> tuple[Program, int] | None:
    """Return the program that `words` start with, and how many of them name it."""
    texts = [text_of(word) for word in words[:12]]
    command, table, at = base_name(words[0]), _COMMANDS, 0
    if _PYTHON.fullmatch(command) or (not known(command) and "-m" in texts[1:3]):
        at = 1
        while at < len(texts) and texts[at].startswith("-") and texts[at] not in ("-m", "-c"):
            at += 2 if texts[at] in ("-X", "-W") else 1
        if texts[at : at + 1] == ["-m"]:
            table, at = _MODULES, at + 1
        if at >= len(texts):
            return None
        command = base_name(words[at])  # a module, or the console script that `ps` shows
    for phrase in ([command, *texts[at + 1 : at + size]] for size in (3, 2, 1)):
        program = table.get(" ".join(phrase))
        if program is Program.OTHER_ROUTER and command in ("smg", "amg"):
            packaged = entry_point(image)
            program = packaged if packaged in (Program.SMG, Program.SGLANG_ROUTER) else program
        if program:
            return program, at + len(phrase)
    return None


def dynamo_defaults(env: Env) -> list[Word]:
    """The role flags that `dynamo.vllm` takes from its environment, unless its arguments differ."""
    words: list[Word] = []
    if mode := env.get("DYN_VLLM_DISAGGREGATION_MODE"):
        words += [Fact("--disaggregation-mode", mode.at), mode]
    for role in ("prefill", "decode"):
        switch = env.get(f"DYN_VLLM_IS_{role.upper()}_WORKER")
        if switch and text_of(switch).lower() in ("true", "1", "yes", "on"):
            words.append(Fact(f"--is-{role}-worker", switch.at))
    return words


def pinned(words: Sequence[Word]) -> dict[str, Fact[str] | None]:
    """Return the releases that a `pip install` leaves, by program; None where it does not say."""
    texts = [text_of(word) for word in words]
    if "install" not in texts or not any(re.search(r"\bpip[\d.]*$", text) for text in texts):
        return {}
    pins: dict[str, Fact[str] | None] = {}
    for word, text in zip(words, texts, strict=True):
        if found := _REQUIREMENT.fullmatch(text):
            release = re.fullmatch(rf"==({RELEASE})(?:\+\w+)?", found[2] or "")
            if release or found[2] or {"-U", "--upgrade"} & set(texts):
                program = found[1].replace("_", "-").removeprefix("ai-")
                pins[program] = Fact(release[1], word.at) if release else None
    return pins
