"""The arguments of one call of a module, kept so that the call can be made again in any step."""

import io
import pickle
import types
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn

from torch import Tensor, nn

from shardweave.capture import batches
from shardweave.ir import SYMBOLIC

_SHARED = (type, types.FunctionType, types.BuiltinFunctionType, types.ModuleType, nn.Module)
_PLAIN = (type(None), bool, int, float, str, bytes)


class Surprise(Exception):
    """A module has done what its node cannot stand for. Its text says what."""


class Arguments(NamedTuple):
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def leaves(self) -> list[object]:
        found: list[object] = []
        batches.map_tensors(found.append, self, others=found.append)
        return found

    def modules(self) -> list[nn.Module]:
        return [leaf for leaf in self.leaves() if isinstance(leaf, nn.Module)]

    def objects(self) -> list[object]:
        """Those that are neither tensors nor plain values, such as a cache."""
        simple = (Tensor, *SYMBOLIC, *_PLAIN, *_SHARED)
        return [leaf for leaf in self.leaves() if not isinstance(leaf, simple)]


class _Hidden:
    """Stands for a tensor of the step that lies inside an object, and so is no operand."""

    def _refuse(self, *_: object, **__: object) -> NoReturn:
        raise Surprise("it reads a tensor from inside an object that it is given")

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("__"):
            raise AttributeError(name)
        self._refuse()

    __getitem__ = __len__ = __bool__ = __index__ = _refuse

    @classmethod
    def __torch_function__(cls, *_: object, **__: object) -> NoReturn:
        cls()._refuse()


class Template:
    """A deep copy of some arguments, with gaps for the operands. Each call gets a copy of its own.

    Pickle makes the copies, since it lets every object be replaced. Its bytes never leave memory.
    """

    def __init__(
        self, arguments: Arguments, operands: Sequence[object], is_traced: Callable[[Tensor], bool]
    ) -> None:
        positions = {id(operand): at for at, operand in enumerate(operands)}
        self._shared: list[object] = []

        def reference(item: object) -> int | None:
            if id(item) in positions:
                return positions[id(item)]
            is_hidden = isinstance(item, SYMBOLIC) or (isinstance(item, Tensor) and is_traced(item))
            if not is_hidden and not isinstance(item, (Tensor, *_SHARED)):
                return None
            self._shared.append(_Hidden() if is_hidden else item)
            return -len(self._shared)

        class Writer(pickle.Pickler):
            def persistent_id(self, item: object) -> int | None:
                return reference(item)

        stream = io.BytesIO()
        try:
            Writer(stream).dump(arguments)
        except (pickle.PicklingError, TypeError) as error:
            raise Surprise(f"its arguments cannot be copied ({error})") from None
        self._data = stream.getvalue()

    def filled(self, operands: Sequence[object]) -> Arguments:
        arguments: Arguments = _Reader(self._data, [*operands, *reversed(self._shared)]).load()
        return arguments


class _Reader(pickle.Unpickler):
    def __init__(self, data: bytes, referents: Sequence[object]) -> None:
        super().__init__(io.BytesIO(data))
        self._referents = referents

    def persistent_load(self, reference: int) -> object:
        return self._referents[reference]
