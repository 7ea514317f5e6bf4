"""`lightning_fit.py [STEPS [CHECKPOINT]]`: an ordinary Lightning script. A file named `crash` ends it."""

import os
import sys
from pathlib import Path

import lightning
import torch
from parts import fingerprint, seed

last, checkpoint = (*sys.argv[1:], None, None)[:2]


class Regression(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(8, 1)

    def training_step(self, batch, _):
        if Path("crash").exists():
            raise torch.OutOfMemoryError("raised by the test")
        return (self.layer(batch) - 1).square().mean()

    def on_train_batch_start(self, *_):
        if self.global_rank == 0:
            print(self.global_step, fingerprint(self.state_dict()))

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), lr=1e-4)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9999)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


seed()
data = torch.utils.data.DataLoader(torch.randn(1, 8).expand(400, 8), batch_size=4)
trainer = lightning.Trainer(
    accelerator="cpu",
    devices=int(os.environ.get("WORLD_SIZE", 1)),
    max_epochs=-1,
    max_steps=int(last or -1),
    logger=False,
    enable_checkpointing=False,
    enable_progress_bar=False,
    enable_model_summary=False,
)
trainer.fit(Regression(), data, ckpt_path=checkpoint)
