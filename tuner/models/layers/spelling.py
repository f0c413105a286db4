"""How a formula spells each operation, by the name that Relax or TIR gives it."""

_INFIX = {
    "+": ("add", "Add"),
    "-": ("subtract", "Sub"),
    "*": ("multiply", "Mul"),
    "/": ("divide", "Div"),
    "//": ("FloorDiv",),
    "%": ("FloorMod",),
    "**": ("power", "pow"),
    "==": ("EQ",),
    "!=": ("NE",),
    "<": ("less", "LT"),
    "<=": ("less_equal", "LE"),
    ">": ("greater", "GT"),
    ">=": ("greater_equal", "GE"),
    "and": ("And",),
    "or": ("Or",),
}
_OTHERS = {
    "abs({})": ("abs", "fabs"),
    "maximum({}, {})": ("maximum", "Max"),
    "minimum({}, {})": ("minimum", "Min"),
    "minimum(maximum({}, {}), {})": ("clip",),
    "where({}, {}, {})": ("where", "Select", "if_then_else"),
    "(-{})": ("negative",),
    "(not {})": ("Not",),
    "({0} != {0})": ("isnan",),
}
_FUNCTIONS = ("exp", "log", "sqrt", "rsqrt", "tanh", "erf", "sin", "cos", "floor", "sigmoid")

ACTIVATIONS = {"nn.relu": "relu", "nn.relu6": "relu6", "nn.gelu": "gelu", "nn.silu": "silu"}
SPELLINGS = {
    **{name: f"({{}} {symbol} {{}})" for symbol, names in _INFIX.items() for name in names},
    **{name: spelling for spelling, names in _OTHERS.items() for name in names},
    **{name: name + "({})" for name in _FUNCTIONS},
    **{name: step + "({})" for name, step in ACTIVATIONS.items()},
}
"""A format for each operation, with a place for each of its operands."""
