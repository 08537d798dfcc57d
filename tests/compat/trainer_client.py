"""Trains with Transformers' Trainer: trainer_client.py FOLDER default|stretto"""

import sys

import classifier
import torch
import torch.distributed as dist
from torch import nn
from transformers import Trainer, TrainingArguments


class Model(nn.Module):
    def __init__(self, layers):
        super().__init__()
        self.layers = layers

    def forward(self, inputs, labels):
        logits = self.layers(inputs)
        return {"loss": nn.functional.cross_entropy(logits, labels), "logits": logits}


if sys.argv[2] == "stretto":
    dist.init_process_group("stretto")
arguments = TrainingArguments(
    output_dir=sys.argv[1],
    use_cpu=True,
    num_train_epochs=5,
    learning_rate=0.02,
    logging_strategy="epoch",
    eval_strategy="epoch",
    save_strategy="epoch",
    report_to="none",
)
layers, data = classifier.make()
samples = [{"inputs": inputs, "labels": label} for inputs, label in data]
trainer = Trainer(Model(layers), arguments, train_dataset=samples, eval_dataset=samples)
trainer.train()
losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
classifier.report(losses, torch.from_numpy(trainer.predict(samples).predictions))
dist.destroy_process_group()
