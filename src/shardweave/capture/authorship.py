"""Tells the user's code, whose globals and class attributes are watched, from libraries."""

import dis
import functools
import sys
import types
from collections.abc import Iterable
from pathlib import Path

# Their classes make up users' models, but their globals hold no setting of one.
_FRAMEWORKS = frozenset(
    {"torch", "numpy", "shardweave", "transformers", "peft", "accelerate", "timm", "diffusers"}
    | {"torchao", "torchrec", "torchvision", "torch_xla", "trl", "lightning", "pytorch_lightning"}
)


def package_of(module_name: object) -> str:
    return module_name.partition(".")[0] if isinstance(module_name, str) else ""


class Authorship:
    def __init__(self, own_code: Iterable[object]) -> None:
        """`own_code` are the loss function and the model's classes, wherever they are installed."""
        self._packages = {package_of(getattr(each, "__module__", None)) for each in own_code}

    def is_users(self, module_name: object) -> bool:
        package = package_of(module_name)
        if package in _FRAMEWORKS or _is_standard(package):
            return False
        return package in self._packages or not _is_distributed(package)


def _location(package: str) -> Path | None:
    file = getattr(sys.modules.get(package), "__file__", None)
    if not isinstance(file, str):
        return None
    return Path(file).parents[1] if Path(file).stem == "__init__" else Path(file).parent


@functools.cache
def _is_standard(package: str) -> bool:
    """A user's own `code.py` or `test` folder may hide one of Python's."""
    folder, standard = _location(package), Path(dis.__file__).parent
    return package in sys.stdlib_module_names and (
        folder is None or folder.is_relative_to(standard)
    )


@functools.cache
def _is_distributed(package: str) -> bool:
    """Whether an installer has put it where it is, in whichever folder."""
    folder = _location(package)
    return package != "__main__" and folder is not None and any(folder.glob("*.dist-info"))


@functools.cache
def names_in(code: types.CodeType) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """The globals that code uses, and then every other name in it: attributes and imports."""
    used = {
        instruction.argval: None
        for instruction in dis.get_instructions(code)
        if instruction.opname.endswith(("_GLOBAL", "LOAD_NAME"))
    }
    others = dict.fromkeys(code.co_names)
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            inner_used, inner_others = names_in(constant)
            used |= dict.fromkeys(inner_used)
            others |= dict.fromkeys(inner_others)
    return tuple(used), tuple(others)
