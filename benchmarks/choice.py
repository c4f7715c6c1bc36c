"""What method="auto" chooses and what that gains, and what target_recall delivers.

    python -m benchmarks.choice dubai OUT/weighted-0.pt OUT/unweighted-0.pt   # from benchmarks.dubai
    python -m benchmarks.choice synthetic DATA/audit-bins.json
    python -m benchmarks.choice recall DATA/california CHECKPOINT

Every calibration is fitted to one set of images, and scored on another, in float64 and on all pixels.
"""

import argparse
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from tabulate import tabulate
from torch import Tensor

from benchmarks.stand_in import stand_in_pixels
from pvlight import fit_calibration, load_segmenter

UNLABELLED = 255
SHARES = (0.55, 0.25, 0.12, 0.06, 0.02)
Batches = list[tuple[Tensor, Tensor]]


def softmax_scores(probabilities: Tensor, labels: Tensor) -> list[str]:
    """Return the class-wise ECE, the NLL and the range of the area ratios of rows of probabilities."""
    p, is_true = probabilities.double().numpy(), np.eye(probabilities.shape[1], dtype=bool)[labels.numpy()]
    bins = np.searchsorted(np.arange(1, 15) / 15, p)
    errors = [np.abs(np.bincount(*pair)).sum() / len(p) for pair in zip(bins.T, (p - is_true).T, strict=True)]
    ratios = p.sum(axis=0) / is_true.sum(axis=0)
    return [
        f"{np.mean(errors):.2%}",
        f"{-np.log(p[is_true]).mean():.3f}",
        f"{min(ratios):.2f} to {max(ratios):.2f}",
    ]


def dubai(files: Sequence[Path]) -> None:
    rows = []
    for path in files:
        splits = torch.load(path)
        record = fit_calibration(splits["val"], "multiclass", ignore_index=UNLABELLED)
        print(f"{path.stem}: {record.method}, because {record.chosen_because}.")
        logits = torch.cat([z[0].flatten(1).T[y.ravel() != UNLABELLED] for z, y in splits["test"]]).float()
        labels = torch.cat([y[y != UNLABELLED] for _, y in splits["test"]])
        rows.append([path.stem, "raw", *softmax_scores(logits.softmax(dim=1), labels)])
        for method in record.methods:
            name = f"{method} (auto)" if method == record.method else method
            rows.append([path.stem, name, *softmax_scores(record.probabilities(logits, method), labels)])
    print(tabulate(rows, ["", "", "class-wise ECE", "NLL", "area ratios"], disable_numparse=True))


def weighted_logits(
    weights: Sequence[float], temperature: float, seed: int, images: int = 20, side: int = 64
) -> tuple[Tensor, Tensor]:
    """Draw labels, and the logits of the best network for a loss with these class ``weights``.

    The classes have `SHARES`, which vary between the images. With two weights the task is binary.
    """
    random = np.random.default_rng(seed)
    shares = np.array(SHARES if len(weights) > 2 else (1 - SHARES[-1], SHARES[-1]))
    own = random.dirichlet(100 * shares, images)
    labels = np.array([random.choice(len(shares), (side, side), p=one) for one in own])
    # The evidence is 2 for the true class, plus unit noise, so its log-likelihood is twice the evidence.
    evidence = 2 * np.eye(len(shares))[labels] + random.normal(size=(*labels.shape, len(shares)))
    logits = temperature * (2 * evidence + np.log(shares * weights))
    if len(weights) == 2:
        return torch.from_numpy(logits[..., 1] - logits[..., 0]).float(), torch.from_numpy(labels)
    return torch.from_numpy(logits).float().movedim(-1, 1), torch.from_numpy(labels)


def synthetic(table: Path) -> None:
    for weights in ([1 / share for share in SHARES], [1, 1.5, 2, 3, 5], [1, 10]):
        task = "binary" if len(weights) == 2 else "multiclass"
        record = fit_calibration([weighted_logits(weights, 1.5, 0, images=1600, side=24)], task)
        logits, labels = weighted_logits(weights, 1.5, 1, images=1600, side=24)
        print(f"Weights {np.round(weights, 1).tolist()}: auto takes {record.method}. Area ratios:")
        for method in ("temperature", record.method):
            p = record.probabilities(logits, method).double()
            areas = torch.stack([(1 - p).sum(), p.sum()]) if task == "binary" else p.sum(dim=(0, 2, 3))
            print(f"  {method}: {(areas / labels.ravel().bincount()).numpy().round(3).tolist()}")
    for task, weights in (("multiclass", [1] * 5), ("binary", [1, 1])):
        methods = [fit_calibration([weighted_logits(weights, 2, seed)], task).method for seed in range(100)]
        print(f"A pure temperature error, {task}: kept in {methods.count('temperature')} of 100 seeds.")
    logits, labels = stand_in_pixels(table)
    for name, order in (
        ("sorted", slice(None)),
        ("shuffled", np.random.default_rng(0).permutation(len(logits))),
    ):
        record = fit_calibration([(logits[order].reshape(-1, 320, 320), labels[order].reshape(-1, 320, 320))])
        print(f"The audit's table, {name}: T = {record.temperature:.4f}.")
        print(f"  {record.method}, because {record.chosen_because}.")


@torch.inference_mode()
def recall(data: Path, checkpoint: Path) -> None:
    """Halve the groups of val and test at random, fit to one half, and take the other's mean recall."""
    network = load_segmenter(checkpoint)
    groups: dict[str, Batches] = defaultdict(list)
    for path in sorted([*data.glob("val/images/*"), *data.glob("test/images/*")]):
        image = torch.from_numpy(np.array(Image.open(path).convert("RGB"))).permute(2, 0, 1) / 255
        mask = torch.from_numpy(np.array(Image.open(path.parents[1] / "masks" / f"{path.stem}.png")) > 0)
        # Only the positive pixels bear on a recall, so most of the others are left out, for speed.
        is_kept = mask | (torch.arange(mask.numel()).view_as(mask) % 31 == 0)
        groups[path.stem.partition("-")[0]].append(
            (network(image[None])[0, 0][is_kept][None], mask[is_kept][None])
        )
    recalls = []
    for seed in range(200):
        halves = np.array_split(np.random.default_rng(seed).permutation(list(groups)), 2)
        fitted, new = ([tile for group in half for tile in groups[group]] for half in halves)
        record = fit_calibration([_padded(fitted)], "binary", ignore_index=UNLABELLED, target_recall=0.9)
        logits, labels = _padded(new)
        found = record.mask(logits, threshold="target-recall") & (labels == 1)
        recalls.append(float((found.sum(dim=1) / (labels == 1).sum(dim=1)).nanmean()))
    tiles = sum(map(len, groups.values()))
    low, high = np.quantile(recalls, [0.05, 0.95])
    print(f"{tiles} tiles in {len(groups)} groups, target_recall=0.9, 200 halvings:")
    print(f"the mean recall is {np.mean(recalls):.4f}, and from {low:.3f} to {high:.3f} in 90% of them.")


def _padded(tiles: Batches) -> tuple[Tensor, Tensor]:
    """Join rows of different lengths into one batch, with unlabelled pixels at their ends."""
    logits = torch.nn.utils.rnn.pad_sequence([z[0] for z, _ in tiles], batch_first=True)
    labels = torch.nn.utils.rnn.pad_sequence([y[0].byte() for _, y in tiles], True, UNLABELLED)
    return logits, labels


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(required=True)
    for run, names in ((dubai, ["files"]), (synthetic, ["table"]), (recall, ["data", "checkpoint"])):
        command = commands.add_parser(run.__name__)
        command.set_defaults(run=run)
        for name in names:
            command.add_argument(name, type=Path, nargs="+" if name == "files" else None)
    arguments = vars(parser.parse_args())
    arguments.pop("run")(**arguments)
