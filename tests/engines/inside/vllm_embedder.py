"""A program that embeds vLLM's `AsyncLLM`, as Dynamo's worker does: `serve FOLDER ARGUMENTS`.

It passes what a test posts to `generate`. A module for the engine's environment.
"""

import asyncio
import uuid

from aiohttp import web
from vllm import SamplingParams
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.exceptions import VLLMClientError
from vllm.utils.argparse_utils import FlexibleArgumentParser
from vllm.v1.engine.async_llm import AsyncLLM


async def serve(arguments):
    config = AsyncEngineArgs.from_cli_args(arguments).create_engine_config()
    llm = AsyncLLM.from_vllm_config(config)

    async def generate(request):
        body = await request.json()
        prompt = {"prompt_token_ids": body["token_ids"]}
        prompt |= {"cache_salt": f"tagged:{body['salt']}"} if body["salt"] else {}
        sampling = SamplingParams(temperature=0, ignore_eos=True, **body["sampling"])
        try:
            *_, last = [each async for each in llm.generate(prompt, sampling, uuid.uuid4().hex)]
        except VLLMClientError as error:  # which Dynamo turns into a 400
            return web.Response(status=400, text=str(error))
        reply = {"tokens": list(last.outputs[0].token_ids), "cached": last.num_cached_tokens}
        return web.json_response(reply | {"kv_transfer_params": last.kv_transfer_params})

    async def health(_):
        await llm.check_health()
        return web.Response()

    async def reset(_):
        """False while any block is in use, as one that prefill keeps for decode is."""
        return web.json_response(await llm.reset_prefix_cache())

    app = web.Application()
    app.add_routes([web.post("/generate", generate), web.post("/reset", reset)])
    app.add_routes([web.get("/health", health)])
    await (runner := web.AppRunner(app)).setup()
    await web.TCPSite(runner, arguments.host, arguments.port).start()
    await asyncio.Event().wait()


if __name__ == "__main__":
    parser = AsyncEngineArgs.add_cli_args(FlexibleArgumentParser())
    parser.add_argument("words", nargs=2)
    parser.add_argument("--host")
    parser.add_argument("--port", type=int)
    known, _ = parser.parse_known_args()
    known.model = known.words[1]
    asyncio.run(serve(known))
