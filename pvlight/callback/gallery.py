"""The images of a pass that have the most confident errors, and their picture."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from heapq import nlargest
from typing import Any

import numpy as np
import torch
from matplotlib import colormaps
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from numpy.typing import NDArray
from torch import Tensor

from pvlight.calibration.charts import short_name
from pvlight.calibration.record import CalibrationRecord
from pvlight.calibration.scaling import Scaling
from pvlight.calibration.softmax import top_label
from pvlight.calibration.tensors import IgnoreIndex, Ranks, is_ignored, plain_tensor

# In pixels of the picture.
_SIDE, _GAP, _HEADER, _CAPTION, _LEGEND_ROW = 192, 8, 52, 22, 22
_DPI = 100
_COLUMNS = ("image", "label", "prediction", "error")
_LEGEND_COLUMNS = 4
_IMAGE_KEYS = ("image", "images", "img", "pixel_values")
# A tensor of the batch with at most so many different values is taken for labels.
_MOST_LABEL_VALUES = 16
# The strong colours of tab20 come first, and its two greys are left to the unlabelled pixels.
_TAB20 = colormaps["tab20"](np.arange(20))[:, :3]
_CLASS_COLOURS = np.delete(np.concatenate([_TAB20[::2], _TAB20[1::2]]), [7, 17], axis=0)
_BACKGROUND, _UNLABELLED, _RIGHT = (0.15, 0.15, 0.15), (0.7, 0.7, 0.7), (0.96, 0.96, 0.96)
_ERROR_COLOURS = colormaps["YlOrRd"]


@dataclass(frozen=True)
class Example:
    """A thumbnail of one image, and of what the network made of it.

    Attributes:
        errors: The summed confidence of the image's wrong pixels.
        label: Which label of a multi-label task it shows, or else 0.
        rgb: The input in 0..1, or None if the batch has none.
        target: The true class of each pixel, or -1 where it is ignored.
        values: A sigmoid's raw logits, or the raw probability of a softmax's top class.
        top_class: That class, or None for a sigmoid.
    """

    errors: float
    label: int
    caption: str
    rgb: NDArray[np.float32] | None
    target: NDArray[np.int64]
    values: NDArray[np.float32]
    top_class: NDArray[np.int64] | None


@dataclass
class Gallery:
    """Keeps thumbnails of the ``size`` worst images of a pass. Volumes and plain classifiers have none.

    Attributes:
        earlier: The last record. This pass's own comes too late, so its mask ranks a sigmoid's images.
    """

    size: int
    task: str
    ignore_index: IgnoreIndex
    earlier: CalibrationRecord | None
    examples: list[Example] = field(default_factory=list)
    _numbering: Ranks = field(default_factory=Ranks)

    def add(self, errors: NDArray[np.float64] | None, batch: Any, logits: Tensor, target: Tensor) -> None:
        """Consider a batch. A softmax's tally gives the summed confidence of each image's ``errors``."""
        if self.task == "binary":
            logits, target = (one[:, None] if one.ndim == 3 else one for one in (logits, target))
            if logits.shape != target.shape or logits.shape[1:2] != (1,):
                return
        if not self.size or logits.ndim != 4:
            return
        if errors is None:
            errors = self._sigmoid_errors(logits, target)
        numbers = self._numbering.next_images(len(errors))
        worst = errors.max(axis=1)
        for row in np.argsort(-worst, kind="stable")[: self.size].tolist():
            if worst[row] <= (self.examples[-1].errors if len(self.examples) == self.size else 0):
                break
            images = _input_images(batch, len(logits))
            image = None if images is None else images[row]
            new = self._example(errors[row], f"image {numbers[row]}", image, logits[row], target[row])
            self._keep([*self.examples, new])

    def finish(self, ranks: Ranks) -> None:
        """Keep the worst images of all ranks."""
        self._keep([one for examples in ranks.gathered(self.examples) for one in examples])

    def picture(self, record: CalibrationRecord | None, names: Sequence[str] | None, title: str) -> Figure:
        """Draw a row for each image. The prediction is the mask of ``record``, if there is one."""
        predictions = [_prediction(one, record) for one in self.examples]
        maps = [*(one.target for one in self.examples), *(predicted for predicted, _ in predictions)]
        colours, legend = self._key(np.concatenate([one.ravel() for one in maps]), names)
        legend_height = _LEGEND_ROW * -(-len(legend) // _LEGEND_COLUMNS) + 2 * _GAP
        width = _GAP + len(_COLUMNS) * (_SIDE + _GAP)
        height = _HEADER + sum(len(one.target) + _CAPTION for one in self.examples) + legend_height
        figure = Figure(figsize=(width / _DPI, height / _DPI), dpi=_DPI)
        figure.suptitle(f"{title}: the most confident errors", y=1 - _GAP / height, parse_math=False)
        lefts = range(_GAP, width, _SIDE + _GAP)
        top = height - _HEADER
        for left, column in zip(lefts, _COLUMNS, strict=True):
            figure.text(left / width, (top + 6) / height, column)
        for one, (predicted, confidence) in zip(self.examples, predictions, strict=True):
            is_wrong = (predicted != one.target) & (one.target >= 0)
            error = np.where(is_wrong[..., None], _ERROR_COLOURS(_shade(confidence))[..., :3], _RIGHT)
            error[one.target < 0] = _UNLABELLED
            top -= len(one.target)
            for left, panel in zip(
                lefts, (one.rgb, colours[one.target], colours[predicted], error), strict=True
            ):
                if panel is not None:
                    figure.figimage((panel * 255).astype(np.uint8), left, top, origin="upper")
            of_label = f", {_name(names, one.label, 'label')}" if self.task == "multilabel" else ""
            caption = f"{one.caption}{of_label}: {is_wrong.sum() / max(1, (one.target >= 0).sum()):.1%} wrong"
            figure.text(_GAP / width, (top - 14) / height, caption, fontsize="small", parse_math=False)
            top -= _CAPTION
        handles = [Patch(facecolor=colour) for _, colour in legend]
        drawn = figure.legend(
            handles, [name for name, _ in legend], loc="lower center", ncols=_LEGEND_COLUMNS, frameon=False
        )
        for text in drawn.get_texts():
            text.set(parse_math=False, fontsize="small")
        return figure

    def _sigmoid_errors(self, logits: Tensor, target: Tensor) -> NDArray[np.float64]:
        """Return the summed confidence of the wrong pixels, in shape (images, labels)."""
        errors = np.zeros(logits.shape[:2])
        for label in range(logits.shape[1]):
            margins = logits[:, label].float() - self._raw_thresholds.get(label, 0.0)
            labels = target[:, label]
            is_wrong = ((margins > 0) != labels.bool()) & ~is_ignored(labels, self.ignore_index)
            errors[:, label] = (
                margins.abs_().sigmoid_().masked_fill_(~is_wrong, 0).sum(dim=(1, 2)).cpu().numpy()
            )
        return errors

    @cached_property
    def _raw_thresholds(self) -> dict[int, float]:
        """For each label, the logit above which the earlier record's mask is positive."""
        if self.earlier is None:
            return {}
        return dict(enumerate(map(_raw_threshold, self.earlier.labels or [self.earlier])))

    def _example(
        self, errors: NDArray[np.float64], caption: str, image: Tensor | None, logits: Tensor, target: Tensor
    ) -> Example:
        label = int(errors.argmax())
        shape = _thumbnail_shape(*logits.shape[1:])
        stride = max(1, max(logits.shape[1:]) // _SIDE)
        logits, target = logits[..., ::stride, ::stride], target[..., ::stride, ::stride]
        top_class = None
        if self.task == "multiclass":
            rows = logits.flatten(1).float().nan_to_num()
            values, top = (one.view(target.shape) for one in top_label(rows.sub_(rows.amax(dim=0))))
            top_class = _resized(top, shape).long().numpy()
        else:
            values, target = logits[label], target[label]
        labels = _resized(target.long().masked_fill(is_ignored(target, self.ignore_index), -1), shape)
        rgb = None if image is None else _stretched(_resized(image[:3].float(), shape))
        thumbnail = _resized(values, shape).float().numpy()
        return Example(errors[label], label, caption, rgb, labels.numpy(), thumbnail, top_class)

    def _keep(self, examples: list[Example]) -> None:
        self.examples = nlargest(self.size, examples, key=lambda one: one.errors)

    def _key(self, shown: NDArray, names: Sequence[str] | None) -> tuple[NDArray, list[tuple[str, Any]]]:
        """Return the colour of each class, with that of -1 last, and the entries of the legend."""
        if self.task == "multiclass":
            pixels = np.bincount(shown[shown >= 0])
            classes = np.argsort(-pixels, kind="stable")[: np.count_nonzero(pixels)]
            colours = np.resize(_CLASS_COLOURS, (len(pixels), 3))
            if len(pixels) > len(_CLASS_COLOURS):  # Only the classes that are shown most get their own.
                colours[:] = _BACKGROUND
                classes = classes[: len(_CLASS_COLOURS)]
                colours[classes] = _CLASS_COLOURS[: len(classes)]
            legend = [(_name(names, number, "class"), colours[number]) for number in sorted(classes)]
            if len(classes) < np.count_nonzero(pixels):
                legend.append(("other classes", _BACKGROUND))
        else:
            colours = np.array([_BACKGROUND, _CLASS_COLOURS[0]])
            legend = [(short_name(names[-1]) if names and self.task == "binary" else "positive", colours[1])]
        if (shown < 0).any():
            legend.append(("not labelled", _UNLABELLED))
        legend += [(f"wrong at p = {p:g}", _ERROR_COLOURS(_shade(p))) for p in (0.5, 1.0)]
        return np.vstack([colours, _UNLABELLED]), legend


def _input_images(batch: Any, count: int) -> Tensor | None:
    """Return the batch's tensor (N, C, H, W) that is named as an image, or else the first that is no mask."""
    if not isinstance(batch, Mapping):
        batch = dict(enumerate(batch if isinstance(batch, tuple | list) else [batch]))
    images = {
        str(key): plain_tensor(one)
        for key, one in batch.items()
        if isinstance(one, Tensor) and one.ndim == 4 and len(one) >= count
    }

    def likeness(key: str) -> tuple[bool, bool]:
        values = _resized(images[key][0], (16, 16)).float().unique()
        return key.lower() in _IMAGE_KEYS, len(values) > _MOST_LABEL_VALUES

    return images[max(images, key=likeness)] if images else None


def _thumbnail_shape(height: int, width: int) -> tuple[int, int]:
    longest = max(height, width)
    return max(1, height * _SIDE // longest), max(1, width * _SIDE // longest)


def _resized(planes: Tensor, shape: tuple[int, int]) -> Tensor:
    """Resize the last two axes by nearest neighbour, onto the CPU."""
    for axis, side in zip((-2, -1), shape, strict=True):
        nearest = (2 * np.arange(side) + 1) * planes.shape[axis] // (2 * side)
        planes = planes.index_select(axis, torch.from_numpy(nearest).to(planes.device))
    return planes.cpu()


def _stretched(image: Tensor) -> NDArray[np.float32]:
    """Return three channels, or else the first, as RGB in 0..1, however they were normalized."""
    channels = image if len(image) == 3 else image[:1].expand(3, -1, -1)
    rgb = channels.nan_to_num(0, 0, 0).permute(1, 2, 0).numpy()
    low, high = np.quantile(rgb, [0.005, 0.995])
    return ((rgb - low) / max(high - low, 1e-12)).clip(0, 1)


def _prediction(example: Example, record: CalibrationRecord | None) -> tuple[NDArray, NDArray]:
    """Return each pixel's predicted class, and the probability on which that prediction rests."""
    if example.top_class is not None:
        return example.top_class, example.values
    scaling, threshold = Scaling(), 0.5
    if record:
        own = record.of_label(example.label)
        scaling, threshold = own.scaling(own.method), own.decision_threshold
    probabilities = scaling.probabilities(example.values)
    predicted = probabilities > threshold
    return predicted.astype(np.int64), np.where(predicted, probabilities, 1 - probabilities)


def _raw_threshold(record: CalibrationRecord) -> float:
    """Return the logit whose calibrated probability is a binary record's threshold."""
    logits = np.sinh(np.linspace(-8, 8, 4001))
    probabilities = record.scaling(record.method).probabilities(logits)
    return float(np.interp(record.decision_threshold, probabilities, logits))


def _shade(confidence: Any) -> Any:
    """Return where a confidence lies on the colour map, whose palest part would not show."""
    return 0.25 + 0.75 * confidence**3


def _name(names: Sequence[str] | None, number: int, noun: str) -> str:
    return short_name(names[number]) if names else f"{noun} {number}"
