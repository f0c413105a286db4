"""Small Fourier transforms, in one thread's registers. Sizes are products of twos and threes.

The values are a polynomial, reduced step by step modulo the factors of tⁿ - c until only its values at the roots are
left. They come out scrambled, which a convolution does not mind, since the inverse takes them in the same order.
An array holds n real parts and then n imaginary ones. Angles are in turns.
"""

import math
from collections.abc import Iterator
from fractions import Fraction

from tuner.kernels.program import Array, Expr, Program

CYCLIC = Fraction(0)
REAL = Fraction(1, 4)
"""With c = i, 2n real values are n complex ones as they stand, and the convolution wraps round with a change of sign.

That uses the symmetry of a real signal's spectrum, and leaves no zero or Nyquist frequency to treat apart.
"""

Complex = tuple[Expr, Expr]
_SINE_OF_THIRD = 3**0.5 / 2


def _steps(start: int, size: int, angle: Fraction) -> Iterator[tuple[int, int, int, Fraction]]:
    """For each step: its first value, the length and number of its parts, and the angle of its root."""
    if size > 1:
        radix = 2 if size % 3 else 3
        yield start, size // radix, radix, angle / radix
        for part in range(radix):
            yield from _steps(start + part * size // radix, size // radix, (angle + part) / radix)


def _factored(b: Complex, angle: Fraction) -> tuple[Complex, float]:
    """Rotate `b` by the angle, and give a value and a real scale. The value takes two fused multiply-adds, or none."""
    cosine, sine = math.cos(math.tau * angle), math.sin(math.tau * angle)
    if abs(sine) > abs(cosine):
        b, cosine, sine = (b[1] * -1.0, b[0]), sine, -cosine
    if (4 * angle).denominator == 1:
        return b, float(round(cosine))
    return (b[0] - b[1] * (sine / cosine), b[1] + b[0] * (sine / cosine)), cosine


def _turned(b: Complex, angle: Fraction) -> Complex:
    """Rotate a value by the angle. The compiler folds the scale into whatever adds the result."""
    (real, imaginary), scale = _factored(b, angle)
    return real * scale, imaginary * scale


def _keep(p: Program, value: Complex) -> Complex:
    return p.let(value[0], "re"), p.let(value[1], "im")


def _three_points(p: Program, a: Complex, b: Complex, c: Complex, sign: int) -> list[Complex]:
    total, gap = _keep(p, (b[0] + c[0], b[1] + c[1])), _keep(p, (b[0] - c[0], b[1] - c[1]))
    middle, sine = _keep(p, (a[0] - total[0] * 0.5, a[1] - total[1] * 0.5)), sign * _SINE_OF_THIRD
    return [
        (a[0] + total[0], a[1] + total[1]),
        (middle[0] - gap[1] * sine, middle[1] + gap[0] * sine),
        (middle[0] + gap[1] * sine, middle[1] - gap[0] * sine),
    ]


def _split(p: Program, parts: list[Complex], root: Fraction) -> list[Complex]:
    if len(parts) == 3:
        a, b, c = (_keep(p, _turned(part, power * root)) for power, part in enumerate(parts))
        return _three_points(p, a, b, c, 1)
    unscaled, scale = _factored(parts[1], root)
    a, b = parts[0], _keep(p, unscaled)
    return [(a[0] + b[0] * factor, a[1] + b[1] * factor) for factor in (scale, -scale)]


def _join(p: Program, parts: list[Complex], root: Fraction) -> list[Complex]:
    a, b = parts[:2]
    if len(parts) == 3:
        mixed = _three_points(p, a, b, parts[2], -1)
    else:
        mixed = [(a[0] + b[0], a[1] + b[1]), (a[0] - b[0], a[1] - b[1])]
    return [_turned(part, -power * root) for power, part in enumerate(mixed)]


def transform(p: Program, values: Array, size: int, angle: Fraction, *, inverse: bool = False) -> None:
    """Transform `size` complex values in place. A transform followed by its inverse multiplies them by `size`."""
    steps = list(_steps(0, size, angle))
    for start, length, radix, root in reversed(steps) if inverse else steps:
        with p.unrolled(length) as offset:
            places = [start + part * length + offset for part in range(radix)]
            parts = [_keep(p, (values[place], values[size + place])) for place in places]
            for place, result in zip(places, (_join if inverse else _split)(p, parts, root), strict=True):
                values[place], values[size + place] = result
