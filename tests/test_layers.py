"""The rules of docs/architecture.md that can be read off the source."""

import ast
import collections

from tests.helpers import ROOT

ORDER = """errors storage progress migrate models config read vocab dataset run pretrained runner
adapt train tasks report predict export plan stage pretraining finetuning cli api __main__
__init__""".split()  # noqa: SIM905
TREES = {x: ast.parse(x.read_text("utf-8")) for x in sorted((ROOT / "bertpre").rglob("*.py"))}


def imported(path):
    """The full names that a file imports, in any of Python's ways."""
    package = path.relative_to(ROOT).parent.parts
    for node in ast.walk(TREES[path]):
        if isinstance(node, ast.Import):
            yield from (name.name for name in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = package[: len(package) + 1 - node.level] if node.level else ()
            module = ".".join([*base, *filter(None, [node.module])])
            yield from (f"{module}.{name.name}" for name in node.names)


def test_each_part_imports_only_from_those_above_it():
    for path in TREES:
        own = path.relative_to(ROOT / "bertpre").parts[0].removesuffix(".py")
        used = {name.split(".")[1] for name in imported(path) if name.startswith("bertpre.")}
        assert used <= {"__version__", *ORDER[: ORDER.index(own) + 1]}, path


def test_no_two_classes_have_one_name():
    classes = (x for tree in TREES.values() for x in tree.body if isinstance(x, ast.ClassDef))
    counts = collections.Counter(x.name.lstrip("_") for x in classes)
    assert [name for name, count in counts.items() if count > 1] == []


def test_one_module_alone_uses_tensorflows_private_api():
    private = ("tensorflow.python", "tensorflow.compiler", "tensorflow.core")
    users = {x.name for x in TREES if any(name.startswith(private) for name in imported(x))}
    users |= {x.name for x in TREES if "__internal__" in x.read_text("utf-8")}
    assert users == {"tensorflow_private.py"}
