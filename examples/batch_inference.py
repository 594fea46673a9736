"""Score a dataset into shards. Stop it at any moment and run it again: each result is written exactly once."""

import contextlib
import json
import sys
import tempfile
from pathlib import Path

import torch

import aioloader


def features(number: int) -> dict:
    return {"id": number, "x": torch.tensor([number % 7, number % 11], dtype=torch.float32)}


def infer(folder: Path, fail_at: int | None = None) -> None:
    torch.manual_seed(0)
    model = torch.nn.Linear(2, 3)
    pipeline = aioloader.source(range(1000)).map(features).batch(32)
    with aioloader.Writer(folder / "scores-{:05d}.jsonl") as writer, aioloader.Loader(pipeline) as loader:
        if writer.state is not None:
            loader.load_state_dict(writer.state)
        loader.set_epoch(0)  # A finished job has nothing left, where training would go on to the next epoch.
        for step, batch in enumerate(loader, 1):
            with torch.inference_mode():
                scores = model(batch["x"])
            writer.write_batch({"id": batch["id"], "scores": scores})
            if step == fail_at:
                raise InterruptedError
            if step % 10 == 0:
                writer.commit(loader.state_dict())
        writer.commit(loader.state_dict())


def report(folder: Path) -> None:
    lines = [line for shard in folder.glob("scores-*.jsonl") for line in shard.read_text().splitlines()]
    print(f"{len(lines)} results for {len({json.loads(line)['id'] for line in lines})} samples")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        output = Path(sys.argv[1] if len(sys.argv) > 1 else scratch)
        with contextlib.suppress(InterruptedError):
            infer(output, fail_at=15)
        infer(output)
        infer(output)  # there is nothing left to do
        report(output)
