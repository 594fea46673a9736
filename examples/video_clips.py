"""Random clips from videos on an HTTP server, which sends only the ranges around each clip.

The script makes its own videos and serves them on a free port. A bucket's URLs work in the same way.
"""

import asyncio
import socket
import tempfile
from pathlib import Path

import av
import numpy as np
import torch
from aiohttp import web

import aioloader
from aioloader.media import load_video

VIDEOS = 4


def write_video(path: Path, label: int) -> None:
    """40 seconds of noise, whose brightness tells its label."""
    random = np.random.default_rng(label)
    with av.open(path, "w") as container:
        stream = container.add_stream(
            "libx264", 25, {"preset": "ultrafast", "g": "25", "qp": "5"}, width=128, height=96
        )
        for _ in range(25 * 40):
            pixels = random.integers(60 * label, 60 * label + 60, (96, 128, 3), np.uint8)
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, "rgb24")))
        container.mux(stream.encode())


def load(sample: tuple[str, int]) -> tuple[torch.Tensor, int]:
    url, label = sample
    return load_video(url, frames=8, fps=5, start="random", size=64, crop="random", flip=True), label


async def main(folder: Path) -> None:
    sent = []

    async def count(request: web.Request, response: web.StreamResponse) -> None:
        sent.append(response.content_length or 0)

    app = web.Application()
    app.router.add_static("/", folder)
    app.on_response_prepare.append(count)
    await (runner := web.AppRunner(app)).setup()
    listener = socket.create_server(("127.0.0.1", 0))
    await web.SockSite(runner, listener).start()

    samples = [(f"http://127.0.0.1:{listener.getsockname()[1]}/{label}.mp4", label) for label in range(VIDEOS)]
    # Each call waits for the network as well as decoding, so more of them run than there are cores.
    batches = aioloader.source(samples).shuffle().map(load, concurrency=8).batch(2)
    try:
        async with aioloader.Loader(batches, seed=0) as loader:
            async for clips, labels in loader:
                guesses = clips.float().mean((1, 2, 3, 4)) // 60
                print(f"clips {tuple(clips.shape)}, {int((guesses == labels).sum())} of 2 match their labels")
    finally:
        await runner.cleanup()
    stored = sum(path.stat().st_size for path in folder.iterdir())
    print(f"{len(sent)} requests fetched {sum(sent) / stored:.0%} of {stored / 1e6:.0f} MB")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        for number in range(VIDEOS):
            write_video(Path(temporary, f"{number}.mp4"), number)
        asyncio.run(main(Path(temporary)))
