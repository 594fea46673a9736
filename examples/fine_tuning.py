"""Fine-tunes distilgpt2 on the answers in chats, packed into rows. The run is killed, and resumes where it was."""

import json
import multiprocessing
import os
import tempfile
from functools import partial
from pathlib import Path

import transformers
from transformers import AutoModelForCausalLM, AutoTokenizer, TrainerCallback, TrainingArguments

import aioloader
from aioloader.transformers import Trainer

MODEL = "distilbert/distilgpt2"


def write_chats(path: Path) -> None:
    with path.open("w") as file:
        for number in range(200):
            answer = f"It is {'odd' if number % 2 else 'even'}."
            messages = [{"role": "user", "content": f"What is {number}?"}, {"role": "assistant", "content": answer}]
            print(json.dumps({"messages": messages}), file=file)


def tokenize(tokenizer: transformers.PreTrainedTokenizerBase, chat: dict) -> dict:
    input_ids, labels = [], []
    for message in chat["messages"]:
        role, content = tokenizer([f"\n{message['role']}:", f" {message['content']}"])["input_ids"]
        input_ids += role + content
        labels += [-100] * len(role) + (content if message["role"] == "assistant" else [-100] * len(content))
    return {"input_ids": input_ids, "labels": labels}


class Crash(TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        if state.global_step == 5:
            os._exit(137)  # as after `kill -9`: nothing is saved or cleaned up


def train(folder: Path, *, resume: bool) -> None:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    tokenizer, model = AutoTokenizer.from_pretrained(MODEL), AutoModelForCausalLM.from_pretrained(MODEL)
    model.requires_grad_(False).transformer.h[-1].requires_grad_(True)  # only the last block, to be quick on a CPU

    def loader(chats: aioloader.Pipeline) -> aioloader.Loader:
        rows = chats.map(partial(tokenize, tokenizer)).pack(64, eos=tokenizer.eos_token_id, whole=True)
        return aioloader.Loader(rows.batch(2, collate=aioloader.collate_packed))

    training, validation = aioloader.read(folder / "chats.jsonl").split([0.95, 0.05])
    arguments = TrainingArguments(
        folder / "run", max_steps=8, save_steps=4, learning_rate=1e-3, disable_tqdm=True, logging_strategy="no"
    )
    with loader(training.shard().shuffle(window=200)) as batches, loader(validation.shard()) as held_out:
        trainer = Trainer(model, arguments, train_dataset=batches, eval_dataset=held_out)
        before = trainer.evaluate()["eval_loss"]
        if not resume:
            trainer.add_callback(Crash)
        trainer.train(resume_from_checkpoint=resume)
        steps, after = trainer.state.global_step, trainer.evaluate()["eval_loss"]
        print(f"reached step {steps} with {batches.stats().batches} more batches; loss {before:.1f} -> {after:.1f}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        write_chats(Path(scratch) / "chats.jsonl")
        first = multiprocessing.get_context("spawn").Process(target=partial(train, Path(scratch), resume=False))
        first.start()
        first.join()
        print(f"the first run ended with code {first.exitcode}")
        train(Path(scratch), resume=True)
