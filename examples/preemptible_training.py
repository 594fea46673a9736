"""Image training on any number of ranks that goes on where it was stopped, and with as many ranks as it gets back.

torchrun --nproc-per-node 2 preemptible_training.py FOLDER
"""

import hashlib
import os
import sys
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

import aioloader

EPOCHS = 3


def write_shards(folder: Path) -> None:
    """Shards of unequal size, of images whose class is their brightest colour. Some images are corrupt."""
    noise = torch.Generator().manual_seed(0)
    with aioloader.Writer(folder / "train-{:03d}.tar") as writer:
        for n in range(500):
            image = torch.randint(100, (3, 16, 16), dtype=torch.uint8, generator=noise)
            image[n % 3] += 100
            writer.write({"png": b"broken" if n % 4 == 0 and n < 200 else image, "cls": n % 3})
            if n in (199, 229, 419):
                writer.commit(n)


def prepare(record: dict) -> tuple[torch.Tensor, int]:
    sample = aioloader.decode(record)
    image = sample["png"].flip(2) if aioloader.rng().random() < 0.5 else sample["png"]
    return image / 255, sample["cls"]


def train(folder: Path, rank: int) -> None:
    pipeline = aioloader.read(folder / "train-*.tar").shuffle(window=64).shard().map(prepare, errors="skip").batch(16)
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 3))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.2, momentum=0.9)
    parallel = nn.parallel.DistributedDataParallel(model) if dist.is_initialized() else model
    checkpoint, first_epoch, step = folder / "checkpoint.pt", 0, 0
    skipped: list[aioloader.Skip] = []
    with aioloader.Loader(pipeline, workers="auto", seed=0, on_skip=skipped.append) as loader:
        if checkpoint.exists():
            saved = torch.load(checkpoint, weights_only=True)
            model.load_state_dict(saved["model"])
            optimizer.load_state_dict(saved["optimizer"])
            loader.load_state_dict(saved["data"])
            first_epoch, step = saved["epoch"], saved["step"]
        for epoch in range(first_epoch, EPOCHS):
            loader.set_epoch(epoch)
            for images, labels in loader:
                optimizer.zero_grad()
                nn.functional.cross_entropy(parallel(images), labels).backward()
                optimizer.step()
                step += 1
                if step % 5 == 0:
                    data = loader.state_dict(all_ranks=True)  # Every rank calls it, and one writes it.
                    if rank == 0:
                        states = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "data": data}
                        torch.save(states | {"epoch": epoch, "step": step}, folder / "unfinished.pt")
                        os.replace(folder / "unfinished.pt", checkpoint)
                        print(f"saved step {step}", flush=True)
    weights = hashlib.sha256(aioloader.dumps(dict(model.state_dict()))).hexdigest()[:16]
    print(f"rank {rank} skipped {len(skipped)} broken images\n", end="")
    print(f"rank {rank} finished at step {step} with weights {weights}\n", end="")


if __name__ == "__main__":
    if "RANK" in os.environ:
        dist.init_process_group("gloo")
    own_rank = dist.get_rank() if dist.is_initialized() else 0
    with tempfile.TemporaryDirectory() as scratch:
        work = Path(sys.argv[1] if len(sys.argv) > 1 else scratch)
        if own_rank == 0 and not (work / "train-003.tar").exists():
            write_shards(work)
        if dist.is_initialized():
            dist.barrier()
        train(work, own_rank)
    if dist.is_initialized():
        dist.destroy_process_group()
