"""One streamed, tool-calling turn with each SDK: `python sdk_turns.py NAME URL KEY`."""

import asyncio
import sys

MODEL, RESULT = "mock-model", "forty-42-two"
USER = {"role": "user", "content": "Look it up."}
SCHEMA = {"type": "object", "properties": {}, "additionalProperties": False}
FUNCTION = {"name": "look_up", "parameters": SCHEMA, "strict": True}


def openai_chat(url, key):
    import openai

    client = openai.OpenAI(base_url=f"{url}/v1", api_key=key, max_retries=0)

    def say(*messages):
        tools = [{"type": "function", "function": FUNCTION}]
        with client.chat.completions.stream(model=MODEL, messages=messages, tools=tools) as stream:
            return stream.get_final_completion().choices[0].message

    said = say(USER)
    result = {"role": "tool", "tool_call_id": said.tool_calls[0].id, "content": RESULT}
    return say(USER, said, result).content


def openai_responses(url, key):
    import openai

    client = openai.OpenAI(base_url=f"{url}/v1", api_key=key, max_retries=0)

    def say(**fields):
        tools = [{"type": "function", **FUNCTION}]
        with client.responses.stream(model=MODEL, tools=tools, **fields) as stream:
            return stream.get_final_response()

    first = say(input=[USER], truncation="auto")
    result = {"type": "function_call_output", "call_id": first.output[-1].call_id, "output": RESULT}
    second = say(input=[result], previous_response_id=first.id)
    earlier = client.responses.retrieve(second.id).previous_response_id
    assert client.responses.retrieve(earlier).output[-1].type == "function_call"
    client.responses.delete(first.id)
    return second.output_text


def anthropic_messages(url, key):
    import anthropic

    client = anthropic.Anthropic(base_url=url, api_key=key, max_retries=0)
    common = {"model": MODEL, "tools": [{"name": "look_up", "input_schema": SCHEMA}]}

    def say(*messages):
        assert client.messages.count_tokens(messages=messages, **common).input_tokens
        with client.messages.stream(messages=messages, max_tokens=99, **common) as stream:
            return stream.get_final_message().content

    said = say(USER)
    result = {"type": "tool_result", "tool_use_id": said[0].id, "content": RESULT}
    turns = {"role": "assistant", "content": said}, {"role": "user", "content": [result]}
    return say(USER, *turns)[0].text


def agents_runner(url, key):
    import agents
    import openai

    agents.set_tracing_disabled(True)
    client = openai.AsyncOpenAI(base_url=f"{url}/v1", api_key=key, max_retries=0)

    @agents.function_tool
    def look_up() -> str:
        return RESULT

    async def run():
        model = agents.OpenAIResponsesModel(MODEL, client)
        agent = agents.Agent(name="clerk", instructions="Be brief.", model=model, tools=[look_up])
        result = agents.Runner.run_streamed(agent, USER["content"])
        async for _ in result.stream_events():
            pass
        return result.final_output

    return asyncio.run(run())


if __name__ == "__main__":
    print(globals()[sys.argv[1]](*sys.argv[2:]))
