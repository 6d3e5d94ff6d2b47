"""A real Trainer, resumed from a checkpoint, on a clock that only its steps, evaluations and saves move."""

import time
from types import SimpleNamespace

import pytest

STEP_S, BATCH, ACCUMULATION, LENGTH = 0.5, 2, 2, 8


def test_a_resumed_run_reads_the_same_from_its_output_and_its_state(cli, capsys, tmp_path, monkeypatch):
    import torch
    import transformers

    clock = SimpleNamespace(now=1000.0)
    for module in (transformers.trainer, transformers.trainer_utils):
        monkeypatch.setattr(module, "time", SimpleNamespace(**vars(time) | {"time": lambda: clock.now}))

    def taking(seconds):
        def event(*_, **__):
            clock.now += seconds

        return event

    class Timed(transformers.TrainerCallback):
        on_train_begin, on_step_end, on_prediction_step, on_save = map(taking, (20, STEP_S, 3, 7))

    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.embedding = torch.nn.Embedding(16, 16)

        def forward(self, input_ids, labels):
            return {
                "loss": torch.nn.functional.cross_entropy(self.embedding(input_ids).flatten(0, 1), labels.flatten())
            }

    def train(checkpoint=None):
        data = [{"input_ids": torch.arange(LENGTH), "labels": torch.arange(LENGTH)}] * 64
        arguments = transformers.TrainingArguments(
            tmp_path / "out",
            max_steps=16,
            per_device_train_batch_size=BATCH,
            gradient_accumulation_steps=ACCUMULATION,
            logging_steps=2,
            eval_strategy="steps",
            eval_steps=6,
            save_steps=6,
            include_num_input_tokens_seen="all",
            use_cpu=True,
            report_to=[],
        )
        trainer = transformers.Trainer(Model(), arguments, train_dataset=data, eval_dataset=data[:2], callbacks=[Timed])
        trainer.train(checkpoint)
        trainer.save_state()

    train()
    train(str(tmp_path / "out/checkpoint-6"))
    (tmp_path / "job.log").write_text(capsys.readouterr().out)
    for name in ("job.log", "out/trainer_state.json"):
        answer = cli("logs", name, "--json").json
        assert answer["tokens_per_s"] == pytest.approx(BATCH * ACCUMULATION * LENGTH / STEP_S)
        assert answer["steady"] and answer["stretches_used"] == [0, 1]
    assert answer["mean_step_s"] == pytest.approx(STEP_S)
