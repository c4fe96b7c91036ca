"""Runs a kernel in Triton's interpreter, and checks each of its loads and stores."""

import weakref
from unittest import mock

import numpy as np
import torch
from triton.runtime.interpreter import InterpreterBuilder

from conversation.kernels.cuda import overlap
from conversation.kernels.cuda.launch import interpret


class Sanitizer:
    """A launcher that fails on what a GPU would do in silence.

    That is an address outside the arguments, and a race with the kernel before: see `overlap.py`.
    """

    def __init__(self):
        self._written = weakref.WeakSet()

    def __call__(self, kernel, grid, *arguments, **constants):
        self._name = kernel.__name__
        self._tensors = [each for each in arguments if isinstance(each, torch.Tensor)]
        self._waited = True
        load, store, begin = (
            getattr(InterpreterBuilder, name)
            for name in ("create_masked_load", "create_masked_store", "set_grid_idx")
        )

        def checked_load(builder, pointers, mask, *more):
            storage = self._holder(pointers, mask)
            assert self._waited or storage not in self._written, f"{self._name} reads a result too early"
            return load(builder, pointers, mask, *more)

        def checked_store(builder, pointers, values, mask, *more):
            assert self._waited, f"{self._name} writes too early"
            if (storage := self._holder(pointers, mask)) is not None:
                self._written.add(storage)
            return store(builder, pointers, values, mask, *more)

        def checked_begin(*index):
            self._end_program()
            begin(*index)

        with (
            mock.patch.multiple(
                InterpreterBuilder,
                create_masked_load=checked_load,
                create_masked_store=checked_store,
                set_grid_idx=checked_begin,
            ),
            mock.patch.object(overlap, "wait", lambda early: setattr(self, "_waited", True)),
        ):
            interpret(kernel, grid, *arguments, **constants)
        self._end_program()

    def _end_program(self):
        assert self._waited, f"{self._name} ends without waiting"
        self._waited = False

    def _holder(self, pointers, mask):
        """The storage of the one argument that holds every live address."""
        addresses = pointers.data[np.broadcast_to(mask.data.astype(bool), pointers.data.shape)]
        if not addresses.size:
            return None
        lowest, highest = int(addresses.min()), int(addresses.max())
        for tensor in self._tensors:
            if tensor.data_ptr() <= lowest and highest < tensor.data_ptr() + tensor.nbytes:
                return tensor.untyped_storage()
        raise AssertionError(f"{self._name} goes outside its arguments")
