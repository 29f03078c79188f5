import ast
from pathlib import Path

import nbformat

import tinygrad_de as td

NOTEBOOK = Path(__file__).parents[2] / "docs" / "tutorial.ipynb"


def test_the_notebook_is_valid_stores_its_pictures_and_runs(tmp_path, monkeypatch):
    notebook = nbformat.read(NOTEBOOK, as_version=4)
    nbformat.validate(notebook)
    monkeypatch.chdir(tmp_path)
    namespace, shown = {"__name__": "__main__"}, []
    for cell in notebook.cells:
        if cell.cell_type == "code":
            tree = ast.parse(cell.source)
            last = tree.body.pop() if isinstance(tree.body[-1], ast.Expr) else None  # Jupyter shows its value.
            exec(compile(tree, cell.id, "exec"), namespace)
            if last is not None:
                shown.append(eval(compile(ast.Expression(last.value), cell.id, "eval"), namespace))
    pictures = [value._repr_svg_() for value in shown if isinstance(value, td.Drawing)]
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    assert len(pictures) == sum("image/svg+xml" in output.get("data", ()) for output in outputs) == 5
    assert not [output for output in outputs if output.output_type == "error" or output.get("name") == "stderr"]
    assert "wrong derivative rule" in pictures[-1]
