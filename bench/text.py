"""From JSONL to batches of packed rows of GPT-2's tokens, in tokens a second."""

import json
import os
import statistics
import sysconfig
import time
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any

import torch

import aioloader
from bench.qualities import Quality
from bench.race import isolated
from bench.workloads import Setting, Site

_FILES, _PER_FILE, _LETTERS = 8, 1024, 1000
_ROW, _BATCH, _LIST = 1024, 8, 64
_ROUNDS = 3

Tokens = Callable[[], Iterable[int]]  # an epoch, as the number of tokens in each batch


def _write_corpus(folder: Path) -> None:
    """The standard library's own source."""
    folder.mkdir(exist_ok=True)
    sources = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    text = 3 * " ".join(" ".join(path.read_text(errors="replace").split()) for path in sources)
    documents = (text[at : at + _LETTERS] for at in range(0, len(text), _LETTERS))
    for number in range(_FILES):
        lines = [json.dumps({"text": document}) + "\n" for document in islice(documents, _PER_FILE)]
        (folder / f"{number}.jsonl").write_text("".join(lines))


def _tokenizer() -> Any:
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained("openai-community/gpt2")


def _tokenize(tokenizer: Any, texts: list[str]) -> list[list[int]]:
    return tokenizer(texts, return_attention_mask=False, verbose=False)["input_ids"]


def _ours(folder: Path) -> Tokens:
    tokenizer = _tokenizer()
    documents = aioloader.read(folder).shard(lanes=_FILES)
    tokens = documents.map(lambda rows: _tokenize(tokenizer, [row["text"] for row in rows]), batch_size=_LIST)
    loader = aioloader.Loader(tokens.pack(_ROW, eos=tokenizer.eos_token_id).batch(_BATCH), workers=2)
    return lambda: (int(batch["attention_mask"].sum()) for batch in loader)


def _bare(folder: Path, parallel: bool) -> Tokens:
    """Only the tokenizer, on texts that are in memory."""
    os.environ["TOKENIZERS_PARALLELISM"] = str(parallel)
    tokenizer = _tokenizer()
    texts = [json.loads(line)["text"] for path in folder.iterdir() for line in path.read_text().splitlines()]
    lists = [texts[at : at + _LIST] for at in range(0, len(texts), _LIST)]
    return lambda: (len(each) + sum(map(len, _tokenize(tokenizer, each))) for each in lists)


def _rows(tokenizer: Any, batch: dict[str, Any]) -> dict[str, Any]:
    tokens = [*chain.from_iterable([*ids, tokenizer.eos_token_id] for ids in _tokenize(tokenizer, batch["text"]))]
    return {"input_ids": [tokens[at : at + _ROW] for at in range(0, len(tokens) - _ROW + 1, _ROW)]}


def _datasets(folder: Path, workers: int) -> Tokens:
    """The usual recipe, which drops what is left of each list."""
    import datasets

    data = datasets.load_dataset("json", data_files=str(folder / "*.jsonl"), split="train", streaming=True)
    rows = data.map(partial(_rows, _tokenizer()), batched=True, batch_size=_LIST, remove_columns=["text"])
    loader = torch.utils.data.DataLoader(
        rows,
        _BATCH,
        collate_fn=lambda batch: torch.tensor([row["input_ids"] for row in batch]),
        num_workers=workers,
        persistent_workers=workers > 0,
    )
    return lambda: (batch.numel() for batch in loader)


def _zephon(folder: Path, runner: str, parallelism: int) -> Tokens:
    """One endless iterator, so that it does not start again for each epoch."""
    from zephon import Dataset, Pipeline, StaticMixtureWorkSource

    dataset = Dataset.from_path("text", str(folder))
    work = StaticMixtureWorkSource([dataset], {"text": 1.0}, 1024, exhausted_policy="repeat", stop_after_passes=None)
    tokens = Pipeline(work).tokenize(
        _tokenizer(), field="text", add_attention_mask=False, special_tokens="eos", parallelism=parallelism
    )
    batches = iter(tokens.pack_flat(_ROW, algorithm="wrap").batch(_BATCH).options(runner=runner))
    return lambda: (batch.to_training()["input_ids"].numel() for batch in islice(batches, 256))


_PEERS: dict[str, tuple[Callable[..., Tokens], list[Setting]]] = {
    "Zephon": (
        _zephon,
        [{"runner": "threads", "parallelism": n} for n in (1, 2, 4)] + [{"runner": "process", "parallelism": 2}],
    ),
    "`datasets`": (_datasets, [{"workers": count} for count in (0, 2, 4)]),
    "the bare tokenizer": (_bare, [{"parallel": parallel} for parallel in (True, False)]),
}


def _rate(contender: Callable[..., Tokens], folder: Path, setting: Setting) -> float:
    epoch = contender(folder, **setting)
    sum(epoch())
    started = time.perf_counter()
    return sum(epoch()) / (time.perf_counter() - started)


def text(site: Site) -> Iterator[Quality]:
    _write_corpus(folder := site.folder / "text")
    best: dict[str, Any] = {"aioloader": (_ours, {})}
    for name, (peer, settings) in _PEERS.items():
        best[name] = peer, max(settings, key=partial(isolated, _rate, peer, folder))
    rounds = [[isolated(_rate, each, folder, setting) for each, setting in best.values()] for _ in range(_ROUNDS)]
    ours, *peers = map(statistics.median, zip(*rounds, strict=True))
    for name, rate in zip(_PEERS, peers, strict=True):
        setting = ", ".join(f"{key}={value}" for key, value in best[name][1].items())
        measure = f"{ours:,.0f} tokens a second, over the {rate:,.0f} of {name} ({setting})"
        yield Quality("text", measure, ours / rate, *((0.9, None) if "bare" in name else (1.5, 2.5)), at_least=True)
