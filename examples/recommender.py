"""Train a small recommender from Parquet. Rows are selected, shuffled and batched as columns."""

import tempfile
from pathlib import Path

import torch

import aioloader

USERS, ITEMS, WIDTH = 200, 100, 4


def write_ratings(folder: Path) -> None:
    tastes, traits = torch.randn(USERS, WIDTH), torch.randn(ITEMS, WIDTH) / WIDTH**0.5
    with aioloader.Writer(folder / "ratings-{:02d}.parquet", max_records=20_000) as writer:
        for day in range(10):
            user, item = torch.randint(USERS, (8000,)), torch.randint(ITEMS, (8000,))
            price = torch.rand(8000)
            rating = (tastes[user] * traits[item]).sum(1) - price + 0.1 * torch.randn(8000)
            writer.write_batch({"day": [day] * 8000, "user": user, "item": item, "price": price, "rating": rating})


class Recommender(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.users, self.items = torch.nn.Embedding(USERS, 2 * WIDTH), torch.nn.Embedding(ITEMS, 2 * WIDTH)
        self.price = torch.nn.Linear(1, 1)
        torch.nn.init.normal_(self.items.weight, std=0.1)

    def forward(self, batch: dict[str, torch.Tensor]) -> torch.Tensor:
        """The mean squared error. Integers arrive as int64, and floats in their stored width, here float32."""
        liking = (self.users(batch["user"]) * self.items(batch["item"])).sum(1)
        return (liking + self.price(batch["price"][:, None])[:, 0] - batch["rating"]).square().mean()


def main() -> None:
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as folder:
        write_ratings(Path(folder))
        columns = ["user", "item", "price", "rating"]
        earlier = aioloader.read(folder, columns=columns, filters=[("day", "<", 9)])
        later = aioloader.read(folder, columns=columns, filters=[("day", "=", 9)])
        [held_out] = aioloader.Loader(later.batch(8000))

        model = Recommender()
        optimizer, before = torch.optim.Adam(model.parameters(), 0.03), model(held_out).item()
        with aioloader.Loader(earlier.shuffle(window=32_768).batch(1024)) as loader:
            for _ in range(4):
                for batch in loader:
                    optimizer.zero_grad()
                    model(batch).backward()
                    optimizer.step()
        print(f"the error on later ratings fell from {before:.2f} to {model(held_out).item():.2f}")


if __name__ == "__main__":
    main()
