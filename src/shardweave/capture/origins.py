"""Finds the module and the line of the user's code that each traced operator comes from."""

import sys
from types import CodeType, FrameType

import torch
from torch import nn

from shardweave import _torch
from shardweave.errors import is_users_file
from shardweave.ir import Origin


class Origins:
    """For one trace. It reads the stack, because hooks on every module would change what some do."""

    def __init__(self, model: nn.Module, root: CodeType) -> None:
        """`root` is the function that calls the user's code. Its callers are not looked at."""
        self._root = root
        self._names = {id(module): name for name, module in model.named_modules()}
        self._by_autograd_node: dict[int, Origin] = {}

    def of_forward(self) -> Origin:
        """Of the operator that is running. It is remembered for that operator's backward."""
        origin = self._on_the_stack(sys._getframe())
        # Autograd makes an operator's node just before the operator reaches a dispatch mode.
        self._by_autograd_node.setdefault(_torch.next_autograd_number() - 1, origin)
        return origin

    def of_backward(self) -> Origin:
        if torch.is_grad_enabled():  # Activation checkpointing is running forward code again.
            return self.of_forward()
        number = _torch.running_autograd_number()
        return Origin() if number is None else self._by_autograd_node.get(number, Origin())

    def _on_the_stack(self, frame: FrameType | None) -> Origin:
        module, file, line = None, "", 0
        while frame and frame.f_code is not self._root and (module is None or not file):
            if not file and is_users_file(frame.f_code.co_filename):
                file, line = frame.f_code.co_filename, frame.f_lineno
            if module is None:
                module = self._names.get(id(_torch.module_called_in(frame)))
            frame = frame.f_back
        return Origin(module, file, line)
