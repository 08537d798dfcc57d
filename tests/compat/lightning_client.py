"""Trains with Lightning: lightning_client.py FOLDER default|stretto"""

import sys

import classifier
import lightning
import torch
from lightning.pytorch.strategies import DDPStrategy
from torch import nn
from torch.utils.data import DataLoader

layers, data = classifier.make()
losses = []


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = layers

    def prepare_data(self):
        """The other ranks wait for this in a monitored barrier with a timeout of 10,000 days."""

    def training_step(self, batch, index):
        loss = nn.functional.cross_entropy(self.layers(batch[0]), batch[1])
        self.log("loss", loss, on_step=False, on_epoch=True, sync_dist=True)
        return loss

    def on_train_epoch_end(self):
        losses.append(self.trainer.callback_metrics["loss"].item())

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=0.01)


trainer = lightning.Trainer(
    accelerator="cpu",
    devices=2,
    strategy=DDPStrategy(process_group_backend="stretto") if sys.argv[2] == "stretto" else "ddp",
    max_epochs=5,
    default_root_dir=sys.argv[1],
    logger=False,
    enable_progress_bar=False,
)
trainer.fit(Model(), DataLoader(data, batch_size=8))
classifier.report(losses, layers.eval()(data.tensors[0]).detach())
torch.distributed.destroy_process_group()
