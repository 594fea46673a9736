"""Train a small model on JPEGs fetched from a slow local server. Needs no network."""

import argparse
import asyncio
import contextlib
import importlib.util
import io
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from anyio.from_thread import start_blocking_portal
from torch import nn

import aioloader
from aioloader.executors.portals import new_loop
from aioloader.media import load_image
from aioloader.service.server import serve_http
from aioloader.tensors.device import resolve_device

_SIDE = 32
_CREDIT = (
    "Images: Optical Recognition of Handwritten Digits, by E. Alpaydin and C. Kaynak "
    "(UCI Machine Learning Repository), as scikit-learn ships it."
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--epochs", type=int, default=5, help="default: 5")
    parser.add_argument("--latency", type=float, default=20, help="milliseconds for each request (default: 20)")
    parser.add_argument("--device", default="auto", help="cuda, cuda:1, mps, cpu or auto (the default)")


def run(arguments: argparse.Namespace) -> int:
    if not all(map(importlib.util.find_spec, ("PIL", "simplejpeg", "sklearn"))):
        raise aioloader.LoaderError(
            "it needs Pillow, simplejpeg and scikit-learn: install aioloader with its [demo] extra"
        )
    try:
        device = resolve_device(arguments.device)
    except ValueError as error:
        raise aioloader.LoaderError(str(error)) from None
    jpegs, labels = _digits()
    print(_CREDIT)
    with _serving(jpegs, arguments.latency / 1000) as address:
        print(f"Serving {len(jpegs):,} JPEGs at {address}, {arguments.latency:g} ms each; training on {device}.")
        samples = [(f"{address}/{number}.jpg", label) for number, label in enumerate(labels)]
        asyncio.run(_train(samples, arguments.epochs, device))
    return 0


def _digits() -> tuple[list[bytes], list[int]]:
    from PIL import Image
    from sklearn.datasets import load_digits

    digits, jpegs = load_digits(), []
    for pixels in digits.images:
        image = Image.fromarray((pixels * 255 / 16).astype(np.uint8)).resize((2 * _SIDE, 2 * _SIDE))
        image.save(file := io.BytesIO(), "JPEG")
        jpegs.append(file.getvalue())
    return jpegs, digits.target.tolist()


@contextlib.contextmanager
def _serving(jpegs: Sequence[bytes], latency: float) -> Iterator[str]:
    """The server has its own thread, as a remote one would not stop during a training step."""
    from aiohttp import web

    async def answer(request: web.Request) -> web.Response:
        await asyncio.sleep(latency)
        return web.Response(body=jpegs[int(request.match_info["number"])], content_type="image/jpeg")

    server = serve_http({r"/{number:\d+}.jpg": answer}, "127.0.0.1", 0)
    options = {"loop_factory": new_loop}
    with start_blocking_portal("asyncio", options) as portal, portal.wrap_async_context_manager(server) as port:
        yield f"http://127.0.0.1:{port}"


def decode(sample: tuple[bytes, int]) -> tuple[Any, int]:
    return load_image(sample[0], _SIDE, mode="grey"), sample[1]


def _loader(samples: list[tuple[str, int]], device: torch.device, *, progress: bool) -> aioloader.Loader[Any]:
    pipeline = aioloader.source(samples).shuffle().fetch(field=0, storage={"proxy": ""}).map(decode).batch(32)
    return aioloader.Loader(pipeline, workers="auto", device=device, progress=progress)


async def _train(samples: list[tuple[str, int]], epochs: int, device: torch.device) -> None:
    torch.manual_seed(0)
    model = nn.Sequential(
        *(nn.Conv2d(1, 16, 5, stride=2), nn.ReLU(), nn.Conv2d(16, 32, 3, stride=2), nn.ReLU()),
        *(nn.Flatten(), nn.Linear(32 * 6 * 6, 10)),
    ).to(device)
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
    held_out = samples[::5]
    async with _loader([each for at, each in enumerate(samples) if at % 5], device, progress=True) as loader:
        for _ in range(epochs):
            async for images, labels in loader:
                optimizer.zero_grad()
                nn.functional.cross_entropy(model(images / 255), labels).backward()  # type: ignore[no-untyped-call]
                optimizer.step()
    async with _loader(held_out, device, progress=False) as checker:
        with torch.no_grad():
            right = sum([int((model(images / 255).argmax(1) == labels).sum()) async for images, labels in checker])
    print(f"\naccuracy: {right / len(held_out):.1%} on {len(held_out)} held-out images\n\n{loader.stats()}")
