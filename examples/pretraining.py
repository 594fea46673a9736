"""Pretraining from JSONL corpora in lanes, with a mix that changes at a resume. It downloads GPT-2's tokenizer."""

import doctest
import inspect
import logging
import pydoc_data.topics
import statistics
import sys
import tempfile
from itertools import islice
from pathlib import Path

import torch
from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM

import aioloader

ROW = 32


def write_corpora(folder: Path) -> None:
    """Python's own manual, and some of its code."""
    texts = {"prose": "\n\n".join(pydoc_data.topics.topics.values()), "code": inspect.getsource(statistics)}
    texts["tests"] = inspect.getsource(doctest)
    for name, text in texts.items():
        with aioloader.Writer(folder / f"{name}-{{:02d}}.jsonl", max_records=200) as writer:
            for paragraph in text.split("\n\n"):
                writer.write({"text": paragraph})


def main(folder: Path) -> None:
    tokenizer = AutoTokenizer.from_pretrained("openai-community/gpt2")
    eos, vocabulary = tokenizer.eos_token_id, len(tokenizer)

    def tokenize(records: list[dict]) -> list[list[int]]:
        return tokenizer([record["text"] for record in records], verbose=False)["input_ids"]

    def documents(name: str) -> aioloader.Pipeline:
        records = aioloader.read(folder / f"{name}-*.jsonl").shuffle(window=500).shard(lanes=2)
        return records.map(tokenize, batch_size=64).repeat()

    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=vocabulary, hidden_size=16, intermediate_size=32, num_hidden_layers=1, num_attention_heads=2
    )
    model = LlamaForCausalLM(config)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
    losses, state = [], None
    for weights in ({"prose": 0.7, "code": 0.3}, {"prose": 0.2, "code": 0.4, "tests": 0.4}):  # shares of the tokens
        mixed = aioloader.mix({name: documents(name) for name in weights}, weights, by=len)
        pipeline = mixed.pack(ROW, eos=eos).batch(4, collate=aioloader.collate_packed)
        with aioloader.Loader(pipeline, workers="auto", seed=0) as loader:
            if state is not None:
                loader.load_state_dict(state)  # Each source goes on from its place, and the change is logged.
            for batch in islice(loader, 20):
                loss = model(**batch).loss
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
                losses.append(loss.item())
            state = loader.state_dict(all_ranks=True)
            print(", ".join(f"{each.name} {each.share:.0%}" for each in loader.stats().sources))
    print(f"{len(losses)} steps; the loss fell from {losses[0]:.1f} to {statistics.mean(losses[-5:]):.1f}")


if __name__ == "__main__":
    logging.getLogger("aioloader").addHandler(logging.StreamHandler(sys.stdout))
    with tempfile.TemporaryDirectory() as scratch:
        write_corpora(Path(scratch))
        main(Path(scratch))
