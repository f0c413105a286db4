"""Writes an expression of one value back as text, so that it can be an epilogue step."""

from tuner.ops.lib.notation.nodes import Node, walk
from tuner.ops.lib.notation.parser import MAX_LINE_CHARS

_SYMBOLS = {"add": "+", "sub": "-", "mul": "*", "div": "/", "floordiv": "//", "mod": "%", "pow": "**"}
_SYMBOLS |= {"lt": "<", "le": "<=", "eq": "==", "ne": "!="}


def function_text(root: Node, x: Node) -> str | None:
    """The expression with `x` for one of its nodes. None if it depends on anything else, or is too long for a line."""
    texts: dict[Node, str] = {}
    for node in walk([root], x.__eq__):
        if node == x:
            texts[node] = "x"
            continue
        if node.op in ("read", "index", "extent"):
            return None
        args = [texts[arg] for arg in node.args]
        if node.op in _SYMBOLS:
            texts[node] = f"({args[0]} {_SYMBOLS[node.op]} {args[1]})"
        else:
            forms = {"number": f"({node.detail!r})", "neg": "(-{})", "float": "(1.0 * {})"}
            texts[node] = forms.get(node.op, node.op + "({})").format(", ".join(args))
        if len(texts[node]) > MAX_LINE_CHARS:
            return None
    return texts[root]
