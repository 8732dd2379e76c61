"""Fine-tune Whisper with transformers' `Seq2SeqTrainer`, set up as its guides do.

`python -m benchmarks.whisper` runs this. Features are computed beforehand, outside the time, and
there is no gradient checkpointing or validation, all of which favours the speed that it prints.
"""

import argparse
import csv
import json
import math
import time
from pathlib import Path
from typing import Any

import soundfile
import torch
import transformers


class Clock(transformers.TrainerCallback):
    """Notes the wall and the CPU time of each update, and ends training after `cpu_seconds`."""

    def __init__(self, cpu_seconds: float) -> None:
        self.times: list[tuple[float, float]] = []
        self._cpu_seconds = cpu_seconds

    @property
    def share_used(self) -> float:
        """The share of the CPU time that has passed."""
        return (self.times[-1][1] - self.times[0][1]) / self._cpu_seconds if self.times else 0.0

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self.times.append((time.perf_counter(), time.process_time()))
        control.should_training_stop |= self.share_used >= 1

    on_train_begin = on_step_end


def train(args: argparse.Namespace, examples: list[dict[str, Any]]) -> dict[str, float]:
    """Train the model on `examples` as `args` say, save it, and return its figures."""
    model = transformers.WhisperForConditionalGeneration.from_pretrained(args.model)
    model.generation_config.language = args.language
    model.generation_config.task = "transcribe"
    model.generation_config.forced_decoder_ids = None
    speech_seconds = []

    def collate(batch: list[dict[str, Any]]) -> dict[str, torch.Tensor]:
        speech_seconds.append(sum(each["seconds"] for each in batch))
        # The model puts the start token before the labels itself.
        labels = [torch.tensor(each["labels"][1:]) for each in batch]
        return {
            "input_features": torch.stack([each["features"] for each in batch]),
            "labels": torch.nn.utils.rnn.pad_sequence(labels, True, padding_value=-100),
        }

    settings = transformers.Seq2SeqTrainingArguments(
        output_dir=str(args.folder),
        per_device_train_batch_size=args.batch_size,
        learning_rate=args.lr,
        max_steps=args.steps,
        save_strategy="no",
        report_to=[],
        remove_unused_columns=False,
        disable_tqdm=True,
        use_cpu=True,
    )
    clock = Clock(args.cpu_seconds)
    trainer = transformers.Seq2SeqTrainer(
        model, settings, data_collator=collate, train_dataset=examples, callbacks=[clock]
    )

    def factor(step: int) -> float:
        """Give the usual warm-up and linear decay, over whichever limit ends the run."""
        done = max(clock.share_used, step / args.steps)
        return max(0.0, min(0.1 + 9 * done, (1 - done) / 0.9))

    trainer.create_optimizer()
    trainer.lr_scheduler = torch.optim.lr_scheduler.LambdaLR(trainer.optimizer, factor)
    trainer.train()
    steps = trainer.state.global_step
    trainer.save_model()
    return {
        "steps": steps,
        "speech_seconds": sum(speech_seconds[:steps]),
        "cpu_seconds": clock.times[-1][1] - clock.times[0][1],
        # The first update also allocates the optimizer's state.
        "speed": sum(speech_seconds[1:steps]) / (clock.times[-1][0] - clock.times[1][0]),
    }


def main() -> None:
    """Train as the command line says, and write the model and `figures.json` to its folder."""
    parser = argparse.ArgumentParser("python -m benchmarks.seq2seq", description=__doc__)
    parser.add_argument("table", type=Path, help="a CSV file of path and text, at 16 kHz")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--model", required=True)
    parser.add_argument("--language", required=True)
    parser.add_argument("--batch-size", type=int, required=True)
    parser.add_argument("--lr", type=float, default=1e-4)
    parser.add_argument("--steps", type=int, default=1_000_000)
    parser.add_argument("--cpu-seconds", type=float, default=math.inf)
    args = parser.parse_args()
    processor = transformers.WhisperProcessor.from_pretrained(
        args.model, language=args.language, task="transcribe"
    )
    examples = []
    with args.table.open(encoding="utf-8", newline="") as file:
        for row in csv.DictReader(file):
            samples, rate = soundfile.read(row["path"], dtype="float32")
            inputs = processor(samples, sampling_rate=rate, text=row["text"])
            features = torch.as_tensor(inputs["input_features"][0])
            seconds = len(samples) / rate
            examples.append({"features": features, "labels": inputs["labels"], "seconds": seconds})
    figures = train(args, examples)
    processor.save_pretrained(args.folder)
    (args.folder / "figures.json").write_text(json.dumps(figures))


if __name__ == "__main__":
    main()
