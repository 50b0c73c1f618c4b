"""What a Python file defines and imports, without running it. Comments have no part in that."""

import ast
import re
import warnings
from dataclasses import dataclass, field
from pathlib import Path

from stoker_handler._text import encoding_of

_DEFINITION = re.compile(r"^[ \t]*(?:async +)?(?:def|class) +(\w+)\(?([\w.]*)", re.MULTILINE)


@dataclass
class Outline:
    is_broken: bool = False  # It is not valid Python, so only its definitions are known.
    defined: set[str] = field(default_factory=set)  # Functions and classes, at any depth.
    top_level: set[str] = field(default_factory=set)  # Those outside any other statement.
    bound: set[str] = field(default_factory=set)  # What is defined, assigned or imported.
    used: set[str] = field(default_factory=set)
    bases: set[str] = field(default_factory=set)
    imports: set[str] = field(default_factory=set)  # Modules, and the packages that hold them.
    keys: set[object] = field(default_factory=set)  # Those that it looks up in a dict.


def outline_of(path: Path | None) -> Outline:
    """With those of the files beside it from which it imports `*`. Empty if there is no file."""
    outline, paths = Outline(), [path] if path and path.suffix == ".py" else []
    for each in paths:
        try:
            with warnings.catch_warnings(action="ignore"):
                tree = ast.parse(source := each.read_bytes())
        except OSError:
            continue
        except (SyntaxError, ValueError, RecursionError, MemoryError):
            outline.is_broken = True
            for name, base in _DEFINITION.findall(source.decode(encoding_of(source), "replace")):
                outline.defined.add(name)
                outline.bases.add(base)
            continue
        outline.top_level.update(node.name for node in tree.body if hasattr(node, "name"))
        for node in ast.walk(tree):
            _note(node, outline)
            if isinstance(node, ast.ImportFrom) and node.module and node.names[0].name == "*":
                module = each.parent.joinpath(*node.module.split("."))
                paths += {module.with_suffix(".py"), module / "__init__.py"}.difference(paths)
    outline.bound |= outline.defined
    return outline


def _note(node: ast.AST, outline: Outline) -> None:
    match node:
        case ast.Name(id=name, ctx=use):
            (outline.bound if isinstance(use, ast.Store) else outline.used).add(name)
        case ast.FunctionDef(name=name) | ast.AsyncFunctionDef(name=name):
            outline.defined.add(name)
        case ast.ClassDef(name=name, bases=bases):
            outline.defined.add(name)
            outline.bases.update(map(ast.unparse, bases))
        case ast.Import(names=aliases):
            outline.imports.update(_with_packages(*(alias.name for alias in aliases)))
        case ast.ImportFrom(module=module, names=aliases):
            outline.imports.update(_with_packages(module or ""))
            outline.bound.update(alias.asname or alias.name for alias in aliases)
        case (
            ast.Subscript(slice=ast.Constant(value=key), ctx=ast.Load())
            | ast.Call(func=ast.Attribute(attr="get" | "pop"), args=[ast.Constant(value=key), *_])
        ):
            outline.keys.add(key)


def _with_packages(*modules: str) -> set[str]:
    return {name.rsplit(".", cut)[0] for name in modules for cut in range(name.count(".") + 1)}
