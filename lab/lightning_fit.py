"""A Lightning DDP fit on two CPU ranks. With FAULTY_RANK set, that rank raises in its second step."""

import os

import pytorch_lightning as lightning
import torch


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(2, 1)

    def training_step(self, batch, number):
        if number == 1 and os.environ.get("FAULTY_RANK") == str(self.global_rank):
            raise ValueError("a bad batch")
        return self.layer(batch).sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


if __name__ == "__main__":
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = lightning.Trainer(accelerator="cpu", devices=2, strategy="ddp", max_epochs=1, **quiet)
    trainer.fit(Model(), torch.utils.data.DataLoader(torch.ones(8, 2)))
    print(f"fitted on {trainer.world_size} ranks")
