"""`unchanged.py trainer|lightning [VARIANT...]`: scripts that know nothing of devwatch.

Each prints the samples of every batch that it trains on, and at the end its weights. With `LEAK_MIB` it leaks.
"""

import os
import sys
import time
from pathlib import Path

import torch
from interrupting import place
from parts import fingerprint, seed

framework, *variants = sys.argv[1:]
RANKS = int(os.environ.get("WORLD_SIZE", 1))
SAMPLES, EPOCHS = int(os.environ.get("SAMPLES", 32 * RANKS)), 2
kept = []


def note_batch(samples):
    place()
    if leak := int(os.environ.get("LEAK_MIB", 0)):
        kept.append(bytearray(b"x") * (leak << 20))
        time.sleep(0.05)
    time.sleep(0.2 * Path("slow").exists())
    print("trained", *samples.tolist())


def with_trainer(learning_rate):
    import transformers

    class Subclass(transformers.Trainer):
        def train(self, *arguments, **options):
            return super().train(*arguments, **options)

        def compute_loss(self, model, inputs, *arguments, **options):
            if model.training:
                note_batch(inputs["input_ids"][:, 0])
            return super().compute_loss(model, inputs, *arguments, **options)

    settings = transformers.GPT2Config(n_layer=1, n_head=2, n_embd=16, vocab_size=SAMPLES)
    model = transformers.GPT2LMHeadModel(settings)
    if "lora" in variants:
        import peft

        model = peft.get_peft_model(model, peft.LoraConfig(target_modules=["c_attn"], fan_in_fan_out=True))
    rows = torch.randint(SAMPLES, (SAMPLES, 8))
    rows[:, 0] = torch.arange(SAMPLES)
    arguments = transformers.TrainingArguments(
        "out",
        learning_rate=learning_rate,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        num_train_epochs=EPOCHS,
        save_strategy="steps" if "own_saves" in variants else "no",
        save_steps=3,
        save_only_model="lora" in variants,
        disable_tqdm=True,
        use_cpu=not torch.cuda.is_available(),
        **{"fsdp": True, "fsdp_config": {"version": 2}, "ddp_backend": "gloo"} if "fsdp" in variants else {},
    )
    trainer = Subclass(model, arguments, train_dataset=[{"input_ids": row, "labels": row} for row in rows])
    trainer.train(Path("own").read_text() if Path("own").exists() else None)
    return model


def with_lightning(learning_rate):
    import lightning

    class Regression(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layers = torch.nn.Sequential(torch.nn.Dropout(0.2), torch.nn.Linear(8, 2))

        def configure_model(self):
            if "fsdp" in variants:
                torch.distributed.fsdp.fully_shard(self.layers, mesh=self.device_mesh["data_parallel"])

        def training_step(self, batch, _):
            note_batch(batch[0])
            return (self.layers(batch[1]) - 1).square().mean()

        def validation_step(self, batch, _):
            if "in_validation" in variants and self.global_step:
                place()
            self.layers(batch[1])

        def on_validation_end(self):
            print("validated", self.current_epoch, "after", self.global_step)

        def configure_optimizers(self):
            optimizer = torch.optim.Adam(self.parameters(), lr=learning_rate)
            return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)]

    data = torch.utils.data.TensorDataset(torch.arange(SAMPLES), torch.randn(SAMPLES, 8))
    workers = int("workers" in variants)
    model = Regression()
    lightning.Trainer(
        accelerator="cpu",
        devices=RANKS,
        strategy=lightning.pytorch.strategies.ModelParallelStrategy(RANKS, 1)
        if "fsdp" in variants
        else "auto",
        max_epochs=EPOCHS,
        accumulate_grad_batches=2,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    ).fit(
        model,
        torch.utils.data.DataLoader(data, batch_size=2, shuffle=True, num_workers=workers),
        torch.utils.data.DataLoader(data, batch_size=16),
    )
    return model


for rate in (0.01, 0.02) if "twice" in variants else (0.01,):
    seed()
    trained = {"trainer": with_trainer, "lightning": with_lightning}[framework](rate)
    print("weights", fingerprint(trained.state_dict()))
