"""Finding a limit that is written above its route's decorator, which has already registered the unlimited function."""

import ast
import inspect
import re
import traceback
from collections.abc import Callable
from types import CodeType, FunctionType
from typing import Any

_ROUTE = re.compile(r".+(?<!mock)\.(route|get|post|put|patch|delete|api_operation)")


def check_stacking(view: Callable[..., Any]) -> list[FunctionType]:
    """Raise if the source shows a route under the `@` line that is being applied to `view`.

    Returns the functions under that line. There are none for a plain call, which may limit a copy of a routed view.
    """
    layers: list[FunctionType] = []
    layer: object = view
    while isinstance(layer, FunctionType):
        layers.append(layer)
        if line := _line_being_applied(layer.__code__):
            if route := _route_under(line, layer):
                raise misplaced(layer.__name__, f"@{route}")
            return layers
        layer = getattr(layer, "__wrapped__", None)
    return []


def misplaced(name: str, route: str) -> RuntimeError:
    return RuntimeError(
        f"the limit on {name!r} is above {route}, so requests would go around it; put rate_limit below every route"
    )


def _line_being_applied(code: CodeType) -> int | None:
    """The decorator's line, if the `def` statement of this code is still running."""
    last = max(line or 0 for _, _, line in code.co_lines())
    for frame, line in traceback.walk_stack(inspect.currentframe()):
        if code.co_firstlineno <= (line or 0) <= last and code in frame.f_code.co_consts:
            return line
    return None


def _route_under(line: int, function: FunctionType) -> str | None:
    if function.__code__.co_name == "<lambda>":
        return None
    try:
        lines, first = inspect.getsourcelines(function.__code__)
        # The `if` lets a method or a local function parse with its indentation.
        tree = ast.parse("".join(["if True:\n" if lines[0][0].isspace() else "\n", *lines]))
    except (OSError, SyntaxError):
        return None
    definition = tree.body[0].body[0] if isinstance(tree.body[0], ast.If) else tree.body[0]
    for decorator in getattr(definition, "decorator_list", ()):
        is_under = first + decorator.lineno - 2 > line
        if is_under and isinstance(decorator, ast.Call) and _ROUTE.fullmatch(name := ast.unparse(decorator.func)):
            return name
    return None
