"""The changes between two APIs. A change is breaking if a call that worked could now fail or mean something else."""

from collections.abc import Iterator
from dataclasses import dataclass

from .model import Api, Entry, Kind, Parameter


@dataclass(frozen=True)
class Change:
    name: str
    breaking: bool
    detail: str

    @property
    def label(self) -> str:
        return "breaking" if self.breaking else "additive"


_Finding = tuple[bool, str]


def _keyed(parameters: tuple[Parameter, ...]) -> dict[str, Parameter]:
    """By name, but `*args` and `**kwargs` by kind: a caller never sees their names."""
    return {p.kind.value if p.variadic else p.name: p for p in parameters}


def _kept(old: Parameter, new: Parameter) -> Iterator[_Finding]:
    if old.kind != new.kind:
        yield new.kind != Kind.ORDINARY, f"`{old.name}` was {old.kind.value} and is now {new.kind.value}"
    if old.default is None and new.default is not None:
        yield False, f"`{old.name}` gained the default {new.default}"
    elif old.default is not None and new.default is None:
        yield True, f"`{old.name}` lost its default {old.default}"
    elif old.default != new.default:
        yield True, f"the default of `{old.name}` changed from {old.default} to {new.default}"


def _parameters(before: tuple[Parameter, ...], after: tuple[Parameter, ...]) -> Iterator[_Finding]:
    old, new = _keyed(before), _keyed(after)
    was, now = ([p.name for p in parameters if p.positional] for parameters in (before, after))
    for key, parameter in old.items():
        if key not in new:
            yield True, f"`{parameter if parameter.variadic else key}` was removed or renamed"
        else:
            yield from _kept(parameter, new[key])
    if moved := next((name for name in was if name in now and was.index(name) != now.index(name)), None):
        yield True, f"`{moved}` moved from position {was.index(moved) + 1} to {now.index(moved) + 1}"
    for key, parameter in new.items():
        later = [name for name in now[now.index(key) + 1 :] if name in was] if key in now else []
        if key in now and key not in was and Kind.ARGS.value in old:
            yield True, f"`{key}` takes a position that `{old[Kind.ARGS.value]}` had"
        elif key in old:
            continue
        elif parameter.default is None and not parameter.variadic:
            yield True, f"new required parameter `{key}`"
        elif later:
            yield True, f"new parameter `{parameter}` was inserted before `{later[0]}`"
        else:
            yield False, f"new optional parameter `{parameter}`"


def _findings(old: Entry | None, new: Entry | None) -> Iterator[_Finding]:
    if old is None or new is None:
        yield (True, f"the {old.kind} was removed or renamed") if old else (False, f"new {new and new.kind}")
    elif old.kind != new.kind:
        yield True, f"was a {old.kind} and is now a {new.kind}"
    elif old.value != new.value:
        yield old.value == "True", f"changed from {old.value} to {new.value}"
    else:
        yield from _parameters(old.parameters, new.parameters)


def compare(old: Api, new: Api) -> list[Change]:
    # A class that came or went speaks for its members.
    whole = {name for name in old.keys() ^ new.keys() if (old.get(name) or new[name]).kind == "class"}
    names = sorted(name for name in {*old, *new} if name.rpartition(".")[0] not in whole)
    return [Change(name, *finding) for name in names for finding in _findings(old.get(name), new.get(name))]
