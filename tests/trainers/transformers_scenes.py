"""Runs under transformers' `Trainer`, in the test's process or on each rank."""

import json
import os
import sys
from functools import partial
from itertools import pairwise
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
import transformers
from torch.nn.functional import cross_entropy

import aioloader
from aioloader.transformers import Trainer

WORLD, RANK = int(os.environ.get("WORLD_SIZE", 1)), int(os.environ.get("RANK", 0))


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


def preemption(folder, hook, sized=True, *, just_in_time=True):
    """The batches that a resume takes to step 5, and whether it reaches the weights of an unbroken run.

    A stop is asked for in `hook` of the second step, on the last rank alone if it is a just-in-time checkpoint.
    """
    arguments = {"max_steps": 5, "save_strategy": "no"}
    trainer = make_trainer(folder, sized, enable_jit_checkpoint=just_in_time, **arguments)
    managers = [each.jit_manager for each in trainer.callback_handler.callbacks if hasattr(each, "jit_manager")]

    def preempt(self, args, state, control, **_):
        if state.global_step == 1 and not just_in_time:
            control.should_save = control.should_training_stop = True
        elif state.global_step == 1 and RANK == WORLD - 1:
            managers[0].is_checkpoint_requested = True

    trainer.callback_handler.callbacks.insert(0, type("Preempt", (transformers.TrainerCallback,), {hook: preempt})())
    weights_after(trainer)
    resumed = weights_after(trainer := make_trainer(folder, sized, **arguments), True)
    whole = weights_after(make_trainer(folder, sized, **arguments))
    return [trainer.train_dataset.stats().batches, torch.equal(resumed, whole)]


def own_data():
    return aioloader.source(range(20 * RANK, 20 * RANK + 10)).shuffle().shard(rank=0, world_size=1)


def weighted_mix():
    sources = {"few": aioloader.source(range(4 * WORLD)).shuffle(), "many": aioloader.source(range(10, 50)).shuffle()}
    return aioloader.mix(sources, {"few": 1, "many": 1}).shard()


def wrong_weights(folder, samples):
    """The steps from which a resume on `samples()` reaches other weights."""

    def trainer(folder, **arguments):
        made = make_trainer(folder, True, **arguments)
        made.train_dataset = aioloader.Loader(samples().map(document).batch(2))
        return made

    whole = weights_after(unbroken := trainer(folder))
    assert unbroken.train_dataset.epoch > 1
    again = partial(trainer, folder / "again", save_strategy="no")
    return [n for n in range(1, 8) if not weights_after(again(), str(folder / f"checkpoint-{n}")).equal(whole)]


class Curriculum(transformers.TrainerCallback):
    """In each `hook`, it turns to the other source."""

    def __init__(self, loader, hook):
        def turn(args, state, control, **_):
            odd = int(state.epoch if hook == "on_epoch_end" else state.global_step) % 2
            loader.set_weights({"low": 1 - odd, "high": odd})

        setattr(self, hook, turn)


def recording(trainer):
    """The list gets each step's learning rate, and the first tokens of its documents."""
    steps, usual = [], trainer.training_step

    def training_step(model, batch, *args):
        firsts = batch["input_ids"][(batch["position_ids"] == 0) & (batch["input_ids"] > 0)].tolist()
        steps.append((trainer.state.global_step, trainer.optimizer.param_groups[0]["lr"], firsts))
        return usual(model, batch, *args)

    trainer.training_step = training_step
    return steps


def packed(samples):
    return samples.shard().map(document).pack(8, whole=True, window=4).batch(1, collate=aioloader.collate_packed)


def under_curriculum(folder, hook, **arguments):
    parts = {"low": aioloader.source(range(1, 1 + 10 * WORLD)), "high": aioloader.source(range(30, 30 + 6 * WORLD))}
    trainer = make_trainer(folder, False, **arguments)
    trainer.train_dataset = aioloader.Loader(packed(aioloader.mix(parts, {"low": 1, "high": 0}).shuffle()))
    trainer.add_callback(Curriculum(trainer.train_dataset, hook))
    return trainer


def resumes_that_differ(folder, make):
    """An unbroken run's batches, and the checkpoints from which a resume has other batches, rates or weights."""
    steps, wrong = recording(trainer := make(folder)), []
    whole = weights_after(trainer)
    assert (folder / f"checkpoint-{steps[-1][0] + 1}").exists()
    for checkpoint in sorted(folder.glob("checkpoint-*")):
        rest = recording(trainer := make(folder / "again", save_strategy="no"))
        same, done = weights_after(trainer, str(checkpoint)).equal(whole), int(checkpoint.name.split("-")[1])
        if not same or rest != [each for each in steps if each[0] >= done]:
            wrong.append(done)
    return steps, wrong


class Echo(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(()))

    def forward(self, n, labels):
        return {"loss": n.float().mean(), "logits": n[:, None] * self.weight, "again": n}


def numbered(sample):
    n = sample["n"] if isinstance(sample, dict) else sample
    return {"n": n, "labels": n}


def in_batches(samples, size=3):
    return samples.map(numbered).batch(size)


def write_data(folder):
    (folder / "lines").mkdir()
    for first, stop in pairwise([0, 3, 30, 31, 41]):
        (folder / f"lines/{first:02}.jsonl").write_text("".join(f'{{"n": {n}}}\n' for n in range(first, stop)))
    pq.write_table(pa.table({"n": range(41)}), folder / "rows.parquet", row_group_size=4)


def orders(folder, **shard):
    """Pipelines, and the order of their predictions."""
    numbers, whole = aioloader.source(range(41)), list(range(41))
    lines, stream = aioloader.read(folder / "lines"), aioloader.source(lambda epoch: iter(whole))
    part, halves = numbers.split([0.5, 0.5])[1], {"z": aioloader.source(whole[:9]), "a": aioloader.source(whole[9:])}
    with aioloader.Loader(part) as loader:
        in_part = list(loader)
    ready = aioloader.source([aioloader.collate(list(map(numbered, whole[at : at + 4]))) for at in range(0, 41, 4)])
    yield "indexed", in_batches(numbers.shard(**shard)), whole
    yield "shuffled", in_batches(numbers.shuffle().shard(**shard)), whole
    yield "filtered", in_batches(numbers.shard(**shard).filter(lambda n: n % 4)), [n for n in whole if n % 4]
    yield "one rank empty", in_batches(numbers.shard(**shard).filter(lambda n: n % 2)), whole[1::2]
    yield "expanded", in_batches(numbers.shard(**shard).flat_map(lambda n: [2 * n, 2 * n + 1])), list(range(82))
    yield "repeated", in_batches(numbers.shard(**shard)).repeat(2), whole * 2
    yield "files", in_batches(lines.shard(**shard)), whole
    yield "shuffled files", in_batches(lines.shuffle().shard(**shard)), whole
    yield "row groups", in_batches(aioloader.read(folder / "rows.parquet").shard(**shard)), whole
    yield "iterable", in_batches(stream.shard(**shard)), whole
    yield "split", in_batches(part.shard(**shard)), in_part
    yield "mix", in_batches(aioloader.mix(halves).shard(**shard)), whole
    yield "ready batches", ready.shard(**shard), whole
    by_length = numbers.shard(**shard).map(numbered).bucket(lambda row: 1 + row["n"] % 5, 9, collate=aioloader.collate)
    yield "bucket", by_length, whole


def echoed(folder, pipeline, workers=0, **arguments):
    """The predictions, if the other outputs and what `compute_metrics` gets agree with them."""
    arguments, seen = transformers.TrainingArguments(folder, use_cpu=True, disable_tqdm=True, **arguments), []
    trainer = Trainer(Echo(), arguments, compute_metrics=lambda found: seen.append(found) or {})
    with aioloader.Loader(pipeline, workers=workers) as loader:
        output = trainer.predict(loader)
    outputs = []
    for found in (output, *seen):
        steps = [found.predictions] if arguments.eval_do_concat_batches else found.predictions
        outputs += [*map(np.concatenate, zip(*steps, strict=True)), np.hstack(found.label_ids)]
    (same,) = {tuple(each.flatten().astype(int).tolist()) for each in outputs}
    assert abs(output.metrics["test_loss"] - np.mean(same)) < 1e-4
    return list(same)


def out_of_order(folder, **shard):
    cases = list(orders(folder, **shard))
    wrong = [name for name, pipeline, order in cases if echoed(folder, pipeline) != order]
    _, pipeline, order = cases[0]
    options = [{"eval_do_concat_batches": False}, {"eval_accumulation_steps": 2}, {"workers": 1}]
    return wrong + [str(each) for each in options if echoed(folder, pipeline, **each) != order]


def losses_over_the_right_one(folder, family="llama", parts_of_model=1):
    """For several ways to batch chats, the evaluation's loss over the mean of all learned tokens' losses."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.AutoConfig.for_model(family, vocab_size=50, initializer_range=0.5, **sizes)
    model, chats, losses = transformers.AutoModelForCausalLM.from_config(config).eval(), [], []
    for length, prompt in [(8, 7), (3, 0), (8, 8), (7, 1), (2, 0), (8, 0), (5, 3)]:
        tokens = torch.randint(1, 50, (length,))
        chats.append({"input_ids": tokens, "labels": tokens.where(torch.arange(length) >= prompt, -100)})
        each = cross_entropy(model(tokens[None]).logits[0, :-1], chats[-1]["labels"][1:], reduction="none")
        losses += each[max(0, prompt - 1) :].tolist()
    trainer = Trainer(model, transformers.TrainingArguments(folder, use_cpu=True, disable_tqdm=True))
    trainer.get_tp_size = lambda: parts_of_model
    own = aioloader.source(chats).shard(**{"rank": 0, "world_size": 1} if parts_of_model > 1 else {})
    one_row = partial(aioloader.collate_packed, flash_attention=True)
    pipelines = [own.bucket(lambda chat: len(chat["input_ids"]), tokens) for tokens in (8, 24)]
    pipelines += [own.pack(8, whole=True).batch(size, collate=aioloader.collate_packed) for size in (1, 4)]
    ratios = []
    for pipeline in [*pipelines, own.pack(8, whole=True).batch(2, collate=one_row)]:
        with aioloader.Loader(pipeline) as loader:
            ratios.append(trainer.predict(loader).metrics["test_loss"] / np.mean(losses))
    return ratios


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


def evaluation(folder, count, sharded, even="auto"):
    """The first token of each sample that was predicted, and how far the loss is from that of one batch."""
    numbers = aioloader.source(range(count))
    trainer = make_trainer(folder, True)
    with aioloader.Loader((numbers.shard(even=even) if sharded else numbers).map(document).batch(2)) as loader:
        output = trainer.predict(loader)
        assert trainer.evaluate(loader)["eval_loss"] == output.metrics["test_loss"]
    with torch.no_grad():
        loss = trainer.model(**aioloader.collate([document(number) for number in range(count)])).loss.item()
    assert len(output.predictions) == count
    return output.label_ids[:, 0].tolist(), abs(output.metrics["test_loss"] - loss)


if __name__ == "__main__":
    scratch, numbers = Path(sys.argv[1]), aioloader.source(range(4))
    report = {
        "resumes": [wrong_resumes(scratch / str(sized), sized) for sized in (True, False)],
        "evaluations": [
            evaluation(scratch, *case)
            for case in ((5, True), (1, True), (5, False), (5, True, "pad"), (5, True, "drop"))
        ],
        "preempted": preemption(scratch / "preempted", "on_substep_end"),
        "other data": [wrong_weights(scratch / each.__name__, each) for each in (own_data, weighted_mix)],
        "out of order": [out_of_order(scratch, **shard) for shard in ({}, {"lanes": 4})],
        "own predictions": echoed(scratch, in_batches(own_data())),
        "losses": losses_over_the_right_one(scratch) + losses_over_the_right_one(scratch, parts_of_model=WORLD),
        "refusals": [refusal(scratch, numbers, 1), refusal(scratch, numbers.shard(), WORLD)],
        "curriculum": resumes_that_differ(
            scratch / "curriculum", partial(under_curriculum, hook="on_step_end", max_steps=-1, num_train_epochs=2)
        )[1],
        "one model": predicted_by_one_model(scratch),
    }
    (scratch / f"{RANK}.json").write_text(json.dumps(report))
