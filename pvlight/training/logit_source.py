"""Finding the logits and the target of a step in any LightningModule."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from pvlight.errors import InputError

Extract = Callable[[Any, Any, Any], tuple[Tensor, Tensor]]


@dataclass
class LogitSource:
    """One of three sources: what the step returns, a function ``extract``, or the output of a submodule."""

    logits_key: str | int
    target_key: str | int
    extract: Extract | None
    logits_from: str | None
    _hook: RemovableHandle | None = None
    _outputs: list[Any] = field(default_factory=list)

    def attach(self, module: LightningModule) -> None:
        """Start to keep the output of the submodule ``logits_from``, if there is one."""
        if self.logits_from is None:
            return
        try:
            submodule = module.get_submodule(self.logits_from)
        except AttributeError as error:
            raise InputError(
                f"logits_from is {self.logits_from!r}, but {type(module).__name__} has no such submodule. "
                f"Its submodules are: {', '.join(name for name, _ in module.named_children())}."
            ) from error
        self._hook = submodule.register_forward_hook(self._keep)

    def detach(self) -> None:
        if self._hook:
            self._hook.remove()
        self._hook = None
        self.forget()

    def forget(self) -> None:
        self._outputs.clear()

    def _keep(self, module: nn.Module, inputs: Any, output: Any) -> None:
        logits = output if isinstance(output, Tensor) else _item(output, self.logits_key)
        # The step may go on to change its logits in place, as with sigmoid_().
        self._outputs.append(logits.detach().clone() if isinstance(logits, Tensor) else output)

    def pair(
        self, trainer: Trainer, module: LightningModule, outputs: Any, batch: Any
    ) -> tuple[Tensor, Tensor]:
        """Return the logits and the target of the step that has just returned ``outputs``."""
        pair: Any
        if self.extract:
            precision = trainer.precision_plugin
            with precision.test_step_context() if trainer.testing else precision.val_step_context():
                pair = self.extract(module, outputs, batch)
        elif self.logits_from is not None:
            pair = self._kept_logits(), self._target_in(batch)
        else:
            pair = _item(outputs, self.logits_key), _item(outputs, self.target_key)
            if pair[0] is None or pair[1] is None:
                step = "test_step" if trainer.testing else "validation_step"
                raise InputError(
                    f"CalibrationCallback needs {step} to return a dict with {self.logits_key!r} and "
                    f"{self.target_key!r}, but it returned {_described(outputs)}. Return them, set "
                    "logits_key and target_key, name the network with logits_from=, or pass extract=."
                )
        items = list(pair) if isinstance(pair, tuple | list) else [pair]
        if len(items) != 2 or not all(isinstance(item, Tensor) for item in items):
            received = ", ".join(type(item).__name__ for item in items[:4])
            raise InputError(
                f"CalibrationCallback needs the logits and the target as two tensors, but got: {received}. "
                "Pass an extract= that returns that pair."
            )
        return items[0], items[1].to(items[0].device)

    def _kept_logits(self) -> Tensor:
        if len(self._outputs) != 1:
            raise InputError(
                f"The submodule {self.logits_from!r} was called {len(self._outputs)} times in one step, and "
                "logits_from needs exactly one call. A call of its forward() does not count. Name another "
                "submodule, or return the logits from the step."
            )
        if not isinstance(output := self._outputs.pop(), Tensor):
            raise InputError(
                f"The submodule {self.logits_from!r} returned {_described(output)}, with no tensor at "
                f"{self.logits_key!r}. Set logits_key to the key or the index of the logits."
            )
        return output

    def _target_in(self, batch: Any) -> Any:
        if (target := _item(batch, self.target_key)) is None:
            raise InputError(
                f"The batch has no {self.target_key!r}: it is {_described(batch)}. "
                "Set target_key to the key or the index of the labels."
            )
        return target


def _item(container: Any, key: str | int) -> Any:
    """Return the item of a dict, a sequence, a named tuple or a dataclass, or None if there is none."""
    if isinstance(container, Mapping):
        return container.get(key)
    if isinstance(key, str):
        return getattr(container, key, None)
    is_inside = isinstance(container, tuple | list) and -len(container) <= key < len(container)
    return container[key] if is_inside else None


def _described(container: Any) -> str:
    if isinstance(container, Mapping):
        return f"a dict with the keys {list(container)}"
    length = f" of {len(container)} items" if isinstance(container, tuple | list) else ""
    return "None" if container is None else f"a {type(container).__name__}{length}"
