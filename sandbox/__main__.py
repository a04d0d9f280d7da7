"""`python -m sandbox`: the stand-ins alone, the whole demo, or what they download."""

import argparse
import asyncio
import errno
import os
import signal
import sys
from collections.abc import Coroutine
from contextlib import suppress
from importlib.util import find_spec
from os.path import expanduser
from urllib.parse import urlsplit

from sandbox.cache import MODELS, ModelUnavailable

DEMO_EXTRA = ["filelock", "gguf", "googleapiclient", "huggingface_hub", "rattler", "safetensors"]
STOP_SIGNALS = [signal.SIGINT, signal.SIGTERM, signal.SIGHUP]


def main() -> None:
    args = parser().parse_args()
    if not all(find_spec(module) for module in DEMO_EXTRA):
        sys.exit(
            "This needs the demo extra. Install again as 'gemma-ops[demo] @ URL', with your git+ "
            "or file:// URL. In a clone, run make setup."
        )
    try:
        args.run(args)
    except ModelUnavailable as error:
        sys.exit(str(error))


def parser() -> argparse.ArgumentParser:
    top = argparse.ArgumentParser(prog="python -m sandbox")
    commands = top.add_subparsers(dest="command", required=True)

    def add_server(name: str, prog: str, about: str) -> argparse._MutuallyExclusiveGroup:
        server = commands.add_parser(name, prog=prog, help=about, description=about)
        server.set_defaults(run=run_servers)
        server.add_argument("--port", type=port, default=0, help="default: a free one")
        model = server.add_mutually_exclusive_group()
        model.add_argument(
            "--model-url", type=base_url, metavar="URL", help="an OpenAI-compatible server of yours"
        )
        model.add_argument(
            "--vllm", metavar="PROGRAM", type=expanduser, help="boot this real vLLM on the CPU"
        )
        server.add_argument(
            "--weights", choices=["tiny-gemma4", "smollm2"], help="what --vllm serves"
        )
        return model

    add_server("serve", "gemma-ops sandbox", "Serve stand-ins for Slack and Google Cloud")
    add_server("demo", "gemma-ops demo", "Run the whole product in a browser page").add_argument(
        "--no-model", action="store_true", help="download nothing, and answer with filler text"
    )
    fetch = commands.add_parser("fetch-model", help="Put a model and llama.cpp in the cache")
    fetch.add_argument("model", choices=MODELS)
    fetch.set_defaults(run=fetch_model)
    fetch = commands.add_parser("fetch-vllm", help="Put a CPU vLLM and its weights in the cache")
    fetch.add_argument("--weights-only", action="store_true", help="for a vLLM of your own")
    fetch.set_defaults(run=fetch_vllm)
    return top


def port(text: str) -> int:
    if not text.isdecimal() or int(text) > 65535:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number from 0 to 65535")
    return int(text)


def base_url(text: str) -> str:
    parts = urlsplit(text)
    if parts.scheme not in ("http", "https") or not parts.hostname:
        raise argparse.ArgumentTypeError(f"{text!r} is not a URL like http://127.0.0.1:8000/v1")
    return text.rstrip("/") + ("" if parts.path.strip("/") else "/v1")


def fetch_model(args: argparse.Namespace) -> None:
    from sandbox.demo.model.fetch import fetch

    clean_up_when_signalled()
    fetch(MODELS[args.model])
    # rattler's threads cannot be joined, and now and then crash a Python that is shutting down.
    sys.stdout.flush()
    os._exit(0)


def fetch_vllm(args: argparse.Namespace) -> None:
    from sandbox.vllm.install import install
    from sandbox.vllm.weights import WEIGHTS, fetch_weights

    clean_up_when_signalled()
    program = None if args.weights_only else install()
    for weights in WEIGHTS:
        fetch_weights(weights)
    if program:
        print(program)


def clean_up_when_signalled() -> None:
    """Exits by an exception, so that whatever is half made is removed."""
    for number in STOP_SIGNALS:
        signal.signal(number, lambda received, _: sys.exit(128 + received))


def run_servers(args: argparse.Namespace) -> None:
    from sandbox.demo.processes import ChildFailed

    if args.weights and args.vllm is None:
        sys.exit("--weights needs --vllm.")
    try:
        asyncio.run(until_signalled(servers(args)))
    except ChildFailed as error:
        sys.exit(str(error))
    except OSError as error:
        if error.errno not in (errno.EADDRINUSE, errno.EACCES) or error.filename:
            raise
        sys.exit(f"Port {args.port} is taken or not allowed. Choose another, or leave out --port.")


async def servers(args: argparse.Namespace) -> None:
    from sandbox.demo import run
    from sandbox.vllm.program import find_vllm
    from sandbox.vllm.weights import fetch_weights

    vllm = None
    if args.vllm is not None:
        vllm = await find_vllm(args.vllm, args.weights or "tiny-gemma4")
        await asyncio.to_thread(fetch_weights, vllm.weights)
        print("Servers boot real vLLM with the product's arguments, except that:")
        print(*(f"  {change}" for change in vllm.changes), sep="\n")
    if args.command == "serve":
        await run.serve(args.port, args.model_url, vllm)
    else:
        await run.demo(args.port, args.model_url, vllm, with_model=not args.no_model)


async def until_signalled(work: Coroutine[None, None, None]) -> None:
    task = asyncio.create_task(work)
    for number in STOP_SIGNALS:
        # Only once: a second Ctrl-C would cut short the stopping of the children.
        asyncio.get_running_loop().add_signal_handler(
            number, lambda: task.cancelling() or task.cancel()
        )
    with suppress(asyncio.CancelledError):
        await task


if __name__ == "__main__":
    main()
