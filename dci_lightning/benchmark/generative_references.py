"""TRL's `SFTTrainer` and batched `generate`, with the model, adapter, resolution and precision of our settings."""

import tempfile
from collections.abc import Sequence
from itertools import batched
from typing import Any

import torch
from PIL import Image

from dci_lightning.benchmark.timers import Timing, get_peak_gigabytes, read_clock
from dci_lightning.data.records import Record
from dci_lightning.models.base import read_pixels
from dci_lightning.models.generative.backbone import create_lora_config
from dci_lightning.models.generative.chat import get_image_options
from dci_lightning.models.generative.loading import load_base_model
from dci_lightning.settings import GenerativeSettings
from dci_lightning.training import hardware

BATCH_SIZE = 16


def _load_model(settings: GenerativeSettings) -> tuple[Any, Any]:
    model, processor, _ = load_base_model(settings, None)
    vars(processor.image_processor).update(get_image_options(model.config.model_type, settings.image_size))
    hardware.reuse_freed_memory()
    return model.to("cuda" if torch.cuda.is_available() else "cpu"), processor


def _read_images(records: Sequence[Record], size: int) -> list[Image.Image]:
    return [*map(Image.fromarray, read_pixels([record.image for record in records], size).numpy())]


def time_trl(settings: GenerativeSettings, records: Sequence[Record], warmup_steps: int, step_count: int) -> Timing:
    """Seconds for each question. Every step is the same work, as TRL shares nothing between questions."""
    from datasets import Dataset
    from transformers import PrinterCallback, TrainerCallback
    from trl import SFTConfig, SFTTrainer

    timestamps = []

    class StepTimer(TrainerCallback):
        def on_step_end(self, *args: Any, **kwargs: Any) -> None:
            timestamps.append(read_clock())

        on_train_begin = on_step_end

    model, processor = _load_model(settings)
    rows = {
        "image": _read_images(records, settings.image_size),
        "prompt": [[{"role": "user", "content": record.question}] for record in records],
        "completion": [[{"role": "assistant", "content": record.answer}] for record in records],
    }
    with tempfile.TemporaryDirectory() as directory:
        config = SFTConfig(
            directory,
            per_device_train_batch_size=BATCH_SIZE,
            dataloader_drop_last=True,
            max_steps=warmup_steps + step_count,
            max_length=None,
            bf16=hardware.has_native_bfloat16("auto"),
            use_cpu=not torch.cuda.is_available(),
            gradient_checkpointing=settings.checkpoint_activations,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        trainer = SFTTrainer(
            model,
            config,
            train_dataset=Dataset.from_dict(rows),
            processing_class=processor,
            peft_config=create_lora_config(model, settings),
            callbacks=[StepTimer()],
        )
        trainer.remove_callback(PrinterCallback)
        trainer.train()
    seconds = (timestamps[-1] - timestamps[warmup_steps]) / (step_count * BATCH_SIZE)
    return {"seconds": seconds, "gigabytes": get_peak_gigabytes()}


def time_generate(settings: GenerativeSettings, records: Sequence[Record]) -> Timing:
    """Seconds for each question."""
    model, processor = _load_model(settings)
    start_time = read_clock()
    for batch in batched(records, BATCH_SIZE):
        contents = [
            [{"type": "image"}, {"type": "text", "text": settings.prompt.replace("{question}", record.question)}]
            for record in batch
        ]
        conversations = [[{"role": "user", "content": content}] for content in contents]
        inputs = processor(
            text=processor.apply_chat_template(conversations, add_generation_prompt=True, tokenize=False),
            images=[[image] for image in _read_images(batch, settings.image_size)],
            padding=True,
            padding_side="left",
            return_tensors="pt",
        ).to(model.device, model.dtype)
        model.generate(**inputs, do_sample=False, max_new_tokens=settings.max_answer_tokens)
    return {"seconds": (read_clock() - start_time) / len(records)}
