"""A program that embeds `sglang.Engine`, as Dynamo's worker does: `embedder.py ARGUMENTS`.

It passes what a test posts to `async_generate`. A script for the engine's environment.
"""

import gc
import multiprocessing
import os
import sys
from importlib.util import find_spec
from pathlib import Path
from unittest.mock import patch

from aiohttp import web


def serve(engine, arguments):
    async def generate(request):
        body = await request.json()
        try:
            reply = await engine.async_generate(**body)
            return web.json_response([each async for each in reply] if "stream" in body else reply)
        except ValueError as error:
            return web.Response(status=400, text=str(error))

    async def abort(request):
        engine.tokenizer_manager.abort_request((await request.json())["rid"])
        return web.Response()

    async def describe(_):
        port = arguments.disaggregation_bootstrap_port
        return web.json_response({"disaggregation_bootstrap_port": port})

    app = web.Application()
    app.add_routes([web.post("/generate", generate), web.post("/abort_request", abort)])
    app.add_routes([web.get("/server_info", describe)])
    web.run_app(
        app,
        host=arguments.host,
        port=arguments.port,
        loop=engine.loop,
        print=lambda _: print("fired up", flush=True),  # what the lab waits for
    )


if __name__ == "__main__":
    # It starts sooner without the collector, other models' code, and children that import again.
    gc.disable()
    models = Path(find_spec("sglang").origin).parent.glob("srt/models/*.py")
    os.environ["SGLANG_DISABLED_MODEL_ARCHS"] = ",".join({each.stem for each in models} - {"llama"})
    multiprocessing.set_start_method("fork")
    with patch.object(multiprocessing, "set_start_method"):
        import sglang
        from sglang.srt.server_args import prepare_server_args

        arguments = prepare_server_args(sys.argv[1:])
        engine = sglang.Engine(server_args=arguments)
    serve(engine, arguments)
