"""The namespace of this copy's custom ops: its module name, which `kernels` takes from the id of the build."""

import re

_NAMESPACE = re.sub(r"\W", "_", __name__.rpartition(".")[0])


def add_op_namespace_prefix(op_name: str) -> str:
    return f"{_NAMESPACE}::{op_name}"
