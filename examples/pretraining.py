"""Language-model pretraining from two JSONL corpora, mixed by tokens. It downloads GPT-2's tokenizer."""

import inspect
import pydoc_data.topics
import statistics
import tempfile
from pathlib import Path

import torch
from torch import nn
from transformers import AutoTokenizer

import aioloader

ROW = 32


def write_corpora(folder: Path) -> None:
    """Python's own manual, and some of its code."""
    texts = {"prose": "\n\n".join(pydoc_data.topics.topics.values()), "code": inspect.getsource(statistics)}
    for name, text in texts.items():
        with aioloader.Writer(folder / f"{name}-{{:02d}}.jsonl", max_records=200) as writer:
            for paragraph in text.split("\n\n"):
                writer.write({"text": paragraph})


def main(folder: Path) -> None:
    tokenizer = AutoTokenizer.from_pretrained("openai-community/gpt2")
    eos, vocabulary = tokenizer.eos_token_id, len(tokenizer)

    def tokenize(records: list[dict]) -> list[list[int]]:
        return tokenizer([record["text"] for record in records], verbose=False)["input_ids"]

    def rows(name: str) -> aioloader.Pipeline:
        documents = aioloader.read(folder / f"{name}-*.jsonl").shuffle(window=500).shard(lanes=2)
        return documents.map(tokenize, batch_size=64).repeat().pack(ROW, eos=eos)

    # Packed rows are mixed, so the weights are shares of the tokens.
    pipeline = aioloader.mix([rows("prose"), rows("code")], weights=[0.7, 0.3]).batch(4).take(20)  # from each lane
    torch.manual_seed(0)
    tokens, positions, head = nn.Embedding(vocabulary, 16), nn.Embedding(ROW, 16), nn.Linear(16, vocabulary)
    layer = nn.TransformerEncoderLayer(16, 2, 32, dropout=0, batch_first=True)
    optimizer = torch.optim.Adam(nn.ModuleList([tokens, positions, layer, head]).parameters(), lr=0.02)
    losses = []
    with aioloader.Loader(pipeline, workers="auto", seed=0) as loader:
        for batch in loader:
            ids, starts = batch["input_ids"], batch["position_ids"] == 0
            documents = starts.cumsum(1)
            unseen = (documents[:, :, None] != documents[:, None, :]) | torch.ones(ROW, ROW, dtype=torch.bool).triu(1)
            hidden = layer(tokens(ids) + positions(batch["position_ids"]), unseen.repeat_interleave(2, 0))
            predicts = ~starts[:, 1:]  # Nothing predicts a document's first token, or padding.
            loss = nn.functional.cross_entropy(head(hidden[:, :-1][predicts]), ids[:, 1:][predicts])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
    print(f"{len(losses)} steps; the loss fell from {losses[0]:.1f} to {statistics.mean(losses[-5:]):.1f}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        write_corpora(Path(scratch))
        main(Path(scratch))
