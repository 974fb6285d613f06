"""The README that the Hub shows for a version."""

import json

from .api.model import Api
from .manifest import Manifest


def _names(api: Api, module: str) -> str:
    return ", ".join(f"`{name.rpartition('.')[2]}`" for name in api if name.rpartition(".")[0] == module) or "None."


def model_card(repo: str, manifest: Manifest, api: Api, upstream: str) -> bytes:
    functions = "\n".join(
        f"{name}({', '.join(entry.spelt())})" for name, entry in api.items() if entry.callable and "." not in name
    )
    return f"""\
---
library_name: kernels
license: {json.dumps(manifest.license.lower())}
tags:
- kernels
---

# {manifest.name}, version {manifest.version}

Linear attention and MLA kernels, built for {", ".join(manifest.backends)}.
It needs {", ".join(("torch", *manifest.python_depends))}, and Triton for the GPU kernels, `ops` and `modules`.

```python
from kernels import get_kernel

fla = get_kernel("{repo}", version={manifest.version}, trust_remote_code=True)
```

The API below never changes on the branch `{manifest.branch}`.

`fla.kernelize(model)` switches a transformers model to these kernels, and `fla.self_test()` checks them on your device.
`kernels benchmark {repo} --version {manifest.version}` times them.

## Functions

```python
{functions}
```

## `fla.layers`

{_names(api, "layers")}

## `fla.ops`

{_names(api, "ops")}

## `fla.modules`

{_names(api, "modules")}

`ops` and `modules` are those of [flash-linear-attention](https://github.com/fla-org/flash-linear-attention)
{upstream}, whose licence is in each variant beside ours.
""".encode()
