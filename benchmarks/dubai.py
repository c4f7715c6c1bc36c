"""A small land-cover network on the Dubai pictures, trained with or without class weights.

    python -m benchmarks.dubai DATA/dubai OUT weighted    # or unweighted. Each takes about 3 CPU minutes.

It saves the logits of the val and test pictures, which `benchmarks.choice` reads.
"""

import argparse
from pathlib import Path

import numpy as np
import segmentation_models_pytorch as smp
import torch
from PIL import Image
from torch import Tensor, nn

CLASSES = ("building", "land", "road", "vegetation", "water")
UNLABELLED = 255
STEPS, BATCH, CROP = 400, 8, 96
REDUCTION = 2

Pictures = list[tuple[Tensor, Tensor]]


def pictures(split: Path) -> Pictures:
    """Return each normalized picture and its labels, reduced, and cut to a multiple of 32 px."""
    pairs = []
    for path in sorted((split / "images").iterdir()):
        image = Image.open(path).convert("RGB").reduce(REDUCTION)
        mask = Image.open(split / "masks" / f"{path.stem}.png").resize(image.size, Image.Resampling.NEAREST)
        box = (0, 0, image.width // 32 * 32, image.height // 32 * 32)
        pixels = torch.from_numpy(np.array(image.crop(box))).permute(2, 0, 1)
        pairs.append(((pixels / 255 - 0.45) / 0.225, torch.from_numpy(np.array(mask.crop(box))).long()))
    return pairs


def random_batch(train: Pictures, random: np.random.Generator) -> tuple[Tensor, Tensor]:
    images, targets = [], []
    for number in random.integers(len(train), size=BATCH):
        image, target = train[number]
        top, left = (random.integers(side - CROP + 1) for side in target.shape)
        window = (..., slice(top, top + CROP), slice(left, left + CROP))
        turns = int(random.integers(4))
        gain = torch.from_numpy(random.uniform(0.7, 1.3, (3, 1, 1))).float()
        images.append(image[window].rot90(turns, (-2, -1)) * gain + random.uniform(-0.4, 0.4))
        targets.append(target[window].rot90(turns, (-2, -1)))
    return torch.stack(images).contiguous(memory_format=torch.channels_last), torch.stack(targets)


def trained(train: Pictures, weighted: bool, seed: int) -> nn.Module:
    """Train a U-Net by cross-entropy. The class weights are the inverse of the classes' shares."""
    torch.manual_seed(seed)
    random = np.random.default_rng(seed)
    network = smp.Unet(
        "tu-resnet18", 4, encoder_weights=True, decoder_channels=(96, 48, 24, 16), classes=len(CLASSES)
    )
    network.to(memory_format=torch.channels_last)
    # Every picture is drawn equally often, whatever its size.
    shares = sum(
        target.flatten().bincount(minlength=256)[: len(CLASSES)] / target.numel() for _, target in train
    )
    loss = nn.CrossEntropyLoss(shares.median() / shares if weighted else None, ignore_index=UNLABELLED)
    optimizer = torch.optim.AdamW(network.parameters(), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 2e-3, total_steps=STEPS)
    for _ in range(STEPS):
        images, targets = random_batch(train, random)
        optimizer.zero_grad()
        loss(network(images), targets).backward()
        optimizer.step()
        schedule.step()
    return network.eval()


def main(data: Path, out: Path, loss: str, seed: int) -> None:
    splits = {name: pictures(data / name) for name in ("train", "val", "test")}
    network = trained(splits.pop("train"), loss == "weighted", seed)
    with torch.inference_mode():
        logits = {
            name: [(network(image[None]).half(), target[None].byte()) for image, target in pairs]
            for name, pairs in splits.items()
        }
    out.mkdir(parents=True, exist_ok=True)
    torch.save(logits, out / f"{loss}-{seed}.pt")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("loss", choices=("weighted", "unweighted"))
    parser.add_argument("--seed", type=int, default=0)
    main(**vars(parser.parse_args()))
