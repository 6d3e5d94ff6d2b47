"""Builds the model of a job as the transformers and PEFT docs do."""

import copy
from typing import Any

import torch
from peft import LoraConfig, get_peft_model, prepare_model_for_kbit_training
from transformers import AutoConfig, AutoModelForCausalLM, BitsAndBytesConfig
from transformers.quantizers import AutoHfQuantizer

from harness.trial.job import Job
from harness.trial.settings import Trial

Model = Any  # A transformers or PEFT model, which forwards attributes in ways that no type describes.
DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}


def load_base(job: Job, device: torch.device) -> Model:
    """The model before adapters, with its pretrained weights or random ones."""
    trial = job.trial
    if trial.weights == "random":
        model = fill_at_random(skeleton(job, trial.attention), trial, device)
    else:
        model = AutoModelForCausalLM.from_pretrained(
            job.source,
            dtype=DTYPES[trial.precision],
            device_map={"": device},
            attn_implementation=trial.attention,
            quantization_config=_nf4(trial) if trial.method == "qlora" else None,
            trust_remote_code=trial.trust_remote_code,
        )
    if (chosen := model.config._attn_implementation) != trial.attention:
        raise RuntimeError(f"transformers would run {chosen} in place of attention={trial.attention}")
    return model


def skeleton(job: Job, attention: str) -> Model:
    """The model on the meta device: its modules and shapes, and no memory."""
    trust = job.trial.trust_remote_code
    if trust and "auto_map" in job.architecture:
        config = AutoConfig.from_pretrained(job.source, trust_remote_code=True)
    else:
        config = AutoConfig.for_model(**copy.deepcopy(job.architecture))
    with torch.device("meta"):
        return AutoModelForCausalLM.from_config(
            config, dtype=DTYPES[job.trial.precision], attn_implementation=attention, trust_remote_code=trust
        )


def fill_at_random(model: Model, trial: Trial, device: torch.device) -> Model:
    """Give a skeleton its weights, straight on `device`. QLoRA never holds more than one matrix unquantised."""
    if trial.method == "qlora":
        quantizer = model.hf_quantizer = AutoHfQuantizer.from_config(_nf4(trial), pre_quantized=False)
        quantizer.preprocess_model(model, device_map={"": device})
        quantizer.postprocess_model(model)
    std = getattr(model.config.get_text_config(), "initializer_range", None) or 0.02
    dtype = DTYPES[trial.precision]
    filled: dict[torch.Tensor, torch.nn.Parameter] = {}  # Tied weights stay one tensor.
    for module in model.modules():
        if is_quantised(module):
            _fill_quantised(module, std, dtype, device)
            continue
        for name, empty in list(module.named_parameters(recurse=False)):
            if empty not in filled:
                filled[empty] = torch.nn.Parameter(torch.zeros_like(empty, device=device), empty.requires_grad)
            setattr(module, name, filled[empty])
        for name, buffer in list(module.named_buffers(recurse=False)):
            setattr(module, name, torch.zeros_like(buffer, device=device) if buffer.is_meta else buffer.to(device))
    model.initialize_weights()
    return model


def adapt(model: Model, trial: Trial) -> Model:
    """Make a base model ready to train."""
    model.config.use_cache = False
    if trial.method == "qlora" and trial.qlora.upcast:
        model = prepare_model_for_kbit_training(model, use_gradient_checkpointing=False)
    if trial.checkpointing:
        # Renamed within transformers 5.
        enable = getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable
        enable({"use_reentrant": False})
    if trial.method != "full":
        lora = trial.lora
        config = LoraConfig(
            task_type="CAUSAL_LM",
            r=lora.rank,
            lora_alpha=lora.alpha,
            lora_dropout=lora.dropout,
            use_dora=lora.dora,
            target_modules=lora.targets if isinstance(lora.targets, str) else list(lora.targets),
        )
        model = get_peft_model(model, config)
    return model.train()  # In eval mode, where loading ends, checkpointing is silently off.


def is_quantised(module: torch.nn.Module) -> bool:
    return hasattr(module, "quant_state")


def _nf4(trial: Trial) -> Any:
    return BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype=DTYPES[trial.compute],
    )


def _fill_quantised(layer: Any, std: float, dtype: torch.dtype, device: torch.device) -> None:
    values = torch.empty(layer.out_features, layer.in_features, dtype=dtype, device=device).normal_(std=std)
    layer.weight = type(layer.weight)(values, requires_grad=False, **vars(layer.weight)).to(device)
    if layer.bias is not None:
        layer.bias = torch.nn.Parameter(torch.zeros_like(layer.bias, dtype=dtype, device=device), requires_grad=False)
    layer._is_hf_initialized = layer.weight._is_hf_initialized = True
