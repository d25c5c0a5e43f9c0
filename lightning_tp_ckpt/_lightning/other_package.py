"""Tells a script that uses `pytorch_lightning` what to change. Its Trainer knows nothing of `lightning.pytorch`."""

import importlib.abc
import importlib.util
import sys
from typing import Any

_PACKAGE = "pytorch_lightning"
_ADVICE = (
    "lightning_tp_ckpt needs the Trainer and LightningModule of lightning.pytorch: "
    "replace `import pytorch_lightning as pl` with `import lightning.pytorch as pl`"
)


def advice() -> str:
    """For the strategy's repr, which is all that the other Trainer shows when it refuses one."""
    return f" ({_ADVICE})" if _PACKAGE in sys.modules else ""


def refuse_name(name: str) -> None:
    """Makes the other Trainer answer `strategy=name` with the advice, whenever it is imported."""
    if _PACKAGE in sys.modules:
        _register(name)
    else:
        sys.meta_path.insert(0, _OnImport(name))


def _register(name: str) -> None:
    def refuse() -> None:
        raise ValueError(_ADVICE)

    sys.modules[f"{_PACKAGE}.strategies"].StrategyRegistry.register(name, refuse, override=True)


class _OnImport(importlib.abc.MetaPathFinder):
    """Importing the package ourselves would slow every start for the sake of an error message."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._searching = False

    def find_spec(self, fullname: str, path: Any = None, target: Any = None) -> Any:
        if fullname != _PACKAGE or self._searching:
            return None
        self._searching = True
        try:
            spec: Any = importlib.util.find_spec(fullname)
        finally:
            self._searching = False
        if spec is not None and spec.loader is not None:
            execute = spec.loader.exec_module

            def then_register(module: Any) -> None:
                execute(module)
                _register(self._name)

            spec.loader.exec_module = then_register
        return spec
