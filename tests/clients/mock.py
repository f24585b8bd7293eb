"""An upstream that calls one tool and then repeats its result, and a gateway in front of it."""

import base64
import json
import socket
import zlib
from contextlib import AsyncExitStack, asynccontextmanager
from types import SimpleNamespace

import aiohttp
from aiohttp import web
from aiohttp.test_utils import TestServer

from kvfence.gateway.access_log import AccessLog
from kvfence.gateway.config import load
from kvfence.gateway.worker import Worker
from tests.gateway.rig import KEYS, configuration
from tests.gateway.sockets import until

MODEL = "mock-model"
RESULT = "forty-42-two"  # in no prompt: only running the command spells it
COMMAND = "echo forty-$((6*7))-two"
ARGUMENTS = {
    "exec_command": {"cmd": COMMAND},
    "shell_command": {"command": COMMAND},
    "Bash": {"command": COMMAND},
    "look_up": {},
}
SETTINGS = "verify_salt = false\nmax_input_tokens = 60000"


def packed(text):
    """Reasoning as SGLang hands it to a client that stores nothing."""
    return "sglang-reasoning-v1." + base64.urlsafe_b64encode(zlib.compress(text.encode())).decode()


def _turn(body):
    """The tool to call with its arguments, or None and the text to say."""
    if RESULT in json.dumps(body):
        return None, f"The tool said {RESULT}."
    names = (tool.get("function", tool).get("name") for tool in body.get("tools") or ())
    name = next(filter(ARGUMENTS.__contains__, names), None)
    return name, json.dumps(ARGUMENTS[name]) if name else "No tool."


def _stream(events, end=""):
    lines = (
        (f"event: {event['type']}\n" if "type" in event else "") + f"data: {json.dumps(event)}\n\n"
        for event in events
    )
    return web.Response(text="".join(lines) + end, content_type="text/event-stream")


def _chat(body):
    name, text = _turn(body)
    function = {"name": name, "arguments": text}
    call = {"index": 0, "id": "call_1", "type": "function", "function": function}
    delta = {"role": "assistant"} | ({"tool_calls": [call]} if name else {"content": text})
    head = {"id": "c", "object": "chat.completion.chunk", "created": 1, "model": MODEL}
    choices = ({"delta": delta}, {"delta": {}, "finish_reason": "tool_calls" if name else "stop"})
    return _stream((head | {"choices": [{"index": 0} | c]} for c in choices), "data: [DONE]\n\n")


def _messages(body):
    name, text = _turn(body)
    block, delta = {"type": "text", "text": ""}, {"type": "text_delta", "text": text}
    if name:
        block = {"type": "tool_use", "id": "toolu_1", "name": name, "input": {}}
        delta = {"type": "input_json_delta", "partial_json": text}
    usage = {"input_tokens": 9, "output_tokens": 9}
    message = {"id": "msg_1", "type": "message", "role": "assistant", "model": MODEL}
    stop = {"stop_reason": "tool_use" if name else "end_turn", "stop_sequence": None}
    return _stream(
        [
            {"type": "message_start", "message": message | {"content": [], "usage": usage}},
            {"type": "content_block_start", "index": 0, "content_block": block},
            {"type": "content_block_delta", "index": 0, "delta": delta},
            {"type": "content_block_stop", "index": 0},
            {"type": "message_delta", "delta": stop, "usage": usage},
            {"type": "message_stop"},
        ]
    )


class Mock:
    def __init__(self):
        self.seen = []  # the method, path, headers and body of each request
        self.stored = {}
        self.usage = 20  # of each response

    def sent(self, path):
        """The last body on `path` that has a salt. The gateway's own counts have none."""
        bodies = [each.body for each in self.seen if each.path == path]
        return [body for body in bodies if "cache_salt" in body][-1]

    async def handle(self, request):
        path = request.path
        if path == "/v1/models":
            return web.json_response({"data": [{"id": MODEL}]})
        body = await request.json() if request.can_read_body else None
        self.seen.append(
            SimpleNamespace(method=request.method, path=path, headers=request.headers, body=body)
        )
        if path.startswith("/v1/responses/"):
            return self._stored(request.method, path.split("/")[3])
        if path.endswith(("/tokenize", "/count_tokens")):
            counted = [body.get(key) for key in ("prompt", "messages", "tools")]
            count = len(json.dumps(counted).split())
            return web.json_response({"count": count, "input_tokens": count})
        if path.endswith(("/detokenize", "/score", "/rerank")):
            return web.json_response({"served": path})
        routes = {
            "/v1/chat/completions": _chat,
            "/v1/messages": _messages,
            "/v1/responses": self._responses,
        }
        return routes[path](body) if path in routes else web.Response(status=404)

    def _stored(self, method, name):
        if name not in self.stored:
            return web.json_response({"error": {"message": f"no {name}"}}, status=404)
        if method == "DELETE":
            del self.stored[name]
            return web.json_response({"id": name, "object": "response", "deleted": True})
        return web.json_response(self.stored[name])

    def _responses(self, body):
        name, text = _turn(body)
        thought = {"type": "reasoning", "id": "rs_1", "summary": [], "status": "completed"}
        thought["content"] = [{"type": "reasoning_text", "text": "Hm."}]
        thought["encrypted_content"] = packed("Hm.")
        part = {"type": "output_text", "text": text, "annotations": [], "logprobs": []}
        item = {"type": "message", "id": "msg_1", "role": "assistant", "content": [part]}
        if name:
            item = {"type": "function_call", "id": "fc_1", "call_id": "call_1"}
            item |= {"name": name, "arguments": text}
        output = [thought, item | {"status": "completed"}]
        begun = {
            "id": f"resp_{len(self.seen)}",
            "object": "response",
            "created_at": 1,
            "model": MODEL,
            "status": "in_progress",
            "output": [],
            **{key: body.get(key) for key in ("previous_response_id", "instructions")},
        }
        usage = {
            "input_tokens": self.usage - 1,
            "output_tokens": 1,
            "total_tokens": self.usage,
            "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
            "output_tokens_details": {"reasoning_tokens": 0},
        }
        ended = begun | {"status": "completed", "output": output, "usage": usage}
        self.stored[ended["id"]] = ended
        if not body.get("stream"):
            return web.json_response(ended)
        events = [{"type": "response.created", "response": begun}]
        events += (
            {"type": f"response.output_item.{step}", "output_index": index, "item": each}
            for index, each in enumerate(output)
            for step in ("added", "done")
        )
        events.append({"type": "response.completed", "response": ended})
        return _stream(event | {"sequence_number": n} for n, event in enumerate(events))


@asynccontextmanager
async def gateway(folder, settings=SETTINGS, tenant=""):
    """A gateway in this process. The caller sets KVFENCE_SECRET."""
    mock, app = Mock(), web.Application(client_max_size=2**25)
    app.router.add_route("*", "/{path:.*}", mock.handle)
    async with AsyncExitStack() as stack:
        server = await stack.enter_async_context(TestServer(app))
        upstream = f"http://127.0.0.1:{server.port}"
        path = folder / "kvfence.toml"
        path.write_text(configuration({upstream: settings}, tenant=tenant))
        log = AccessLog(stack.enter_context((folder / "log").open("w")).fileno())
        stack.callback(log.close)
        worker = Worker(path, load(path), log)
        sockets = [socket.create_server(("127.0.0.1", 0)) for _ in range(2)]
        url = f"http://127.0.0.1:{sockets[0].getsockname()[1]}"
        await stack.enter_async_context(worker.serving(*sockets))
        http = await stack.enter_async_context(aiohttp.ClientSession())
        [backend] = worker.pipeline.snapshot.fleet.backends
        await until(lambda: not backend.admission.not_ready)

        async def ask(path, body=None, method="POST", tenant="acme"):
            """The status, and the reply's JSON or a stream's events."""
            headers = {"authorization": f"Bearer {KEYS.get(tenant, tenant)}"}
            async with http.request(method, url + path, json=body, headers=headers) as reply:
                text = await reply.text()
            events = [line[6:] for line in text.splitlines() if line.startswith("data: {")]
            return reply.status, list(map(json.loads, events)) or json.loads(text)

        yield SimpleNamespace(url=url, upstream=upstream, mock=mock, ask=ask, backend=backend)
