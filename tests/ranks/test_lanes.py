"""Lanes on real ranks."""

import os

import pytest
import torch

from bench.servers import free_ports
from tests.ranks.test_together import LOOPBACK
from tests.shards import write_shards
from tests.support import start_python

TRAIN = """
import os, signal, sys
import torch, torch.distributed as dist
import aioloader

rank, world, port, checkpoint, dies_at = map(eval, sys.argv[1:])


def example(row):
    x = torch.randn(4, dtype=torch.float64)
    return x, x.sum() * int(row["n"]) / 400


if __name__ == "__main__":
    dist.init_process_group("gloo", f"tcp://127.0.0.1:{port}", rank=rank, world_size=world)
    records = aioloader.read("part-*.jsonl").shard(lanes=4).shuffle(window=16).filter(lambda row: int(row["n"]) % 7)
    torch.manual_seed(0)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1, dtype=torch.float64))
    optimizer, step = torch.optim.SGD(model.parameters(), lr=0.05), 0
    with aioloader.Loader(records.map(example).repeat().batch(8), workers=1) as loader:
        if os.path.exists(checkpoint):
            weights, state, step = torch.load(checkpoint)
            model.load_state_dict(weights)
            loader.load_state_dict(state)
        batches = iter(loader)
        while step < 20:
            optimizer.zero_grad()
            for _ in range(4 // world):
                x, y = next(batches)
                ((model(x)[:, 0] - y).square().mean() * world / 4).backward()
            optimizer.step()
            if (step := step + 1) % 5 == 0:
                saved = (model.state_dict(), loader.state_dict(all_ranks=True), step)
                if rank == 0:
                    torch.save(saved, checkpoint)
            if step == dies_at:
                dist.barrier()
                os.kill(os.getpid(), signal.SIGKILL)
    dist.destroy_process_group()
"""


@pytest.mark.slow
def test_four_ranks_are_killed_and_two_with_accumulation_reach_the_same_weights(tmp_path):
    write_shards(tmp_path, "jsonl", [150, 100, 150])
    (tmp_path / "train.py").write_text(TRAIN)

    def train(world, checkpoint, dies_at=None):
        (port,), options = (
            free_ports(1),
            {"cwd": tmp_path, "env": os.environ | LOOPBACK, "stdout": None, "stderr": None},
        )
        arguments = (world, port, repr(checkpoint), dies_at)
        ranks = [start_python("train.py", rank, *arguments, nested=True, **options) for rank in range(world)]
        try:
            assert all(bool(rank.wait(150)) == bool(dies_at) for rank in ranks)
        finally:
            for rank in ranks:
                rank.kill()
                rank.wait()
        return torch.load(tmp_path / checkpoint)

    unbroken, _, steps = train(4, "unbroken.pt")
    assert steps == 20 and train(4, "broken.pt", dies_at=8)[2] == 5
    resumed, _, steps = train(2, "broken.pt")
    assert steps == 20
    torch.testing.assert_close(resumed, unbroken, rtol=1e-12, atol=1e-12)
