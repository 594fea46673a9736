"""Runs under transformers' `Trainer`, in the test's process or on each rank."""

import json
import os
import sys
from pathlib import Path

import torch
import transformers

import aioloader
from aioloader.transformers import Trainer

WORLD = int(os.environ.get("WORLD_SIZE", 1))


def document(number):
    return {"input_ids": torch.tensor([number, 1 + number % 3, 2, 3]), "labels": torch.tensor([number, 1, 2, 3])}


def make_model():
    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.LlamaConfig(vocab_size=50, attention_dropout=0.1, initializer_range=0.5, **sizes)
    return transformers.LlamaForCausalLM(config)


def make_trainer(folder, sized, read=None, **arguments):
    """An epoch has 5 batches, so the last of its 3 steps is short."""

    def load(number):
        if read is not None:
            read.append(number)
        return document(number)

    documents = aioloader.source(range(10 * WORLD)).shuffle().shard().map(load)
    batches = documents.batch(2) if sized else documents.pack(8).batch(1, collate=aioloader.collate_packed)
    arguments = {"max_steps": 8, "save_steps": 1, "gradient_accumulation_steps": 2, "learning_rate": 0.1} | arguments
    arguments = transformers.TrainingArguments(folder, use_cpu=True, disable_tqdm=True, **arguments)
    return Trainer(make_model(), arguments, train_dataset=aioloader.Loader(batches, prefetch=0))


def weights_after(trainer, checkpoint=None):
    with trainer.train_dataset:
        trainer.train(checkpoint)
    trainer.accelerator.wait_for_everyone()
    return torch.cat([each.flatten() for each in trainer.model.parameters()])


def wrong_resumes(folder, sized):
    """The steps from which a resume reaches other weights, or takes another number of batches."""
    whole, wrong = weights_after(make_trainer(folder, sized)), []
    for step, batches in enumerate([2, 4, 5, 7, 9, 10, 12], 1):
        trainer = make_trainer(folder / "again", sized, save_strategy="no")
        same = torch.equal(weights_after(trainer, str(folder / f"checkpoint-{step}")), whole)
        if not same or trainer.train_dataset.stats().batches != 14 - batches:
            wrong.append(step)
    return wrong


def batches_after_preemption(folder, hook):
    """How many of 9 batches a resume takes, if a just-in-time checkpoint was asked for in `hook` of the second step."""
    trainer = make_trainer(folder, True, max_steps=5, save_strategy="no", enable_jit_checkpoint=True)
    (saver,) = [each for each in trainer.callback_handler.callbacks if hasattr(each, "jit_manager")]

    def preempt(self, args, state, control, **_):
        saver.jit_manager.is_checkpoint_requested |= state.global_step == 1

    trainer.callback_handler.callbacks.insert(0, type("Preempt", (transformers.TrainerCallback,), {hook: preempt})())
    weights_after(trainer)
    weights_after(trainer := make_trainer(folder, True, max_steps=5, save_strategy="no"), True)
    return trainer.train_dataset.stats().batches


def refusal(folder, pipeline, parts_of_model):
    trainer = make_trainer(folder, True)
    trainer.train_dataset, trainer.get_tp_size = (
        aioloader.Loader(pipeline.map(document).batch(2)),
        lambda: parts_of_model,
    )
    try:
        weights_after(trainer)
    except ValueError as error:
        return str(error)


def predicted_by_one_model(folder):
    """Both ranks hold parts of it, and so read all samples."""
    trainer = make_trainer(folder, True)
    trainer.get_tp_size = lambda: WORLD
    with aioloader.Loader(aioloader.source(range(3)).shard(rank=0, world_size=1).map(document).batch(2)) as loader:
        return trainer.predict(loader).label_ids[:, 0].tolist()


def evaluation(folder, count, sharded):
    """The first token of each sample that was predicted, and how far the loss is from that of one batch."""
    numbers = aioloader.source(range(count))
    trainer = make_trainer(folder, True)
    with aioloader.Loader((numbers.shard() if sharded else numbers).map(document).batch(2)) as loader:
        output = trainer.predict(loader)
        assert trainer.evaluate(loader)["eval_loss"] == output.metrics["test_loss"]
    with torch.no_grad():
        loss = trainer.model(**aioloader.collate([document(number) for number in range(count)])).loss.item()
    assert len(output.predictions) == count
    return sorted(output.label_ids[:, 0].tolist()), abs(output.metrics["test_loss"] - loss)


if __name__ == "__main__":
    scratch, numbers = Path(sys.argv[1]), aioloader.source(range(4))
    report = {
        "resumes": [wrong_resumes(scratch / str(sized), sized) for sized in (True, False)],
        "evaluations": [evaluation(scratch, *case) for case in ((5, True), (1, True), (5, False))],
        "preempted": batches_after_preemption(scratch / "preempted", "on_substep_end"),
        "refusals": [refusal(scratch, numbers, 1), refusal(scratch, numbers.shard(), WORLD)],
        "one model": predicted_by_one_model(scratch),
    }
    (scratch / f"{os.environ['RANK']}.json").write_text(json.dumps(report))
