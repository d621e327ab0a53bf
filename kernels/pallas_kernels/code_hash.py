"""A hash of a kernel's code, which tells whether a tuned config was found for it."""

import ast
import functools
import hashlib
import pathlib

ROOT = pathlib.Path(__file__).parents[1]


@functools.cache
def source_hash(folder: pathlib.Path, root: pathlib.Path = ROOT) -> str:
    """Covers the folder, its subfolders, and all that they import from `root`, but for tuning/."""
    code: dict[pathlib.Path, str] = {}
    waiting = set(folder.rglob("*.py"))
    while waiting:
        path = waiting.pop()
        code[path], imported = _read(path)
        stems = (root.parent.joinpath(*name.split(".")) for name in imported)
        found = (p for stem in stems for p in (stem.with_suffix(".py"), stem / "__init__.py"))
        waiting |= {p for p in found if p.is_file() and p.parent != root / "tuning"} - set(code)
    return hashlib.sha256("\0".join(sorted(code.values())).encode()).hexdigest()[:16]


@functools.cache
def _read(path: pathlib.Path) -> tuple[str, list[str]]:
    """A file's code without comments, docstrings or layout, and the modules that it may import."""
    tree, imported = ast.parse(path.read_bytes()), []
    for node in ast.walk(tree):
        if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef):
            node.body = node.body[bool(ast.get_docstring(node)) :]
        elif isinstance(node, ast.ImportFrom) and node.module:
            imported += [node.module, *(f"{node.module}.{alias.name}" for alias in node.names)]
    return ast.unparse(tree), imported
