"""A hash of the source that a kernel is traced from. A tuned config is stale once it changes.

The hash starts from the kernel's own modules, and follows each name that they use to its definition
in the library. So it leaves out the other kernels, the search and the cost models. It also leaves
out what cannot change the compiled code: comments, docstrings, layout, the order of definitions,
type annotations, error messages, and methods that none of this code names.
"""

import ast
import collections
import dataclasses
import functools
import hashlib
import pathlib
from collections.abc import Iterator

ROOT = pathlib.Path(__file__).parent

type Name = tuple[str, str]  # A module, and a name at its top level.


@dataclasses.dataclass(frozen=True)
class _Code:
    """One statement at the top level of a module, or one method of a class there."""

    text: str
    names: frozenset[Name]  # The global names that it may use.
    attributes: frozenset[str]  # The attributes that it may use, of any object.
    method: str | None = None


@functools.cache
def code_hash(*modules: str, root: pathlib.Path = ROOT) -> str:
    text = "\0".join(source_of(*modules, root=root))
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def source_of(*modules: str, root: pathlib.Path = ROOT) -> list[str]:
    """Returns the definitions in `modules`, and those that they use from the package in `root`."""
    names: set[Name] = set()
    for module in modules:
        if not (own := _names_in(module, root)):
            raise ValueError(f"{module} is not a module with code in {root}")
        names |= own
    attributes: set[str] = set()
    reached: set[_Code] = set()
    while new := {code for code in _used(names, attributes, root) if code not in reached}:
        reached |= new
        for code in new:
            names |= code.names
            attributes |= code.attributes
    return sorted(code.text for code in reached)


def _names_in(module: str, root: pathlib.Path) -> set[Name]:
    return {(module, name) for name in _definitions(module, root)}


def _used(names: set[Name], attributes: set[str], root: pathlib.Path) -> Iterator[_Code]:
    for module, name in names:
        for code in _definitions(module, root).get(name, ()):
            if code.method is None or code.method.startswith("__") or code.method in attributes:
                yield code


@functools.cache
def _definitions(module: str, root: pathlib.Path) -> dict[str, list[_Code]]:
    """Returns the code of each name that a module defines. One outside the package has none."""
    stem = root.parent.joinpath(*module.split("."))
    paths = [path for path in (stem.with_suffix(".py"), stem / "__init__.py") if path.is_file()]
    if not paths or not stem.is_relative_to(root):
        return {}
    tree = ast.parse(paths[0].read_bytes())
    imported = {
        alias.asname or alias.name: (node.module, alias.name)
        for node in ast.walk(tree)
        if isinstance(node, ast.ImportFrom) and node.module
        for alias in node.names
    }

    def code_of(node: ast.stmt, owner: str = "", method: str | None = None) -> _Code:
        names, attributes = set[Name](), set[str]()
        parts = list(ast.walk(_WithoutMessages().visit(node)))
        before_a_dot = {part.value for part in parts if isinstance(part, ast.Attribute)}
        for part in parts:
            if isinstance(part, ast.Name):
                names.add(name := imported.get(part.id, (module, part.id)))
                if part.id in imported and part not in before_a_dot:  # It may be a whole module.
                    names |= _names_in(".".join(name), root)
            elif isinstance(part, ast.Attribute):
                attributes.add(part.attr)
                if isinstance(part.value, ast.Name) and part.value.id in imported:
                    names.add((".".join(imported[part.value.id]), part.attr))
            elif isinstance(part, ast.Constant) and isinstance(part.value, str):
                attributes.add(part.value)  # It may be for `getattr`.
        # The names in annotations were followed above, since an argument's class is used too.
        text = ast.unparse(_WithoutAnnotations().visit(node))
        used = {part.id for part in ast.walk(node) if isinstance(part, ast.Name)}
        origins = (".".join(imported[name]) for name in used & set(imported))
        foreign = sorted(origin for origin in origins if not origin.startswith(root.name))
        return _Code(f"{owner} {foreign}\n{text}", frozenset(names), frozenset(attributes), method)

    definitions: dict[str, list[_Code]] = collections.defaultdict(list)
    for node in tree.body:
        if isinstance(node, ast.ClassDef):
            methods = [part for part in node.body if isinstance(part, ast.FunctionDef)]
            node.body = [part for part in node.body if part not in methods]
            definitions[node.name].append(code_of(node))
            definitions[node.name] += [code_of(x, node.name, x.name) for x in methods]
        elif isinstance(node, ast.FunctionDef):
            definitions[node.name].append(code_of(node))
        else:
            for name in _changed_by(node) - set(imported):
                definitions[name].append(code_of(node))
    return dict(definitions)


def _changed_by(statement: ast.stmt) -> set[str]:
    """Returns the names that a statement may set or change, as `x = 1` and `x.append(1)` do."""
    if isinstance(statement, ast.Assign):
        targets = statement.targets
    elif isinstance(statement, ast.AnnAssign | ast.AugAssign):
        targets = [statement.target]
    elif isinstance(statement, ast.TypeAlias):
        targets = []
    else:
        targets = [part for part in ast.walk(statement) if isinstance(part, ast.expr)]
    return {x.id for target in targets for x in ast.walk(target) if isinstance(x, ast.Name)}


class _WithoutMessages(ast.NodeTransformer):
    def visit_Raise(self, node: ast.Raise) -> ast.AST:
        return ast.Raise()

    def visit_Assert(self, node: ast.Assert) -> None:
        return None

    def visit_Expr(self, node: ast.Expr) -> ast.AST | None:
        is_docstring = isinstance(node.value, ast.Constant)
        return None if is_docstring else self.generic_visit(node)


class _WithoutAnnotations(ast.NodeTransformer):
    def visit_arg(self, node: ast.arg) -> ast.AST:
        return ast.arg(node.arg)

    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.AST:
        node.returns = None
        return self.generic_visit(node)

    def visit_AnnAssign(self, node: ast.AnnAssign) -> ast.AST:
        node.annotation = ast.Constant(None)
        return node
