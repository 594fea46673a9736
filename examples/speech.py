"""From tar shards of sounds and transcripts to batches for whisper-tiny.

Whisper's encoder always takes 30 seconds, so the padding to save is in the transcripts: they are bucketed by length.
"""

import io
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import soundfile
import torch
import transformers

import aioloader
from aioloader.media import load_audio

MODEL = "openai/whisper-tiny"
RATE = 16_000
NOTES = {"do": 262, "re": 294, "mi": 330, "fa": 349, "so": 392, "la": 440, "ti": 494}


def write_shards(folder: Path) -> None:
    """Stands in for a corpus: tunes with the names of their notes, at two sampling rates, and one broken file."""
    random = np.random.default_rng(0)
    with aioloader.Writer(folder / "speech-{:03}.tar", max_records=3) as writer:
        for count, rate in zip([2, 9, 3, 10], [44_100, 8_000] * 2, strict=True):
            names = random.choice(list(NOTES), count)
            tune = np.sin(2 * np.pi * np.outer([NOTES[name] for name in names], np.arange(rate // 4) / rate)).ravel()
            soundfile.write(sound := io.BytesIO(), tune / 2, rate, format="FLAC")
            writer.write({"flac": sound.getvalue(), "txt": " ".join(names)})
        writer.write({"flac": sound.getvalue()[:1000], "txt": "cut short"})


def main(folder: Path) -> None:
    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()
    processor = transformers.WhisperProcessor.from_pretrained(MODEL, language="en", task="transcribe")
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = transformers.WhisperForConditionalGeneration.from_pretrained(MODEL).to(device)

    def prepare(record: dict[str, Any]) -> dict[str, Any]:
        # A longer sound is skipped: the processor would cut it, and it would no longer match its transcript.
        sound = load_audio(record["flac"], rate=RATE, mono=True, max_seconds=30)
        features = processor.feature_extractor(sound[0].numpy(), sampling_rate=RATE).input_features[0]
        # The model puts the first token back itself.
        return {"input_features": features, "labels": processor.tokenizer(record["txt"].decode()).input_ids[1:]}

    write_shards(folder)
    batches = (
        aioloader.read(folder / "speech-*.tar")
        .shuffle(window=1000)
        .map(prepare, errors="skip")
        .bucket(lambda sample: len(sample["labels"]), max_tokens=32, pad={"labels": -100})
    )
    with aioloader.Loader(batches, seed=0, device=device, on_skip=print) as loader, torch.no_grad():
        for batch in loader:
            loss = model(input_features=batch["input_features"], labels=batch["labels"]).loss
            features, labels = (tuple(batch[field].shape) for field in ("input_features", "labels"))
            print(f"features {features}, labels {labels}, loss {loss:.1f}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary))
