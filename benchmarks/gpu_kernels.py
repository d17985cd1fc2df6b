"""Counts the kernels of a module that XLA has compiled for a GPU, and the bytes that they write."""

import math
import re
from collections.abc import Iterator
from typing import NamedTuple

_NOT_KERNELS = {"parameter", "constant", "tuple", "get-tuple-element", "bitcast", "opt-barrier"}
_COMPUTATION = re.compile(r"^(ENTRY )?%?([\w.-]+) [^\n]*\{\n(.*?)^\}", re.MULTILINE | re.DOTALL)
_INSTRUCTION = re.compile(r"^ +(?:ROOT )?%?[\w.-]+ = (.*?) ([a-z][\w-]*)\((.*)$", re.MULTILINE)
_ARRAY = re.compile(r"\b(?:pred|[a-z]+(\d+))\[([\d,]*)\]")


class Kernel(NamedTuple):
    launches: int
    written: int  # bytes, by each launch


def kernels(hlo: str) -> list[Kernel]:
    """Of a compiled module: each instruction that computes, once for each trip of its loops."""
    found = _COMPUTATION.findall(hlo)
    bodies = {"ENTRY" if is_entry else name: body for is_entry, name, body in found}

    def walk(name: str, trips: int) -> Iterator[Kernel]:
        for result, opcode, rest in _INSTRUCTION.findall(bodies[name]):
            if opcode == "while":
                count = int(_field(r'"known_trip_count":\{"n":"(\d+)"', rest))
                yield from walk(_field(r"body=%?([\w.-]+)", rest), trips * count)
            elif opcode == "call":
                yield from walk(_field(r"to_apply=%?([\w.-]+)", rest), trips)
            elif opcode == "conditional":
                raise ValueError("The kernels of a branch cannot be counted.")
            elif opcode not in _NOT_KERNELS:
                sizes = [_bytes(*array) for array in _ARRAY.findall(result)]
                if re.search(r'custom_call_target="__cu(blas|dnn)', rest) and len(sizes) > 1:
                    sizes.pop()  # a workspace that the library is lent, and need not write
                yield Kernel(trips, sum(sizes))

    return list(walk("ENTRY", 1))


def _field(pattern: str, instruction: str) -> str:
    if not (found := re.search(pattern, instruction)):
        raise ValueError(f"No {pattern} in {instruction[:200]}")
    return found[1]


def _bytes(bits: str, dimensions: str) -> int:
    return int(bits or 8) * math.prod(map(int, re.findall(r"\d+", dimensions))) // 8
