"""Reads one line of a formula. Python's `ast` finds its structure, and only a closed vocabulary is let through.

Nothing is ever run. A line becomes `Node`s, whose operations are all named in this module.
"""

import ast
import difflib
import functools
import re
from collections.abc import Mapping
from typing import NamedTuple, NoReturn

from tuner.ops.lib.notation import nodes
from tuner.ops.lib.notation.nodes import Kind, Node, apply, as_float, as_truth, number

MAX_LINE_CHARS = 2000
MAX_NAME_CHARS = 32
MAX_DEPTH = 64
MAX_AXES = 8
_LARGEST_FLOAT = 3.4028235e38
_LARGEST_MULTIPLIED_POWER = 64

_OPERATORS = {ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.Div: "div", ast.FloorDiv: "floordiv", ast.Mod: "mod"}
_COMPARISONS = {ast.Lt: "lt", ast.LtE: "le", ast.Gt: "lt", ast.GtE: "le", ast.Eq: "eq", ast.NotEq: "ne"}
_ARGUMENT_COUNTS = {
    **dict.fromkeys((*nodes.FLOAT_FUNCTIONS, *nodes.REDUCTIONS, "mean", "abs", "floor", "relu", "relu6"), 1),
    **{"maximum": 2, "minimum": 2, "where": 3},
}
_PLAIN_CHARACTERS = str.maketrans("\t\r\n\xa0\u202f\u2009\u2212", "      -")
"""What a line that was wrapped, or copied from a page, has for spaces and minus signs."""
_FOREIGN_CHARACTER = re.compile(r"[^A-Za-z0-9_ .,+\-*/%()\[\]<>=!]")
_NUMBER_THEN_WORD = re.compile(r"(?<![\w.])(?>\d[\d_]*\.?[\d_]*|\.\d[\d_]*)(?>[eE][+-]?\d+)?+[A-Za-z_]")
_ADVICE = {
    "^": "write ** for a power",
    "@": "write a product as sum(a[i,k] * b[k,j])",
    "&": "write and",
    "|": "write or",
}
_PLAIN_SUBSCRIPTS = re.compile(r"\[\w+(?:, \w+)+\]")


class NotationError(ValueError):
    """A fault in a line. Columns count from 1."""

    def __init__(self, column: int, cause: str) -> None:
        super().__init__(f"column {column}: {cause}")


class Known(NamedTuple):
    """What a line needs to know of a tensor that it may read."""

    rank: int
    kind: Kind


class Line(NamedTuple):
    """A parsed `tensor[indices] = value`."""

    tensor: str
    indices: tuple[str, ...]
    value: Node
    text: str
    """The one spelling of the line."""
    tensors_read: tuple[str, ...]
    """In the order in which their names first occur."""
    columns: Mapping[Node, int]
    """Where each index and each read first occurs."""


def parse_line(text: str, tensors: Mapping[str, Known]) -> Line:
    """Parse a line that may read these tensors."""
    text = text.translate(_PLAIN_CHARACTERS)
    statement, converter = _statement(text), _Converter(text, tensors)
    if not isinstance(statement, ast.Assign) or len(statement.targets) != 1:
        converter.refuse(statement, "a line should define one tensor, as in y[i] = 2 * x[i]")
    tensor, indices = converter.left_side(statement.targets[0])
    value = converter.convert(statement.value)
    for name in value.indices:
        if name not in indices:
            cause = f"the index {name} is neither on the left nor inside sum, mean, max or min"
            raise NotationError(converter.columns[nodes.index(name)], cause)
    return Line(tensor, indices, value, _spelling(statement), tuple(converter.tensors_read), converter.columns)


@functools.lru_cache(maxsize=1024)
def parse_function(text: str) -> tuple[Node, str]:
    """Parse an expression of the float `x`, which is a `read` without subscripts. Gives it and its one spelling."""
    text = text.translate(_PLAIN_CHARACTERS)
    statement, converter = _statement(text), _Converter(text, {"x": Known(0, "float")})
    if not isinstance(statement, ast.Expr):
        converter.refuse(statement, "expected an expression of x, such as x * sigmoid(1.702 * x)")
    value = as_float(converter.convert(statement.value))
    for node, column in converter.columns.items():
        if node.op == "index":
            raise NotationError(
                column, f"{node.detail} is unknown; the only name here is x, and commas separate an epilogue's steps"
            )
    return value, _spelling(statement)


def _statement(text: str) -> ast.stmt:
    if len(text) > MAX_LINE_CHARS:
        raise NotationError(MAX_LINE_CHARS + 1, f"a line may have {MAX_LINE_CHARS:,} characters")
    if found := _FOREIGN_CHARACTER.search(text):
        advice = f"; {_ADVICE[found[0]]}" if found[0] in _ADVICE else ""
        raise NotationError(found.end(), f"the character {found[0]!a} has no meaning in a formula{advice}")
    if found := _NUMBER_THEN_WORD.search(text):
        raise NotationError(found.end(), "an operator such as * should follow the number")
    try:
        statements = ast.parse(text.strip()).body
    except SyntaxError as error:
        raise NotationError(_indent(text) + (error.offset or len(text.strip()) + 1), error.msg) from None
    except (RecursionError, MemoryError):
        raise NotationError(1, f"operations may be nested {MAX_DEPTH} deep") from None
    if not statements:
        raise NotationError(1, "the line is empty")
    return statements[0]


def _indent(text: str) -> int:
    return len(text) - len(text.lstrip())


def _spelling(statement: ast.stmt) -> str:
    text = re.sub(r"\b(\d+(?:\.\d+)?e-)0", r"\1", ast.unparse(statement)).replace("[()]", "").replace(",]", "]")
    text = _PLAIN_SUBSCRIPTS.sub(lambda found: found[0].replace(" ", ""), text)
    if len(text) > MAX_LINE_CHARS:  # The stored spelling has to parse again.
        raise NotationError(1, f"a line may have {MAX_LINE_CHARS:,} characters, with spaces around its operators")
    return text


class _Converter:
    """Turns the syntax tree of one line into nodes."""

    def __init__(self, text: str, tensors: Mapping[str, Known]) -> None:
        self._first_column, self._tensors = 1 + _indent(text), tensors
        self._left: tuple[str, ...] = ()
        self._depth = 0
        self.tensors_read: dict[str, None] = {}
        self.columns: dict[Node, int] = {}

    def refuse(self, place: ast.expr | ast.stmt, cause: str) -> NoReturn:
        raise NotationError(self._first_column + place.col_offset, cause)

    def left_side(self, target: ast.expr) -> tuple[str, tuple[str, ...]]:
        tensor, subscripts = self._subscripted(target)
        if tensor in self._tensors:
            self.refuse(target, f"{tensor} is an input or is already defined")
        for subscript in subscripts:
            if not isinstance(subscript, ast.Name) or self._name(subscript).op != "index":
                self.refuse(subscript, "only indices may stand on the left, as in y[i,j]")
            if subscript.id in self._left:
                self.refuse(subscript, f"the index {subscript.id} is on the left twice")
            self._left += (subscript.id,)
        return tensor, self._left

    def convert(self, tree: ast.expr) -> Node:
        self._depth += 1
        if self._depth > MAX_DEPTH:
            self.refuse(tree, f"operations may be nested {MAX_DEPTH} deep; define a part on a line of its own")
        node = self._convert(tree)
        self._depth -= 1
        return node

    def _convert(self, tree: ast.expr) -> Node:
        match tree:
            case ast.Constant(value=int() | float() as value):
                if abs(value) > (_LARGEST_FLOAT if isinstance(value, float) else 2**63 - 1):
                    self.refuse(
                        tree, f"the number is too large for {'float32' if isinstance(value, float) else 'int64'}"
                    )
                return number(+value)
            case ast.Name():
                return self._name(tree)
            case ast.Subscript():
                return self._read(tree)
            case ast.UnaryOp(op=ast.UAdd()):
                return self.convert(tree.operand)
            case ast.UnaryOp(op=ast.USub()):
                return apply("neg", self.convert(tree.operand))
            case ast.UnaryOp(op=ast.Not()):
                return apply("eq", self.convert(tree.operand), number(0))
            case ast.BinOp(op=ast.Pow()):
                return _power(self.convert(tree.left), self.convert(tree.right))
            case ast.BinOp() if type(tree.op) in _OPERATORS:
                return apply(_OPERATORS[type(tree.op)], self.convert(tree.left), self.convert(tree.right))
            case ast.BoolOp():
                truths = [as_truth(self.convert(value)) for value in tree.values]
                return _combined("minimum" if isinstance(tree.op, ast.And) else "maximum", truths)
            case ast.Compare() if all(type(op) in _COMPARISONS for op in tree.ops):
                return self._comparison(tree)
            case ast.Call(func=ast.Name(id=function), keywords=[]):
                return self._call(tree, function)
            case ast.Call(keywords=[_, *_]):
                self.refuse(tree, "a function takes no keywords; a reduction runs over the indices not on the left")
            case ast.IfExp():
                self.refuse(tree, "write where(condition, a, b) for a choice")
        return self.refuse(tree, "this is no number, index, element, operator or function of a formula")

    def _name(self, tree: ast.Name) -> Node:
        """A bare name is a tensor without axes, infinity, or else an index."""
        if tree.id in self._tensors and self._tensors[tree.id].rank == 0:
            return self._read(tree)
        if tree.id == "inf":
            return number(float("inf"))
        return self._placed(nodes.index(self._identifier(tree)), tree)

    def _read(self, tree: ast.expr) -> Node:
        tensor, subscripts = self._subscripted(tree)
        if (known := self._tensors.get(tensor)) is None:
            self.refuse(tree, f"{tensor} is neither an input nor defined on an earlier line")
        if len(subscripts) != known.rank:
            self.refuse(tree, f"{tensor} takes {known.rank} subscripts, not {len(subscripts)}")
        self.tensors_read.setdefault(tensor)
        converted = [self.convert(subscript) for subscript in subscripts]
        for subscript, node in zip(subscripts, converted, strict=True):
            if node.kind == "float":
                self.refuse(subscript, "a subscript should be an integer, and this is a float; // divides integers")
        return self._placed(Node("read", known.kind, converted, tensor), tree)

    def _subscripted(self, tree: ast.expr) -> tuple[str, list[ast.expr]]:
        if isinstance(tree, ast.Name):
            return self._identifier(tree), []
        if not (isinstance(tree, ast.Subscript) and isinstance(tree.value, ast.Name)):
            self.refuse(tree, "expected a tensor's name and its subscripts, as in x[i,j]")
        subscripts = tree.slice.elts if isinstance(tree.slice, ast.Tuple) else [tree.slice]
        if len(subscripts) > MAX_AXES:
            self.refuse(tree, f"a tensor may have {MAX_AXES} axes")
        return self._identifier(tree.value), subscripts

    def _identifier(self, tree: ast.Name) -> str:
        if len(tree.id) > MAX_NAME_CHARS:
            self.refuse(tree, f"a name may have {MAX_NAME_CHARS} characters")
        return tree.id

    def _placed(self, node: Node, tree: ast.expr) -> Node:
        self.columns.setdefault(node, self._first_column + tree.col_offset)
        return node

    def _comparison(self, tree: ast.Compare) -> Node:
        sides = [self.convert(side) for side in (tree.left, *tree.comparators)]
        links = []
        for op, left, right in zip(tree.ops, sides, sides[1:], strict=False):
            operands = (right, left) if isinstance(op, ast.Gt | ast.GtE) else (left, right)
            links.append(apply(_COMPARISONS[type(op)], *operands))
        return _combined("minimum", links)

    def _call(self, tree: ast.Call, function: str) -> Node:
        if function not in _ARGUMENT_COUNTS:
            close = difflib.get_close_matches(function[:MAX_NAME_CHARS].lower(), _ARGUMENT_COUNTS, 1)
            advice = f" (did you mean {close[0]}?)" if close else ""
            self.refuse(tree, f"{function[:MAX_NAME_CHARS]} is not a function of a formula{advice}")
        if len(tree.args) != (count := _ARGUMENT_COUNTS[function]):
            advice = f"; {function}imum compares two values" if function in ("max", "min") else ""
            self.refuse(tree, f"{function} takes {count} argument{'s' * (count > 1)}, not {len(tree.args)}{advice}")
        args = [self.convert(arg) for arg in tree.args]
        if function in (*nodes.REDUCTIONS, "mean"):
            return self._reduction(tree, function, args[0])
        if function in ("relu", "relu6"):
            positive = apply("maximum", args[0], number(0))
            return positive if function == "relu" else apply("minimum", positive, number(6))
        return args[0] if function == "floor" and args[0].kind == "int" else apply(function, *args)

    def _reduction(self, tree: ast.Call, function: str, term: Node) -> Node:
        in_order = (node.detail for node in nodes.walk([term]) if node.op == "index")
        over = tuple(name for name in in_order if name in term.indices and name not in self._left)
        for inner in filter(nodes.is_reduction, nodes.walk([term])):
            if not over:
                self.refuse(tree, f"the inner reduction leaves {function} no index; define it on a line of its own")
            if (shared := [name for name in over if name in inner.detail]) and len(shared) < len(inner.detail):
                doubt = f"it is unclear whether the inner reduction runs over {shared[0]}, as {function} does"
                self.refuse(tree, f"{doubt}; define it on a line of its own")
        if not over:
            return as_float(term) if function == "mean" else term
        if function != "mean":
            return Node(function, term.kind, (term,), over)
        count = _combined("mul", [Node("extent", "int", (), name) for name in over])
        return apply("div", Node("sum", term.kind, (term,), over), count)


def _combined(op: str, operands: list[Node]) -> Node:
    """The operands joined pairwise, so that a long list does not make a deep expression."""
    if len(operands) == 1:
        return operands[0]
    half = len(operands) // 2
    return apply(op, _combined(op, operands[:half]), _combined(op, operands[half:]))


def _power(base: Node, exponent: Node) -> Node:
    """A small whole exponent becomes multiplications, which are exact for integers and take a negative base."""
    value = exponent.detail if exponent.op == "number" else None
    if value in (0.5, -0.5):
        return apply("sqrt" if value == 0.5 else "rsqrt", base)
    if value is None or abs(value) > _LARGEST_MULTIPLIED_POWER or value != int(value):
        return apply("pow", base, exponent)
    if exponent.kind == "float" or value < 0:
        base = as_float(base)
    if value == 0:  # The base stays in the expression, since a reduction around it runs over its indices.
        return apply("where", base, *[number(1.0 if base.kind == "float" else 1)] * 2)
    product = base
    for bit in f"{abs(int(value)):b}"[1:]:
        product = apply("mul", product, product)
        product = apply("mul", product, base) if bit == "1" else product
    return product if value > 0 else apply("div", number(1), product)
