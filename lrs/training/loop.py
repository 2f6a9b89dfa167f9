"""The one training loop: seeded, shared among ranks, stopped by validation loss, and resumable."""

import copy
import io
import math
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from lrs import progress
from lrs.about import __version__
from lrs.core.tensors import checksum
from lrs.errors import LRSError
from lrs.files import read_sealed, write_sealed
from lrs.training import ranks
from lrs.training.corpus import Corpus


class Stage(nn.Module):
    """Something to train. Every rank sees the same batches, and computes the loss of its own share."""

    name: str
    epochs: int
    patience = 2
    learning_rate = 1e-3
    weight_decay = 0.0
    identity: Any = None
    """inputs that its starting weights do not show"""

    def batches(self, epoch: int | None) -> Iterable[Any]:
        """One epoch's batches, drawn from torch's seeded generator; for None, the validation batches."""
        raise NotImplementedError

    def loss(self, batch: Any) -> tuple[Tensor, float]:
        """The summed loss of `ranks.share(batch)`, and the weight to divide it by."""
        raise NotImplementedError

    def rate_factor(self, epoch: int, step: int) -> float:
        return 1.0

    def after_step(self) -> None:
        pass


@dataclass(frozen=True)
class Trainer:
    seed: int
    device: torch.device
    checkpoints: Path
    job: Any
    """whatever else decides the result; a checkpoint is used only by the same job"""

    @classmethod
    def on(cls, corpus: Corpus, seed: int, device: torch.device, checkpoints: Path, model: Any = None) -> Trainer:
        return cls(
            seed, device, checkpoints, [[store.digest() for store in corpus.stores], sorted(corpus.held_out), model]
        )

    def train(self, stage: Stage) -> dict[str, Any]:
        """Leave `stage` at its best epoch, on the CPU, and report on it."""
        progress.stage(f"training the {stage.name}")
        stage.to(self.device)
        optimizer = torch.optim.AdamW(stage.parameters(), betas=(0.9, 0.98), weight_decay=stage.weight_decay)
        path = self._checkpoint(stage)
        losses: list[float] = []
        best = None
        if kept := read_sealed(path):
            saved = torch.load(io.BytesIO(kept), map_location=self.device, weights_only=True)
            stage.load_state_dict(saved["stage"])
            optimizer.load_state_dict(saved["optimizer"])
            losses, best = saved["losses"], saved["best"]
        ranks.wait()
        with progress.bar(stage.name, stage.epochs - len(losses), "epoch") as bar:
            while len(losses) < stage.epochs and not (losses and min(losses) < min(losses[-stage.patience :])):
                self._epoch(stage, optimizer, len(losses))
                losses.append(_validation_loss(stage))
                if not math.isfinite(losses[-1]):
                    raise LRSError(f"training the {stage.name} diverged; the hidden states may not be finite")
                if losses[-1] == min(losses):
                    best = copy.deepcopy(stage.state_dict())
                if ranks.rank() == 0:
                    state = {"stage": stage.state_dict(), "optimizer": optimizer.state_dict(), "best": best}
                    torch.save(state | {"losses": losses}, buffer := io.BytesIO())
                    write_sealed(path, buffer.getvalue())
                bar.set_postfix(validation_loss=losses[-1], refresh=False)
                bar.update()
        assert best is not None
        stage.load_state_dict(best)
        stage.cpu().eval().requires_grad_(False)
        return {"epochs": len(losses), "validation_loss": min(losses)}

    def _checkpoint(self, stage: Stage) -> Path:
        """Named by the stage's starting point too, which holds what it took from earlier stages."""
        job = checksum(stage.state_dict(), [__version__, self.seed, self.job, stage.identity, ranks.count()])
        return self.checkpoints / f"{stage.name.replace(' ', '-')}-{job[:16]}.pt"

    def _epoch(self, stage: Stage, optimizer: torch.optim.Optimizer, epoch: int) -> None:
        torch.manual_seed(self.seed * 1009 + epoch)
        parameters = list(stage.train().parameters())
        for step, batch in enumerate(stage.batches(epoch)):
            # Dropout must not move the generator that draws the batches, or the ranks would part ways.
            dropout_seed = int(torch.randint(2**31, ())) + ranks.rank()
            with torch.random.fork_rng(devices=[]):
                torch.manual_seed(dropout_seed)
                loss, weight = stage.loss(batch)
            gradients = torch.autograd.grad(loss, parameters) if weight else [torch.zeros_like(p) for p in parameters]
            flat = [*(part.flatten() for part in gradients), gradients[0].new_tensor([weight])]
            summed = ranks.total(torch.cat(flat))
            mean = summed[:-1] / summed[-1]
            mean /= mean.norm().clamp_min(1)
            for parameter, part in zip(parameters, mean.split([p.numel() for p in parameters]), strict=True):
                parameter.grad = part.view_as(parameter)
            optimizer.param_groups[0]["lr"] = stage.learning_rate * stage.rate_factor(epoch, step)
            optimizer.step()
            stage.after_step()


@torch.no_grad()
def _validation_loss(stage: Stage) -> float:
    sums = torch.zeros(2, dtype=torch.float64)
    for batch in stage.eval().batches(None):
        loss, weight = stage.loss(batch)
        sums += torch.tensor([float(loss), weight])
    loss, total = ranks.total(sums)
    return float(loss / total)
