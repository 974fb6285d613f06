"""Triton's interpreter patches the language again at each call of a device function: a third of its time."""


def patch_once_for_each_launch():
    from triton.runtime import interpreter

    patch, run, patched = interpreter._patch_lang, interpreter.GridExecutor.__call__, set()

    def patch_once(function):
        if function.__module__ not in patched:
            patched.add(function.__module__)
            return patch(function)

    def run_grid(self, *args, **kwargs):
        patched.clear()
        return run(self, *args, **kwargs)

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch_once, run_grid
