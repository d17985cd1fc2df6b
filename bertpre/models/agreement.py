"""Whether two sets of gradients differ by more than 16-bit rounding explains. It is NumPy alone."""

import math
from collections.abc import Mapping

import numpy as np

Gradients = Mapping[str, np.ndarray]

_MOST_ERROR, _MOST_ERROR_OF_A_WEIGHT = 0.05, 0.15
_ROOM_FOR_ROUNDING = 3
_NEAR_ZERO = 0.05  # of the median weight's gradient, number for number
WHOLE = "all weights"


def gradient_errors(found: Gradients, expected: Gradients) -> dict[str, float]:
    """Each gradient's distance from the expected one, over that one's norm; and `WHOLE`'s.

    Some true gradients are zero, as for the keys' bias, so what is found there is all rounding.
    No norm is therefore taken to be less than a small part of what is usual for its size.
    """
    norms = {name: _norm(x) for name, x in expected.items()}
    distances = {name: _norm(found[name] - x) for name, x in expected.items()}
    roots = {name: math.sqrt(x.size) for name, x in expected.items()}
    usual = float(np.median([norms[name] / roots[name] for name in norms if norms[name]] or 0))
    errors = {WHOLE: math.hypot(*distances.values()) / (math.hypot(*norms.values()) or 1)}
    for name, distance in distances.items():
        errors[name] = distance / (max(norms[name], _NEAR_ZERO * usual * roots[name]) or 1)
    return {name: x if math.isfinite(x) else math.inf for name, x in errors.items()}


def disagreement(
    errors: Mapping[str, float], rounding: Mapping[str, float] | None = None
) -> str | None:
    """The worst of `gradient_errors` in words, or None if all are within the tolerance.

    `rounding` are the errors of a 16-bit computation that is known to be sound. They widen the
    tolerance where a gradient is the small difference of large terms.
    """

    def is_wrong(name: str) -> bool:
        most = _MOST_ERROR if name == WHOLE else _MOST_ERROR_OF_A_WEIGHT
        return errors[name] > most + _ROOM_FOR_ROUNDING * (rounding[name] if rounding else 0)

    if math.isinf(errors[WHOLE]):
        return "the gradient is not finite"
    wrong = sorted(filter(is_wrong, errors), key=lambda name: -errors[name])
    worst = ", ".join(f"{errors[name]:.0%} for {name}" for name in wrong[:3])
    more = f", and too much for {len(wrong) - 3} more" if len(wrong) > 3 else ""
    return f"the gradient is off by {worst}{more}" if wrong else None


def _norm(x: np.ndarray) -> float:
    return float(np.linalg.norm(x.ravel()))
