"""Tells the user's code, whose globals and class attributes are watched, from libraries."""

import dis
import functools
import sys
import types
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

# Their classes make up users' models, but their globals hold no setting of one.
_FRAMEWORKS = frozenset(
    {"torch", "numpy", "shardweave", "transformers", "peft", "accelerate", "timm", "diffusers"}
    | {"torchao", "torchrec", "torchvision", "torch_xla", "trl", "lightning", "pytorch_lightning"}
)


def package_of(module_name: object) -> str:
    return module_name.partition(".")[0] if isinstance(module_name, str) else ""


class Authorship:
    """Decides, by top-level package, which modules are the user's.

    The packages of the loss function and of the model's classes are, and so is any that no
    installer has put in place. Python's library and the known frameworks never are.
    """

    def __init__(self, own_code: Iterable[object]) -> None:
        """`own_code` are the loss function and the model's classes, wherever they are installed."""
        self._packages = {package_of(getattr(each, "__module__", None)) for each in own_code}

    def is_users(self, module_name: object) -> bool:
        package = package_of(module_name)
        if package in _FRAMEWORKS or _is_standard(package):
            return False
        return package in self._packages or not _is_installed(package)


def _location(package: str) -> Path | None:
    """The folder from which a package or a module was imported."""
    file = getattr(sys.modules.get(package), "__file__", None)
    if not isinstance(file, str):
        return None
    return Path(file).parents[1] if Path(file).stem == "__init__" else Path(file).parent


@functools.cache
def _is_standard(package: str) -> bool:
    """Whether it is Python's own. The name is not enough: a user's `code.py` may shadow it."""
    if package not in sys.stdlib_module_names:
        return False
    folder = _location(package)
    return folder is None or folder.is_relative_to(Path(dis.__file__).parent)


@functools.cache
def _is_installed(package: str) -> bool:
    """Whether it lies beside an installer's metadata, in `site-packages` or anywhere else."""
    folder = _location(package)
    return package != "__main__" and folder is not None and any(folder.glob("*.dist-info"))


class Names(NamedTuple):
    """The names in a function's code, and in the code nested in it, in order of appearance."""

    globals: tuple[str, ...]
    all: tuple[str, ...]  # Attributes and imports too.

    @property
    def may_compute_attributes(self) -> bool:
        """Whether the code may read an attribute that it does not name."""
        return "getattr" in self.globals or "vars" in self.globals or "__dict__" in self.all


@functools.cache
def names_in(code: types.CodeType) -> Names:
    global_names = [
        instruction.argval
        for instruction in dis.get_instructions(code)
        if instruction.opname.endswith(("_GLOBAL", "LOAD_NAME"))
    ]
    all_names = list(code.co_names)
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            nested = names_in(constant)
            global_names += nested.globals
            all_names += nested.all
    return Names(tuple(dict.fromkeys(global_names)), tuple(dict.fromkeys(all_names)))
