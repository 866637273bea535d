import ast
import graphlib
import subprocess
import sys
from pathlib import Path

import ssnet_torch

PACKAGE = Path(ssnet_torch.__file__).parent
ORDER = ["runtime", "kernels", "functional", "nn", "data", "models", "evaluation", "training", "plots", "retrieval"]
LEVEL = {part: level for level, part in enumerate([*ORDER, "estimators", "cli", "__main__"])}


def imported_names(path):
    """Every dotted name that a file imports, inside functions too."""
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_imports_run_one_way():
    upward = []
    for path in set(PACKAGE.rglob("*.py")) - {PACKAGE / "__init__.py"}:
        own = LEVEL[path.relative_to(PACKAGE).with_suffix("").parts[0]]
        for name in imported_names(path):
            package, part = [*name.split("."), ""][:2]
            # A top-level name may stand for anything, so only the commands use those.
            if package == "ssnet_torch" and LEVEL.get(part, LEVEL["cli"]) > own:
                upward.append(f"{path.relative_to(PACKAGE)} imports {name}")
    assert not upward


def test_no_files_import_each_other():
    files = {".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts): path for path in PACKAGE.rglob("*.py")}
    imports = {own: {name.rpartition(".")[0] for name in imported_names(path)} for own, path in files.items()}
    assert set(files) <= set(graphlib.TopologicalSorter(imports).static_order())


def test_layers_load_no_heavy_library():
    script = "import sys, ssnet_torch.functional, ssnet_torch.nn; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()
    assert "ssnet_torch.nn.regions.ssnet" in loaded
    assert not {"pytorch_lightning", "timm", "sklearn", "matplotlib", "numba", "kornia"} & set(loaded)
