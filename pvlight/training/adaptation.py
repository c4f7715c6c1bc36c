"""Fine-tuning on a few checked plots, so that the network learns from them and keeps what it knew.

A hundred plots are too few to train on freely: a network that fits them forgets the kinds of roof that they
lack. The learning rate is therefore low, the batch norms keep their statistics, and the result is a weighted
mean of the tuned weights and the earlier ones (Wortsman et al., "Robust fine-tuning of zero-shot models",
CVPR 2022).
"""

import warnings
from collections.abc import Sequence
from copy import deepcopy
from dataclasses import replace
from datetime import timedelta
from functools import partial

import numpy as np
import torch
from lightning.pytorch import Trainer, seed_everything
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.utilities.warnings import PossibleUserWarning
from torch import Tensor, nn
from torch.optim import AdamW
from tqdm import tqdm

from pvlight.data.dataset import Tile
from pvlight.data.masks import IGNORE_INDEX
from pvlight.inference.model import Model, as_model
from pvlight.inference.torch_backend import TorchNetwork
from pvlight.models.devices import choose_device, choose_dtype, memory_format
from pvlight.models.losses import CrossEntropyDiceLoss
from pvlight.training.augmentation import Augmentation
from pvlight.training.crops import CropShares, TileDataModule, cell_sums
from pvlight.training.module import SegmentationModule
from pvlight.training.trainer import PRECISION_NAMES, isolated_process_state, progress_bar

# The built-in network takes under four minutes for these steps on one core. A larger one ends on time.
STEPS, MAX_TIME = 900, timedelta(minutes=4)
# The crops on false positives are chosen anew for each epoch.
_STEPS_PER_EPOCH = 50
_CROP_PX, _BATCH_SIZE = 96, 8
_OPTIMIZER = partial(AdamW, lr=3e-4, weight_decay=0.0)
# All that carries over to other sites is learned by the encoder, so it gets the full learning rate.
_ENCODER_LR_FACTOR = 1.0
TUNED_SHARE = 0.5
"""The tuned weights' share of the result. With more, held-out plots gain, but other sites lose."""
_SHARES = CropShares(on_pv=0.5, on_errors=0.2)
# This is the built-in model's own augmentation, with more shadows and pasted arrays. With a milder one, the
# network fits the few checked roofs, and gained about half as much on South Tyrol's train sites.
_AUGMENTATION = Augmentation(
    scale_jitter=0.35,
    colour_jitter=0.4,
    shadows=0.3,
    decoys=0.35,
    dark_modules=0.2,
    pasted_arrays=0.25,
)
# Background above this probability is a near miss, and is shown as often as a false positive.
_NEAR_MISS = 0.1


@isolated_process_state()
def fine_tuned(model: Model, tiles: Sequence[Tile]) -> Model:
    """Return a checkpoint's ``model`` after it has learned from ``tiles``, and without a calibration."""
    seed_everything(0, verbose=False)
    earlier = model.network.module
    device = choose_device(model.options.device, earlier)
    tuned = deepcopy(earlier).to(memory_format=memory_format(device)).train()
    data = TileDataModule(
        tiles,
        [],
        gsd=model.gsd,
        crop_size=min(_CROP_PX, model.tile_size),
        tile_size=model.tile_size,
        batch_size=_BATCH_SIZE,
        num_workers=0,
        shares=_SHARES,
        augmentation=_AUGMENTATION,
    )
    data.sampler.length = _STEPS_PER_EPOCH * _BATCH_SIZE
    data.sampler.note(torch.arange(len(data.crops)), _false_pixels(model, tiles, data.crops.size))
    loss = CrossEntropyDiceLoss(IGNORE_INDEX, dice_weight=0.5)
    module = SegmentationModule(
        tuned, model.card, loss, _OPTIMIZER, {}, data.sampler, _ENCODER_LR_FACTOR, freeze_norms_after=0
    )
    with warnings.catch_warnings(action="ignore", category=PossibleUserWarning):
        _trainer(device).fit(module, data.train_dataloader())
    _move_towards(tuned.cpu(), earlier, 1 - TUNED_SHARE)
    is_synthetic = model.card.synthetic and all(tile.synthetic for tile in tiles)
    card = replace(model.card, builtin_version=None, synthetic=is_synthetic)
    return Model(TorchNetwork(tuned.eval()), card, {}, model.options)


def _trainer(device: torch.device) -> Trainer:
    return Trainer(
        accelerator=device.type,
        devices=1,
        plugins=[LightningEnvironment()],  # Inside a SLURM job, too, this is a single process.
        precision=PRECISION_NAMES[choose_dtype("auto", device)],
        max_epochs=-1,
        max_steps=STEPS,
        max_time=MAX_TIME,
        limit_val_batches=0,
        gradient_clip_val=1.0,
        callbacks=[progress_bar()],
        logger=False,
        enable_checkpointing=False,
        enable_model_summary=False,
    )


def _false_pixels(model: Model, tiles: Sequence[Tile], crop_size: int) -> Tensor:
    """Count each cell's background that the model takes for PV. Random crops would seldom meet it."""
    one_view = as_model(model, tta="none")
    counts = []
    for tile in tqdm(tiles, desc="Finding mistakes", unit="tile", leave=False, delay=2):
        rgb, target = tile.read(model.gsd)
        is_false = (one_view.probabilities(rgb) > _NEAR_MISS) & (target == 0)
        counts.append(cell_sums(is_false, crop_size).ravel())
    return torch.from_numpy(np.concatenate(counts))


@torch.no_grad()
def _move_towards(network: nn.Module, other: nn.Module, share: float) -> None:
    for own, theirs in zip(network.state_dict().values(), other.state_dict().values(), strict=True):
        if own.is_floating_point():
            own.lerp_(theirs, share)
