"""What training may do to the parts that no `state_dict()` shows, such as freezing a layer."""

from typing import Any

import torch

from runward.train._state import parts


class Switches(parts.Part):
    """The differences from how the parts were when the `State` was made."""

    def __init__(self, found: dict[str, parts.Part], parameters: list[torch.Tensor]) -> None:
        models = (part.value for part in found.values() if isinstance(part, parts.Module))
        self._modes = [(each, each.training) for model in models for each in model.modules()]
        self._parameters, self._trained = parameters, [each.requires_grad for each in parameters]
        self._plain = {name: part for name, part in found.items() if isinstance(part, parts.Plain)}
        self._optimizers = {
            name: (part.value, len(part.value.param_groups))
            for name, part in found.items()
            if isinstance(part, parts.Optimizer)
        }
        self._numbers = {id(each): at for at, each in enumerate(parameters)}
        self.value: dict[str, Any] = {}

    def get(self) -> Any:
        trained = enumerate(zip(self._parameters, self._trained, strict=True))
        found = {
            "modes": [at for at, (each, was) in enumerate(self._modes) if each.training != was],
            "trained": [at for at, (each, was) in trained if each.requires_grad != was],
            "gradients": [at for at, each in enumerate(self._parameters) if _is_dense(each.grad)],
            "replaced": {name: x for name, part in self._plain.items() if (x := part.replaced())},
            "groups": {
                name: [[self._numbers.get(id(x)) for x in group["params"]] for group in added]
                for name, (optimizer, count) in self._optimizers.items()
                if (added := optimizer.param_groups[count:])
            },
        }
        return {key: value for key, value in found.items() if value}

    def set(self, saved: Any) -> None:
        self.value = saved
        modes, trained, gradients = ({*saved.get(k, ())} for k in ("modes", "trained", "gradients"))
        for at, (module, was) in enumerate(self._modes):
            module.training = was != (at in modes)
        for at, (parameter, was) in enumerate(zip(self._parameters, self._trained, strict=True)):
            if parameter.requires_grad != (wanted := was != (at in trained)):
                parameter.requires_grad = wanted
            parameter.grad = torch.zeros_like(parameter) if at in gradients else None
        for name, part in self._plain.items():
            part.was_replaced = saved.get("replaced", {}).get(name, [])

    def settings(self) -> Any:
        return {}

    def misfit(self, saved: Any) -> str | None:
        return None

    def lacks_groups(self, name: str) -> bool:
        return bool(self._lacking(name))

    def add_groups(self, name: str) -> None:
        """Repeat `add_param_group`. The group's settings come with the optimizer's state."""
        for numbers in self._lacking(name):
            if None not in numbers:
                group = {"params": [self._parameters[number] for number in numbers]}
                self._optimizers[name][0].add_param_group(group)

    def _lacking(self, name: str) -> list[list[Any]]:
        if not (added := self.value.get("groups", {}).get(name)):
            return []
        optimizer, count = self._optimizers[name]
        return list(added[len(optimizer.param_groups) - count :])


def _is_dense(gradient: Any) -> bool:
    return gradient is not None and not gradient.is_sparse
