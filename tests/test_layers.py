import ast

from tests.helpers import ROOT

ORDER = """errors storage progress config corpus vocab dataset run pretrained model training tasks
export report inference pipeline api cli __main__ __init__""".split()  # noqa: SIM905


def imported(path):
    """The full names that a file imports, in any of Python's ways."""
    package = path.relative_to(ROOT).parent.parts
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.Import):
            yield from (name.name for name in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = package[: len(package) + 1 - node.level] if node.level else ()
            module = ".".join([*base, *filter(None, [node.module])])
            yield from (f"{module}.{name.name}" for name in node.names)


def test_each_package_imports_only_from_those_above_it():
    for path in (ROOT / "bertpre").rglob("*.py"):
        own = path.relative_to(ROOT / "bertpre").parts[0].removesuffix(".py")
        used = {name.split(".")[1] for name in imported(path) if name.startswith("bertpre.")}
        assert used <= {"__version__", *ORDER[: ORDER.index(own) + 1]}, path
