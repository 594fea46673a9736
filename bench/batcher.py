"""What a `Batcher` costs: all-MiniLM-L6-v2 under 256 concurrent callers, against ready-made batches."""

import asyncio
import statistics
import time
from collections.abc import Iterator

import torch

import aioloader
from bench.qualities import Quality
from bench.race import isolated
from bench.workloads import Site

_CALLERS, _CALLS_EACH, _BATCH, _TOKENS = 256, 2, 32, 6
_SECONDS = 20


async def _ratios() -> list[float]:
    import transformers

    transformers.logging.disable_progress_bar()
    model = transformers.AutoModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2")
    tokens = torch.randint(1000, 20_000, (_CALLERS * _CALLS_EACH, _TOKENS), generator=torch.Generator().manual_seed(0))
    batches, samples = tokens.split(_BATCH), [own.unbind() for own in tokens.split(_CALLS_EACH)]

    def embed(batch: torch.Tensor) -> torch.Tensor:
        return model(batch).last_hidden_state.mean(1)

    async def caller(own: tuple[torch.Tensor, ...]) -> list[torch.Tensor]:
        return [await batching.submit(sample) for sample in own]

    ratios, deadline = [], time.monotonic() + _SECONDS
    async with aioloader.Batcher(embed, _BATCH, 0.005) as batching:
        while len(ratios) < 2 or time.monotonic() < deadline:
            started = time.perf_counter()
            with torch.inference_mode():
                expected = [embed(batch) for batch in batches]
            between = time.perf_counter()
            found = await asyncio.gather(*map(caller, samples))
            ratios.append((time.perf_counter() - between) / (between - started))
            rows = torch.stack([row for own in found for row in own])
            torch.testing.assert_close(rows, torch.cat(expected), atol=1e-4, rtol=1e-4)
    return ratios[1:]  # The first pair warms both up.


def _measure() -> list[float]:
    return asyncio.run(_ratios())


def batcher(server: Site) -> Iterator[Quality]:
    ratio = statistics.median(isolated(_measure))
    yield Quality("batcher", "time for MiniLM under 256 callers, over ready-made batches'", ratio, 1.25, 1.05)
