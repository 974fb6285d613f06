"""A public API as plain values."""

import ast
import enum
from dataclasses import dataclass


class Kind(enum.Enum):
    POSITIONAL_ONLY = "positional-only"
    ORDINARY = "positional or keyword"
    ARGS = "*"
    KEYWORD_ONLY = "keyword-only"
    KWARGS = "**"


@dataclass(frozen=True)
class Parameter:
    name: str
    kind: Kind
    default: str | None = None

    @property
    def positional(self) -> bool:
        return self.kind in (Kind.POSITIONAL_ONLY, Kind.ORDINARY)

    @property
    def variadic(self) -> bool:
        return self.kind in (Kind.ARGS, Kind.KWARGS)

    def __str__(self) -> str:
        if self.variadic:
            return self.kind.value + self.name
        return self.name if self.default is None else f"{self.name}={self.default}"


@dataclass(frozen=True)
class Entry:
    kind: str  # "function", "class" (with its constructor's parameters), "module", "value" or "flag"
    parameters: tuple[Parameter, ...] = ()
    value: str | None = None  # a layer's flag: "True" or "False"

    @property
    def callable(self) -> bool:
        return self.kind in ("function", "class")

    def spelt(self) -> list[str]:
        """The parameters as a `def` would list them."""
        words, kinds = [str(parameter) for parameter in self.parameters], [p.kind for p in self.parameters]
        if Kind.KEYWORD_ONLY in kinds and Kind.ARGS not in kinds:
            words.insert(kinds.index(Kind.KEYWORD_ONLY), "*")
        if Kind.POSITIONAL_ONLY in kinds:
            words.insert(kinds.count(Kind.POSITIONAL_ONLY), "/")
        return words


Api = dict[str, Entry]  # by dotted name below the root


TOP_MODULES = ("", "layers", "ops", "modules")


def top_level(api: Api) -> Api:
    """What the root, `layers`, `ops` and `modules` themselves export, with the members of those classes."""

    def is_kept(name: str) -> bool:
        owner = name.rpartition(".")[0]
        return is_kept(owner) if owner in api and api[owner].kind == "class" else owner in TOP_MODULES

    return {name: entry for name, entry in api.items() if is_kept(name)}


def parameters_of(arguments: ast.arguments) -> tuple[Parameter, ...]:
    positional = [(arg, Kind.POSITIONAL_ONLY) for arg in arguments.posonlyargs]
    positional += [(arg, Kind.ORDINARY) for arg in arguments.args]
    defaults = [None] * (len(positional) - len(arguments.defaults)) + list(arguments.defaults)
    rows = [
        *((arg, kind, default) for (arg, kind), default in zip(positional, defaults, strict=True)),
        (arguments.vararg, Kind.ARGS, None),
        *((arg, Kind.KEYWORD_ONLY, d) for arg, d in zip(arguments.kwonlyargs, arguments.kw_defaults, strict=True)),
        (arguments.kwarg, Kind.KWARGS, None),
    ]
    return tuple(Parameter(arg.arg, kind, ast.unparse(d) if d else None) for arg, kind, d in rows if arg)
