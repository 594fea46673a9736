"""Train inside an asyncio program, save a checkpoint in mid-epoch, and go on from it in a new loader."""

import asyncio
import io
import tempfile
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from sklearn.datasets import load_digits  # UCI's handwritten digits, by E. Alpaydin and C. Kaynak

import aioloader


def write_images(folder: Path) -> list[dict]:
    digits = load_digits()
    for number, pixels in enumerate(digits.images):
        Image.fromarray((pixels * 15).astype(np.uint8)).save(folder / f"{number}.png")
    return [{"image": folder / f"{number}.png", "label": label} for number, label in enumerate(digits.target)]


def decode(sample: dict) -> dict:
    pixels = np.asarray(Image.open(io.BytesIO(sample["image"])), np.float32).ravel() / 255
    noise = aioloader.rng().normal(0, 0.05, pixels.shape).astype(np.float32)
    return {"image": pixels + noise, "label": sample["label"]}


async def main(folder: Path) -> None:
    # The same pipeline takes URLs in place of the paths.
    pipeline = aioloader.source(write_images(folder)).shuffle().fetch(field="image").map(decode).batch(32)
    loader = aioloader.Loader(pipeline, workers="auto", device="auto")
    model = torch.nn.Linear(64, 10).to(loader.device)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.02)

    def step(batch: dict) -> float:
        loss = torch.nn.functional.cross_entropy(model(batch["image"]), batch["label"])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return loss.item()

    losses = []
    async with loader:
        async for batch in loader:
            losses.append(step(batch))
            if len(losses) == 20:
                torch.save({"model": model.state_dict(), "data": loader.state_dict()}, folder / "last.pt")
                break

    async with aioloader.Loader(pipeline, workers=2, device="auto") as loader:
        loader.load_state_dict(torch.load(folder / "last.pt", weights_only=True)["data"])
        losses += [step(batch) async for batch in loader]
        print(f"{len(losses)} of {len(loader)} batches; the loss fell from {losses[0]:.2f} to {losses[-2]:.2f}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        asyncio.run(main(Path(scratch)))
