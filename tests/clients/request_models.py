"""Compare the gateway's tables with the request models of an SDK or an engine.

Run as a script in an engine's own Python, it names what the tables lack and exits with 1.
"""

import importlib
import importlib.util
import sys
import typing

import typing_extensions

from kvfence.catalog.routes import Policy, field_table, refused_types

# For each package: a table, then a module and its classes that are read with that table.
MODELS = {
    "openai": [
        ("completions", "types.completion_create_params", "CompletionCreateParamsStreaming"),
        ("chat", "types.chat.completion_create_params", "CompletionCreateParamsStreaming"),
        ("responses", "types.responses.response_create_params", "ResponseCreateParamsStreaming"),
        ("embeddings", "types.embedding_create_params", "EmbeddingCreateParams"),
        # Clients send replies back as history.
        ("chat_message", "types.chat", "ChatCompletionMessage"),
        ("item", "types.responses", "ResponseOutputItem"),
    ],
    "anthropic": [
        ("messages", "types.message_create_params", "MessageCreateParamsStreaming"),
        ("messages", "types.beta.message_create_params", "MessageCreateParamsStreaming"),
        ("count_tokens", "types.message_count_tokens_params", "MessageCountTokensParams"),
        ("count_tokens", "types.beta.message_count_tokens_params", "MessageCountTokensParams"),
        ("block", "types", "ContentBlock"),
    ],
    "sglang": [
        ("completions", "srt.entrypoints.openai.protocol", "CompletionRequest"),
        ("chat", "srt.entrypoints.openai.protocol", "ChatCompletionRequest"),
        ("responses", "srt.entrypoints.openai.protocol", "ResponsesRequest"),
        ("embeddings", "srt.entrypoints.openai.protocol", "EmbeddingRequest"),
        ("tokenize", "srt.entrypoints.openai.protocol", "TokenizeRequest"),
        ("detokenize", "srt.entrypoints.openai.protocol", "DetokenizeRequest"),
        ("score", "srt.entrypoints.openai.protocol", "ScoringRequest"),
        ("rerank", "srt.entrypoints.openai.protocol", "V1RerankReqInput"),
        ("chat_message", "srt.entrypoints.openai.protocol", "ChatMessage"),
        ("messages", "srt.entrypoints.anthropic.protocol", "AnthropicMessagesRequest"),
        ("count_tokens", "srt.entrypoints.anthropic.protocol", "AnthropicCountTokensRequest"),
    ],
    "vllm": [
        ("completions", "entrypoints.openai.completion.protocol", "CompletionRequest"),
        ("chat", "entrypoints.openai.chat_completion.protocol", "ChatCompletionRequest"),
        ("chat_message", "entrypoints.openai.chat_completion.protocol", "ChatMessage"),
        ("responses", "entrypoints.openai.responses.protocol", "ResponsesRequest"),
        ("embeddings", "entrypoints.pooling.embed.protocol", "EmbeddingCompletionRequest"),
        ("embeddings", "entrypoints.pooling.embed.protocol", "EmbeddingChatRequest"),
        ("tokenize", "entrypoints.serve.tokenize.protocol", "TokenizeRequest"),
        ("detokenize", "entrypoints.serve.tokenize.protocol", "DetokenizeRequest"),
        ("score", "entrypoints.pooling.scoring.protocol", "ScoreRequest"),
        ("rerank", "entrypoints.pooling.scoring.protocol", "RerankRequest"),
        ("messages", "entrypoints.anthropic.protocol", "AnthropicMessagesRequest"),
        ("count_tokens", "entrypoints.anthropic.protocol", "AnthropicCountTokensRequest"),
    ],
}


def unclassified(package):
    gaps, seen = set(), set()
    for table, module, name in MODELS[package]:
        model = getattr(importlib.import_module(f"{package}.{module}"), name)
        gaps.update(compare(model, table, seen))
    return sorted(gaps)


def compare(annotation, name, seen):
    """Yield each field, type and choice of `annotation` on which table `name` has no rule."""
    for model in _leaves(annotation):
        if (fields := _fields(model)) is None or (model, name) in seen:
            continue
        seen.add((model, name))
        if not (variants := field_table(name).variants):
            yield from _compare_fields(fields, name, seen)
            continue
        kinds = _strings(fields.get("type"))
        for kind in kinds or [""]:
            if kind not in variants:
                if not refused_types(name).fullmatch(kind):
                    yield f"{name}: the type {kind!r}"
            elif len(kinds) < 3:
                yield from _compare_fields(fields, variants[kind], seen)
            elif not any(map(refused_types(name).fullmatch, kinds)):
                # One class for every type: a field needs a rule under any of them.
                tables = list(map(field_table, variants.values()))
                known = {key for table in tables for key in (*table.fields, *table.ignored)}
                yield from (f"{name}.{key}" for key in fields.keys() - known)


def _compare_fields(fields, name, seen):
    rules = field_table(name).fields
    for key, annotation in fields.items():
        if key not in rules:
            if key not in field_table(name).ignored:
                yield f"{name}.{key}"
        elif rules[key].table:
            yield from compare(annotation, rules[key].table, seen)
        elif rules[key].rule is Policy.CHOICE:
            for value in set(_strings(annotation)) - set(rules[key].choices):
                if not refused_types(f"{name}.{key}").fullmatch(value):
                    yield f"{name}.{key}: the value {value!r}"


def _leaves(annotation):
    """The classes and literal values inside unions, lists and aliases."""
    if hasattr(annotation, "__value__"):
        yield from _leaves(annotation.__value__)
    elif arguments := typing.get_args(annotation):
        annotated = typing.get_origin(annotation) is typing.Annotated
        for argument in arguments[:1] if annotated else arguments:
            yield from _leaves(argument)
    else:
        yield annotation


def _strings(annotation):
    return [leaf for leaf in _leaves(annotation) if isinstance(leaf, str)]


def _fields(model):
    if typing_extensions.is_typeddict(model):
        return typing_extensions.get_type_hints(model)
    if isinstance(model, type) and hasattr(model, "model_fields"):
        model.model_rebuild(raise_errors=False)
        return {field.alias or key: field.annotation for key, field in model.model_fields.items()}
    return None


if __name__ == "__main__":
    [engine] = filter(importlib.util.find_spec, ("sglang", "vllm"))
    if gaps := unclassified(engine):
        sys.exit("\n".join([f"routes.toml has no rule for these of {engine}:", *gaps]))
    print(f"routes.toml has a rule for every field of {engine}'s requests")
