"""Reads what a name offers its callers, and finds the changes that would break one."""

import dis
import importlib
import inspect
import re
from inspect import Parameter

_LITERALS = (type(None), bool, int, float, str)
_POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
_VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)


def members(cls):
    """Public methods, fields and instance attributes, without those inherited from libraries."""
    names = set(getattr(cls, "__annotations__", ()))
    for base in cls.__mro__:
        if base.__module__.startswith("sagetext."):
            names |= {*vars(base), *inspect.get_annotations(base)}
            if inspect.isfunction(initializer := vars(base).get("__init__")):
                steps = dis.get_instructions(initializer)
                names |= {step.argval for step in steps if step.opname == "STORE_ATTR"}
    return {name for name in names if not name.startswith("_")}


def signature(value):
    """The parameters as text, with `...` for a default that is no literal. Empty for data."""
    if inspect.isclass(value):
        # The CDK's metaclass hides a construct's signature, so ask its initializer.
        value = value.__init__ if inspect.isfunction(value.__init__) else None
    if not (inspect.isfunction(value) or inspect.ismethod(value)):
        return ""
    plain = []
    for each in inspect.signature(value).parameters.values():
        literal = each.default is Parameter.empty or type(each.default) in _LITERALS
        default = each.default if literal else ...
        plain.append(each.replace(annotation=Parameter.empty, default=default))
    return str(inspect.Signature(plain)).replace("=Ellipsis", "=...")


def find(path):
    """The object at `module:Name` or `module:Class.member`. None for an instance attribute."""
    module, _, name = path.partition(":")
    owner, _, member = name.partition(".")
    value = getattr(importlib.import_module(module), owner)
    if not member:
        return value
    if not hasattr(value, member) and member not in members(value):
        raise AttributeError(f"{owner} has no member {member}")
    return getattr(value, member, None)


def split(line):
    """A line of the released list, as its path and its signature."""
    return re.fullmatch(r"([\w.:]+)(.*)", line).groups()


def breaks(old, new):
    """Why a call that fitted the signature `old` may not fit `new`, or may mean something else."""
    if not old:
        return []
    if not new:
        return ["it is no longer a function"]
    before, after = _parameters(old), _parameters(new)
    kinds = {each.kind for each in after.values()}
    found = [
        f"{name} is new and required"
        for name, each in after.items()
        if name not in before and each.default is Parameter.empty and each.kind not in _VARIADIC
    ]
    for place, (name, was) in enumerate(before.items()):
        now = after.get(name)
        if was.kind in _VARIADIC:
            found += [] if was.kind in kinds else [f"{was} is gone"]
        elif now is None:
            if was.kind is not Parameter.KEYWORD_ONLY or Parameter.VAR_KEYWORD not in kinds:
                found.append(f"{name} is gone")
        elif was.kind in _POSITIONAL and (
            now.kind not in _POSITIONAL or list(after).index(name) != place
        ):
            found.append(f"{name} has moved")
        elif was.default is not Parameter.empty and (
            now.default is Parameter.empty or was.default not in (..., now.default)
        ):
            found.append(f"the default of {name} has changed")
    return found


def _parameters(text):
    return inspect.signature(eval(f"lambda {text[1:-1]}: None")).parameters
