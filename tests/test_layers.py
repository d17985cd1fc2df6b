import ast

from tests.helpers import ROOT

ORDER = """errors storage run_folder progress config corpus vocab dataset model training export
finetune report inference pipeline api cli __main__ __init__""".split()  # noqa: SIM905


def test_each_package_imports_only_from_those_above_it():
    for path in (ROOT / "bertpre").rglob("*.py"):
        own = path.relative_to(ROOT / "bertpre").parts[0].removesuffix(".py")
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("bertpre"):
                for name in node.names:
                    used = f"{node.module}.{name.name}".split(".")[1]
                    assert used in ("__version__", *ORDER[: ORDER.index(own) + 1]), (path, used)
