"""Spares Triton's interpreter the work that it repeats or throws away, which is most of its time."""

import dataclasses
import functools
import gc


def speed_up():
    import triton.language as tl
    from triton.runtime import interpreter

    gc.set_threshold(50_000, 20, 100)  # It makes millions of small objects, and hardly any cycles.
    _patch_once_for_each_launch(interpreter)
    # It checks each integer sum for overflow, and outside debug mode ignores the result.
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=builder.options.debug)
    numpy_type = functools.cache(interpreter._get_np_dtype)
    interpreter._get_np_dtype = lambda kind: numpy_type(tl.uint64 if kind.scalar.is_ptr() else kind.scalar)
    _build_each_tensor_type_once(tl.tensor)


def _patch_once_for_each_launch(interpreter):
    """It would patch the language again at each call of a device function."""
    patch, run, patched = interpreter._patch_lang, interpreter.GridExecutor.__call__, set()

    def patch_once(function):
        if function.__module__ not in patched:
            patched.add(function.__module__)
            return patch(function)

    def run_grid(self, *args, **kwargs):
        patched.clear()
        return run(self, *args, **kwargs)

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch_once, run_grid


def _build_each_tensor_type_once(tensor):
    build, known = tensor.__init__, {}

    def init(self, handle, type):
        if type.name not in known:
            build(self, handle, type)
            known[type.name] = dict(vars(self), handle=None)
        vars(self).update(known[type.name], handle=handle, type=type, dtype=type.scalar)

    tensor.__init__ = init
