"""The share of a run's time that its report takes. Takes the flags of `bertpre pretrain`."""

import importlib
import sys
import time
from typing import Any

from benchmarks import common
from bertpre.cli import main, process


def measure() -> None:
    started = time.perf_counter()
    process.load_tensorflow(verbose=False)
    process.draw_to_files()
    before = time.perf_counter()
    for library in ("matplotlib.figure", "jinja2"):
        importlib.import_module(library)
    importing, writes = time.perf_counter() - before, []
    from bertpre.report import _Reporter

    write = _Reporter.write

    def timed_write(*arguments: Any) -> None:
        before = time.perf_counter()
        write(*arguments)
        writes.append(time.perf_counter() - before)

    _Reporter.write = timed_write
    if code := main.main(["pretrain", *sys.argv[1:]]):
        sys.exit(code)
    whole, report = time.perf_counter() - started, importing + sum(writes)
    print(
        f"\n{common.machine()}: {len(writes)} pages in {sum(writes):.1f} s, and {importing:.1f} s "
        f"of imports: {report / whole:.1%} of {whole:.0f} s."
    )


if __name__ == "__main__":
    measure()
