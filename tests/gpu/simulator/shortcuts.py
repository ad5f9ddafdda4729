"""Shortcuts through Triton's interpreter, which change no result.

It spends far more time on the types of tiles than on their values. Here each question of types goes to
Triton once, and the answer is kept.
"""

import inspect
from dataclasses import replace
from functools import wraps
from types import SimpleNamespace

import numpy as np
import triton.language as tl
from triton.language.semantic import TritonSemantic
from triton.runtime import interpreter
from triton.runtime.interpreter import TensorHandle

_SEMANTIC = interpreter.interpreter_semantic


def _remembering(function, key):
    answers = {}

    def remembered(*arguments):
        if (question := key(*arguments)) not in answers:
            answers[question] = function(*arguments)
        return answers[question]

    return remembered


def _fields(kind):
    """A function that gives the fields which `kind`'s own constructor would set."""
    fill = kind.__init__

    def fields(*arguments):
        fill(blank := object.__new__(kind), *arguments)
        return vars(blank)

    return fields


_block_fields = _remembering(
    _fields(tl.block_type), lambda element, shape: (element.name, *getattr(shape, "values", shape))
)
_tensor_fields = _remembering(_fields(tl.tensor), lambda _, kind: kind.name)


def _start_block_type(self, element_ty, shape):
    self.__dict__ = _block_fields(element_ty, shape)


def _start_tensor(self, handle, type):
    self.__dict__ = {**_tensor_fields(None, type), "handle": handle}


_match, _matches = TritonSemantic.binary_op_type_checking_impl, {}


def _fit(operand, like):
    """An operand with the type and shape that Triton gave an earlier one of its kind."""
    if type(operand) is not tl.tensor:
        return like  # a number, which is part of the question
    if operand.type.name == like.type.name:
        return operand
    handle = _SEMANTIC.cast(operand, like.dtype).handle
    data = np.empty(like.handle.data.shape, handle.data.dtype)
    data[...] = handle.data
    return tl.tensor(TensorHandle(data, handle.dtype.scalar), like.type)


def _match_operands(self, a, b, *flags, **named):
    question = (
        a.type.name if type(a) is tl.tensor else (type(a), a),
        b.type.name if type(b) is tl.tensor else (type(b), b),
        *flags,
        *named.items(),
    )
    if earlier := _matches.get(question):
        return _fit(a, earlier[0]), _fit(b, earlier[1])
    _matches[question] = _match(self, a, b, *flags, **named)
    return _matches[question]


def _patch_builtin(owner, name, builtin, _, scope):
    function = inspect.unwrap(builtin)
    scope.set_attr(
        owner, name, lambda *given, _semantic=0, **named: function(*given, **named, _semantic=_SEMANTIC)
    )


def with_deep_stack(function):
    """CPython maps and unmaps a block of its stack at every call that crosses the end of the last one.

    In the interpreter's loops that can double the time. A huge frame brings a block with room to spare.
    """

    @wraps(function)
    def call(*arguments):
        return function(*arguments)

    call.__code__ = call.__code__.replace(co_stacksize=1 << 15)
    return call


def take_shortcuts():
    tl.block_type.__init__, tl.tensor.__init__ = _start_block_type, _start_tensor
    TritonSemantic.binary_op_type_checking_impl = _match_operands
    interpreter._get_np_dtype = _remembering(interpreter._get_np_dtype, lambda kind: kind.name)
    # Every call of a helper would patch the language again, although its launch has.
    interpreter._patch_attr = _patch_builtin
    interpreter._patch_lang(SimpleNamespace(__globals__={"tl": tl, "core": tl.core}))
    interpreter._patch_lang = lambda _: SimpleNamespace(restore=lambda: None)
    # Every sum of integers would be made twice, to look for overflow.
    builder = interpreter.interpreter_builder
    builder.options = replace(builder.options, sanitize_overflow=False)
