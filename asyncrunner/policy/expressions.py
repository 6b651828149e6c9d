"""Galaxy's condition language: one Python expression, run by a small interpreter of our own.

Text is parsed and checked once, and never given to `eval`. No expression can take long: there are no loops, and every
operation that could build a large value from small ones is refused before it starts.
"""

import ast
import builtins
import math
import operator
import warnings
from collections.abc import Callable, Collection, Mapping
from typing import Any

from asyncrunner.model.errors import InputError, suggest

MAX_TEXT = 2000
MAX_DEPTH = 100
MAX_BITS = 4096
MAX_ITEMS = 100_000  # `range(50000, 70000)` is a plausible set of exit codes


class EvaluationError(Exception):
    """An expression has no value for these variables, as when it divides by zero."""


def _require_small(size: float, limit: int) -> None:
    if size > limit:
        raise EvaluationError("the value would be too large")


def _items(value: Any) -> int:
    """The cost of comparing or printing a value."""
    if isinstance(value, list):
        return 1 + sum(map(_items, value))
    if isinstance(value, str | range):
        return len(value) + 1
    return 1 + value.bit_length() // 64 if isinstance(value, int) else 1


def _power(base: Any, exponent: Any, modulus: Any = None) -> Any:
    if modulus is None and isinstance(base, int) and isinstance(exponent, int) and abs(base) > 1:
        _require_small(exponent * (base.bit_length() - 1), MAX_BITS)
    return pow(base, exponent, modulus)


def _multiply(left: Any, right: Any) -> Any:
    for sequence, times in ((left, right), (right, left)):
        if isinstance(sequence, str | list) and isinstance(times, int):
            _require_small(_items(sequence) * times, MAX_ITEMS)
    return left * right


def _modulo(left: Any, right: Any) -> Any:
    if isinstance(left, str):
        raise EvaluationError("% works on numbers only")
    return left % right


def _shift(left: Any, right: Any) -> Any:
    _require_small(right, MAX_BITS)
    return left << right


def _round(number: Any, digits: Any = None) -> Any:
    _require_small(abs(digits or 0), 100)
    return round(number, digits)


def _sum(values: Any, start: Any = 0) -> Any:
    if isinstance(start, list):
        raise EvaluationError("sum works on numbers only")
    return sum(values, start)


def _within(item: Any, container: Any) -> bool:
    return container is not None and not (item is None and isinstance(container, str)) and item in container


def _ordering(compare: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    return lambda left, right: left is not None and right is not None and compare(left, right)


_OPERATORS: dict[type[ast.AST], Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: _multiply,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: _modulo,
    ast.Pow: _power,
    ast.LShift: _shift,
    ast.BitAnd: operator.and_,
    ast.BitOr: operator.or_,
    ast.BitXor: operator.xor,
    ast.Invert: lambda value: -value - 1,
    ast.USub: operator.neg,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: _ordering(operator.lt),
    ast.LtE: _ordering(operator.le),
    ast.Gt: _ordering(operator.gt),
    ast.GtE: _ordering(operator.ge),
    ast.In: _within,
    ast.NotIn: lambda item, container: not _within(item, container),
    # Whether two equal strings are one object is an accident, so `is` asks what its writer meant.
    ast.Is: lambda left, right: type(left) is type(right) and left == right,
    ast.IsNot: lambda left, right: type(left) is not type(right) or left != right,
}
_PLAIN_FUNCTIONS = "abs all any bin chr complex divmod float hex int len max min oct ord range sorted str type"
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(builtins, name) for name in _PLAIN_FUNCTIONS.split()},
    "pow": _power,
    "round": _round,
    "sum": _sum,
    "reversed": lambda values: list(reversed(values)),
    "ceil": math.ceil,
    "floor": math.floor,
    "sqrt": math.sqrt,
    "log": math.log,
    "exp": math.exp,
}
# The methods of str and list that neither change their object nor build a much larger one.
_METHODS = frozenset(
    name
    for name in (*dir(str), "count", "index")
    if not name.startswith("_")
    and name not in {"center", "ljust", "rjust", "zfill", "expandtabs", "join", "replace", "translate", "maketrans"}
    and name not in {"format", "format_map", "encode"}
)
_STRUCTURE = (ast.BoolOp, ast.BinOp, ast.UnaryOp, ast.Compare, ast.IfExp, ast.List, ast.Tuple, ast.Subscript)


class Expression:
    """A condition or delay, parsed and checked, that can be evaluated many times."""

    def __init__(self, text: str, variables: Collection[str]) -> None:
        """Raises InputError unless `text` is in the language and uses only these variables."""
        self._variables = variables
        self.tree = _parse(text)
        if self._check(self.tree, depth=0):
            self._try_constant(self.tree)

    def evaluate(self, values: Mapping[str, Any]) -> Any:
        """Raises EvaluationError, and nothing else."""
        return _evaluate_safely(self.tree, values)

    def _check(self, node: ast.expr, depth: int) -> bool:
        """Whether the node is constant. Constant parts are tried at once, which finds `9**9**9` and `1/0` at load."""
        if depth > MAX_DEPTH:
            raise InputError("the expression is nested too deeply; split it into several rules")
        if isinstance(node, ast.Constant) and isinstance(node.value, int | float | str | None):
            return True
        if isinstance(node, ast.Name):
            if node.id not in self._variables:
                raise InputError(f"unknown variable {node.id!r}; {self._cure(node.id)}")
            return False
        operands = self._operands(node)
        constant = [operand for operand in operands if self._check(operand, depth + 1)]
        if len(constant) == len(operands):
            return True
        for operand in constant:
            self._try_constant(operand)
        return False

    def _operands(self, node: ast.expr) -> list[ast.expr]:
        match node:
            case ast.Call(func=ast.Name(id=name), args=args, keywords=[]):
                if name not in _FUNCTIONS:
                    raise InputError(f"unknown function {name!r}; {suggest(name, _FUNCTIONS)}")
                return args
            case ast.Call(func=ast.Attribute(value=subject, attr=name), args=args, keywords=[]):
                if name not in _METHODS:
                    raise InputError(f"the method {name!r} is not allowed; {suggest(name, _METHODS)}")
                return [subject, *args]
            case ast.BinOp(op=op) | ast.UnaryOp(op=op) if type(op) not in (*_OPERATORS, ast.Not):
                pass
            case _ if isinstance(node, _STRUCTURE):
                return [child for child in ast.iter_child_nodes(node) if isinstance(child, ast.expr)]
        raise InputError(
            f"`{ast.unparse(node)}` is not allowed; use variables, constants, lists, arithmetic, comparisons, "
            "`and`, `or` and `not`"
        )

    def _cure(self, name: str) -> str:
        if name.capitalize() in ("True", "False", "None"):
            return f"write {name.capitalize()}"
        return f"{suggest(name, self._variables)} (text needs quotes)"

    @staticmethod
    def _try_constant(node: ast.expr) -> None:
        try:
            _evaluate_safely(node, {})
        except EvaluationError as error:
            raise InputError(f"`{ast.unparse(node)}` cannot be computed: {error}") from None


def _parse(text: str) -> ast.expr:
    if len(text) > MAX_TEXT:
        raise InputError(f"the expression is longer than {MAX_TEXT} characters; split it into several rules")
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.parse(" ".join(text.splitlines()).strip(), mode="eval").body
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        problem = error.msg if isinstance(error, SyntaxError) else "it is nested too deeply"
        if "\xa0" in text:
            raise InputError(f"{text!r} has no-break spaces, as in text from a web page; type them again") from None
        raise InputError(
            f"{text!r} is not an expression ({problem}); write it in Python's syntax, "
            "as in `memory_limit_reached and attempt <= 3` or `attempt * 30`"
        ) from None


def _evaluate_safely(node: ast.expr, values: Mapping[str, Any]) -> Any:
    try:
        return _evaluate(node, values)
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
        raise EvaluationError(str(error)) from None


def _evaluate(node: ast.expr, values: Mapping[str, Any]) -> Any:
    match node:
        case ast.Constant(value=value):
            return value
        case ast.Name(id=name):
            return values[name]
        case ast.BoolOp(op=op, values=operands):
            for operand in operands:
                result = _evaluate(operand, values)
                if bool(result) == isinstance(op, ast.Or):
                    break
            return result
        case ast.UnaryOp(op=ast.Not(), operand=operand):
            return not _evaluate(operand, values)
        case ast.Compare(left=first, ops=ops, comparators=others):
            left = _evaluate(first, values)
            for comparison, other in zip(ops, others, strict=True):
                right = _evaluate(other, values)
                if not _OPERATORS[type(comparison)](left, right):
                    return False
                left = right
            return True
        case ast.IfExp(test=test, body=body, orelse=otherwise):
            return _evaluate(body if _evaluate(test, values) else otherwise, values)
        case ast.List(elts=elements) | ast.Tuple(elts=elements):
            return _bounded([_evaluate(element, values) for element in elements])
    function, operands = _operation(node)
    arguments = [_evaluate(operand, values) for operand in operands]
    # An unknown peak or a missing tool makes the result unknown, not the rule broken.
    if function is not str and function is not type and any(argument is None for argument in arguments):
        return None
    return _bounded(function(*arguments))


def _operation(node: ast.expr) -> tuple[Callable[..., Any], list[ast.expr]]:
    match node:
        case ast.BinOp(left=left, op=op, right=right):
            return _OPERATORS[type(op)], [left, right]
        case ast.UnaryOp(op=sign, operand=operand):
            return _OPERATORS[type(sign)], [operand]
        case ast.Subscript(value=subject, slice=position):
            return lambda sequence, index: _sequence(sequence)[index], [subject, position]
        case ast.Call(func=ast.Name(id=name), args=args):
            return _FUNCTIONS[name], args
        case ast.Call(func=ast.Attribute(value=subject, attr=name), args=args):
            return lambda *arguments: _call_method(name, *arguments), [subject, *args]
    raise AssertionError(f"unchecked syntax: {ast.dump(node)}")


def _sequence(value: Any) -> Any:
    if not isinstance(value, str | list | range):
        raise EvaluationError(f"{value!r} is neither text nor a list")
    return value


def _call_method(name: str, subject: Any, *arguments: Any) -> Any:
    if name in ("startswith", "endswith"):
        arguments = tuple(tuple(argument) if isinstance(argument, list) else argument for argument in arguments)
    return getattr(_sequence(subject), name)(*arguments)


def _bounded(value: Any) -> Any:
    if isinstance(value, tuple):
        value = list(value)
    if isinstance(value, int):
        _require_small(value.bit_length(), MAX_BITS)
    elif isinstance(value, range):
        _require_small(max(value.start.bit_length(), value.stop.bit_length()), 63)
    _require_small(_items(value), MAX_ITEMS)
    return value
