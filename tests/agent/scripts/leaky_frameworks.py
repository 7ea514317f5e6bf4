"""`leaky_frameworks.py KIND MIB`: trains for two epochs on workers that lose MIB a batch, and prints its weights."""

import hashlib
import os
import sys
import time

import torch
from torch.utils.data import DataLoader, Dataset, DistributedSampler

KIND, LEAK, BATCH_SIZE = sys.argv[1], int(sys.argv[2]), 4
WORKERS = {"num_workers": 2, "persistent_workers": True}


class Samples(Dataset):
    def __init__(self):
        self.kept = []

    def __len__(self):
        return 100 * BATCH_SIZE * int(os.environ.get("WORLD_SIZE", "1"))

    def __getitem__(self, index):
        self.kept.append(b"x" * ((LEAK << 20) // BATCH_SIZE))
        return {"inputs": torch.randn(8) + index % 7}


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.Sequential(torch.nn.Dropout(0.2), torch.nn.Linear(8, 8))

    def forward(self, inputs):
        time.sleep(0.08 * bool(LEAK))
        return {"loss": (self.layers(inputs) - inputs).square().mean()}


def trainer(model):
    import transformers

    options = {f"dataloader_{name}": value for name, value in WORKERS.items()}
    arguments = transformers.TrainingArguments(
        "out", num_train_epochs=2, per_device_train_batch_size=BATCH_SIZE, save_strategy="no", **options
    )
    transformers.Trainer(model, arguments, train_dataset=Samples()).train()


def lightning(model):
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = model

        def training_step(self, batch):
            return self.model(**batch)

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    lightning.seed_everything(0, workers=True)
    fitter = lightning.Trainer(
        max_epochs=2, logger=False, enable_checkpointing=False, enable_progress_bar=False
    )
    fitter.fit(Module(), DataLoader(Samples(), BATCH_SIZE, shuffle=True, **WORKERS))


def ddp(model):
    torch.distributed.init_process_group("gloo")
    shared, optimizer = torch.nn.parallel.DistributedDataParallel(model), torch.optim.Adam(model.parameters())
    loader = DataLoader(data := Samples(), BATCH_SIZE, sampler=DistributedSampler(data), **WORKERS)
    for epoch in range(2):
        loader.sampler.set_epoch(epoch)
        for batch in loader:
            optimizer.zero_grad()
            shared(**batch)["loss"].backward()
            optimizer.step()
    torch.distributed.barrier()


torch.manual_seed(0)
globals()[KIND](model := Model())
weights = repr([tensor.tolist() for tensor in model.parameters()])
sys.stdout.write(f"\nweights {hashlib.sha256(weights.encode()).hexdigest()}\n")
