"""The memory of a real Jupyter kernel, after each of ten short pretraining runs."""

import argparse
import tempfile

import nbclient
import nbformat

from benchmarks import common
from bertpre.config import PRESETS


def main() -> None:
    add = (parser := argparse.ArgumentParser(description=__doc__)).add_argument
    add("--input_file", default="data_in/sample")
    add("--preset", choices=PRESETS, default="toy")
    add("--runs", type=int, default=10)
    settings = vars(parser.parse_args())
    runs = range(1, settings.pop("runs") + 1)
    with tempfile.TemporaryDirectory() as scratch:
        sources = ["import bertpre\nfrom benchmarks.common import memory_field"]
        for run in runs:
            config = f"bertpre.Config(**{settings}, num_train_steps=3, train_batch_size=2)"
            sources.append(f"bertpre.pretrain({config}, {f'{scratch}/{run}'!r});")
            sources.append("print(memory_field('self', 'RssAnon'))")
        notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, sources)))
        nbclient.NotebookClient(notebook).execute()
    sizes = [f"{int(cell.outputs[0].text) / 1e6:,.0f} MB" for cell in notebook.cells[2::2]]
    common.print_table(["runs", "memory, without mapped files"], zip(runs, sizes, strict=True))


if __name__ == "__main__":
    main()
