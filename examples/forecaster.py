"""Train a forecaster on sliding windows over the readings of several sensors."""

import tempfile
from pathlib import Path

import torch

import aioloader

HOURS, PAST, FUTURE = 1000, 48, 6


def write_readings(folder: Path) -> None:
    """Sorted by sensor, and then by time."""
    hour = torch.arange(HOURS)
    with aioloader.Writer(folder / "readings-{}.parquet") as writer:
        for sensor in range(12):
            value = torch.sin(hour * torch.pi / 12 + sensor) + 0.1 * torch.randn(HOURS)
            writer.write_batch({"sensor": [sensor] * HOURS, "hour": hour, "value": value})


def windows(folder: str, *filters: tuple[str, str, int]) -> aioloader.Pipeline:
    """No window has the readings of two sensors."""
    return aioloader.read(folder, filters=list(filters)).sliding(PAST + FUTURE, key="sensor")


def main() -> None:
    torch.manual_seed(0)
    model = torch.nn.Linear(PAST, FUTURE)
    optimizer = torch.optim.Adam(model.parameters(), 0.003)
    with tempfile.TemporaryDirectory() as folder:
        write_readings(Path(folder))
        with aioloader.Loader(windows(folder, ("hour", "<", 800)).shuffle(window=10_000).batch(128)) as loader:
            for _ in range(3):
                for batch in loader:
                    past, future = batch["value"].split([PAST, FUTURE], dim=1)
                    optimizer.zero_grad()
                    (model(past) - future).square().mean().backward()
                    optimizer.step()
        [later] = aioloader.Loader(windows(folder, ("hour", ">=", 800)).batch(10_000))
    past, future = later["value"].split([PAST, FUTURE], dim=1)
    error, naive = ((guess - future).square().mean().item() for guess in (model(past), past[:, -1:]))
    print(f"the error is {error:.2f}, against {naive:.2f} for repeating the last reading")


if __name__ == "__main__":
    main()
