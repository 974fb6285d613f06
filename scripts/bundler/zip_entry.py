"""The `__init__.py` of a zipped variant, for releases of `kernels` that do not know that layout. Later ones skip it."""

import os as _os
import zipimport as _zipimport

__path__ = [_os.path.join(_os.path.dirname(__file__), f"{__name__}.zip")]
exec(_zipimport.zipimporter(__path__[0]).get_code("__init__"))
