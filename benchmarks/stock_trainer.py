"""The baseline for a row: a fresh interpreter that runs Trainer for 140 steps, as optimum-benchmark does."""

import sys

import peft
import torch
import transformers

from harness.trial.presets import Presets

if __name__ == "__main__":
    folder, seq_len = sys.argv[1], int(sys.argv[2])
    config = transformers.AutoConfig.for_model(**Presets().models["tiny"].config)
    adapters = peft.LoraConfig(task_type="CAUSAL_LM", r=16, lora_alpha=32, target_modules="all-linear")
    model = peft.get_peft_model(transformers.AutoModelForCausalLM.from_config(config), adapters)
    samples = [{"input_ids": ids, "labels": ids} for ids in torch.randint(config.vocab_size, (140, seq_len))]
    arguments = transformers.TrainingArguments(
        folder,
        max_steps=140,
        per_device_train_batch_size=1,
        gradient_checkpointing=True,
        use_cpu=True,
        save_strategy="no",
    )
    transformers.Trainer(model, arguments, train_dataset=samples).train()
