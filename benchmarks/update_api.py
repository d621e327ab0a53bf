"""Writes docs/api.md from the public signatures and docstrings: `python benchmarks/update_api.py`.

Signatures are read from the source, because their printed form changes with Python and JAX.
"""

import ast
import dataclasses
import functools
import inspect
import pathlib
import re
import sys
import textwrap
import types
from collections.abc import Iterator, Sequence
from typing import Any, TypeAliasType

import pallas_bench as pb
import pallas_kernels as pk
from pallas_bench import compiled, notebook
from pallas_bench.cli import command_line
from pallas_bench.emulator.context import Emulation
from pallas_bench.errors import Exit, UsageError
from pallas_kernels.files import write_atomically

PAGE = pathlib.Path(__file__).parents[1] / "docs" / "api.md"
WIDTH = 88  # A longer signature gets a line for each parameter.
INTRODUCTION = """\
<!-- Do not edit this page. Edit the docstrings, and run `python benchmarks/update_api.py`. -->
# API reference

Look up any public function or class here. Names that are not on this page are private, and so is
all of `pallas_models`. A class whose name has no prefix is one that a function returns to you.

```py
import pallas_bench as pb
import pallas_kernels as pk
```"""

TOPICS = {
    "Matrix products": "pk.matmul pk.ragged_dot pk.conv2d",
    "Quantised weights": "pk.quantize pk.from_gptq pk.from_awq pk.QuantizedWeights",
    "Attention": "pk.attention pk.packed_attention pk.append_kv_cache",
    "Reductions and norms": (
        "pk.sum pk.max pk.softmax pk.cross_entropy pk.layer_norm pk.rms_norm pk.elementwise"
    ),
    "Fusions": (
        "pk.gated_matmul pk.mlp pk.norm_matmul pk.swiglu_matmul pk.norm_with_skip "
        "pk.LayerNorm pk.RMSNorm"
    ),
    "Flax layers": "pk.dot_general pk.flax_attention pk.promote_dtype",
    "Targets and configs": (
        "pk.target pk.tuning_cache pk.MatmulConfig pk.AttentionConfig pk.ConvConfig pk.RowConfig "
        "pk.ConfigError"
    ),
    "Checking and timing": "pb.bench pb.run Results pb.Case pb.Impl pb.Unsupported",
    "Emulating and compiling": "pb.emulate Emulation pb.Hazard pb.compile Compiled Kernel Launch",
    "Plain JAX references": " ".join(
        ["pk.reference", *(f"pk.reference.{name}" for name in pk.reference.__all__)]
    ),
}
# Users get these classes from public functions. Only their properties and the attributes in their
# docstrings are public.
RETURNED = {
    kind.__name__: kind
    for kind in (notebook.Results, Emulation, compiled.Compiled, compiled.Kernel, compiled.Launch)
}

LISTS = ("Args", "Attributes", "Raises")  # The sections of a docstring that have named entries.
SECTION = re.compile(r"^(Args|Attributes|Raises|Returns|Yields):\n((?:\n? .*\n)+)", re.MULTILINE)
# A docstring may leave arguments out if it says that they "are as in `matmul`", for example.
REFERS_ELSEWHERE = re.compile(r"\b(arguments|options)[^.]* are as in ")

type Definition = ast.FunctionDef | ast.ClassDef


def public_names() -> dict[str, Any]:
    """Returns everything that the page must show, by its heading."""
    modules = {"pk": pk, "pk.reference": pk.reference, "pb": pb}
    return RETURNED | {
        f"{prefix}.{name}": getattr(module, name)
        for prefix, module in modules.items()
        for name in module.__all__
    }


@functools.cache
def _statements(module: types.ModuleType) -> dict[str, Any]:
    """Returns the functions, classes and type aliases in a module's source, by name."""
    body = ast.parse(inspect.getsource(module)).body
    aliases = {node.name.id: node for node in body if isinstance(node, ast.TypeAlias)}
    return aliases | {x.name: x for x in body if isinstance(x, ast.FunctionDef | ast.ClassDef)}


class _Readable(ast.NodeTransformer):
    """Replaces our type aliases and constants by their values, and drops our modules' names."""

    def __init__(self, module: types.ModuleType) -> None:
        self.module = module

    def visit_Name(self, node: ast.Name) -> ast.AST:
        return self._resolve(self.module, node.id) or node

    def visit_Attribute(self, node: ast.Attribute) -> ast.AST:
        owner = vars(self.module).get(ast.unparse(node.value))
        if inspect.ismodule(owner) and owner.__name__.startswith("pallas_"):
            return self._resolve(owner, node.attr) or ast.Name(node.attr)
        return node

    @staticmethod
    def _resolve(module: types.ModuleType, name: str) -> ast.AST | None:
        value = vars(module).get(name)
        if isinstance(value, TypeAliasType) and str(value.__module__).startswith("pallas_"):
            home = sys.modules[str(value.__module__)]
            return ast.Name(_code(_statements(home)[value.__name__].value, home))
        return ast.Constant(value) if isinstance(value, int | float | str) else None


def _code(node: ast.expr, module: types.ModuleType) -> str:
    copy = ast.parse(ast.unparse(node), mode="eval")
    return ast.unparse(_Readable(module).visit(copy)).replace("'", '"')


def _has_decorator(node: Definition, name: str) -> bool:
    return name in map(ast.unparse, node.decorator_list)


@dataclasses.dataclass(frozen=True)
class Entry:
    """A public function or class, or a method or property of such a class."""

    name: str
    node: Definition
    module: types.ModuleType

    @classmethod
    def of(cls, name: str, value: Any) -> "Entry":
        value = inspect.unwrap(value)
        module = sys.modules[value.__module__]
        return cls(name, _statements(module)[value.__name__], module)

    @property
    def docstring(self) -> str:
        return ast.get_docstring(self.node) or ""

    def methods(self) -> list["Entry"]:
        """Returns a class's public methods and properties."""
        body = self.node.body if isinstance(self.node, ast.ClassDef) else []
        return [
            Entry(f"{self.node.name}.{node.name}", node, self.module)
            for node in body
            if isinstance(node, ast.FunctionDef) and not node.name.startswith("_")
            if self.name not in RETURNED or _has_decorator(node, "property")
        ]

    def parameters(self) -> set[str]:
        """Returns the names that a caller can pass."""
        if isinstance(self.node, ast.FunctionDef):
            return {x.arg for x in ast.walk(self.node.args) if isinstance(x, ast.arg)} - {"self"}
        fields = () if self.name in RETURNED else self._annotations()
        return {name for name in fields if not name.startswith("_")}

    def names(self) -> set[str]:
        """Returns the names that the docstring may list: parameters, or a class's attributes."""
        if isinstance(self.node, ast.FunctionDef):
            return self.parameters()
        assigned = re.findall(r"\bself\.(\w+)", ast.unparse(self.node))
        return {*self._annotations(), *assigned, *(method.node.name for method in self.methods())}

    def signature(self) -> str:
        if isinstance(self.node, ast.FunctionDef):
            result = _code(self.node.returns, self.module) if self.node.returns else "Any"
            if _has_decorator(self.node, "property"):
                return f"{self.name}: {result}"
            if _has_decorator(self.node, "contextlib.contextmanager"):
                result = result.replace("Iterator", "ContextManager", 1)
            return _call(self.name, [*self._parameters(self.node.args)], f" -> {result}")
        if self.name not in RETURNED and (fields := [*self._fields()]):
            return _call(self.name, fields)
        bases = ", ".join(_code(base, self.module) for base in self.node.bases)
        return f"class {self.name}({bases})" if bases else f"class {self.name}"

    def _parameters(self, arguments: ast.arguments) -> Iterator[str]:
        positional = [*arguments.posonlyargs, *arguments.args]
        defaults = [None] * (len(positional) - len(arguments.defaults)) + [*arguments.defaults]
        for one, default in zip(positional, defaults, strict=True):
            if one.arg != "self":
                yield self._parameter(one.arg, one.annotation, default)
            if one in arguments.posonlyargs[-1:]:
                yield "/"
        if rest := arguments.vararg:
            yield self._parameter(f"*{rest.arg}", rest.annotation)
        elif arguments.kwonlyargs:
            yield "*"
        for one, default in zip(arguments.kwonlyargs, arguments.kw_defaults, strict=True):
            yield self._parameter(one.arg, one.annotation, default)
        if rest := arguments.kwarg:
            yield self._parameter(f"**{rest.arg}", rest.annotation)

    def _fields(self) -> Iterator[str]:
        """Yields the parameters of a dataclass's constructor, unless its fields are private."""
        kind = getattr(self.module, self.node.name)
        fields = dataclasses.fields(kind) if dataclasses.is_dataclass(kind) else ()
        if any(field.name.startswith("_") for field in fields):
            return
        annotations = self._annotations()
        first_keyword = next((field for field in fields if field.kw_only), None)
        for field in fields:
            if field is first_keyword:
                yield "*"
            value = field.default_factory() if callable(field.default_factory) else field.default
            default = None if value is dataclasses.MISSING else ast.Name(repr(value))
            yield self._parameter(field.name, annotations[field.name], default)

    def _annotations(self) -> dict[str, ast.expr]:
        declared = (node for node in self.node.body if isinstance(node, ast.AnnAssign))
        return {ast.unparse(node.target): node.annotation for node in declared}

    def _parameter(self, name: str, kind: ast.expr | None, default: ast.expr | None = None) -> str:
        if isinstance(kind, ast.Constant) and isinstance(kind.value, str):  # A forward reference.
            kind = ast.parse(kind.value, mode="eval").body
        text = f"{name}: {_code(kind, self.module)}" if kind else name
        return f"{text} = {_code(default, self.module)}" if default else text


def _call(name: str, parameters: Sequence[str], result: str = "") -> str:
    line = f"{name}({', '.join(parameters)}){result}"
    if len(line) <= WIDTH:
        return line
    return "\n".join([f"{name}(", *(f"    {one}," for one in parameters), f"){result}"])


def _items(section: str) -> list[tuple[str, str]]:
    """Splits the body of a section such as Args into its names and their texts."""
    items = re.split(r"\n(?=\S)", textwrap.dedent(section).strip())
    return [(name, " ".join(text.split())) for name, _, text in (x.partition(":") for x in items)]


def _markdown(docstring: str) -> str:
    def section(match: re.Match[str]) -> str:
        title, body = match.groups()
        if title not in LISTS:
            return f"**{title}:** {' '.join(body.split())}\n"
        lines = "".join(f"- `{name}`: {text}\n" for name, text in _items(body))
        return f"**{'Arguments' if title == 'Args' else title}**\n\n{lines}"

    text = SECTION.sub(section, f"{docstring}\n").strip()
    return re.sub(r"\bdocs/(\w+\.md)", r"[\1](\1)", text)


def problems(entry: Entry) -> Iterator[str]:
    """Yields what is wrong with the docstrings of an entry and of its methods."""
    if not entry.docstring:
        yield f"{entry.name} has no docstring"
    for title, body in SECTION.findall(f"{entry.docstring}\n"):
        if title not in ("Args", "Attributes"):
            continue
        listed = {name for names, _ in _items(body) for name in re.findall(r"\w+", names)}
        for name in sorted(listed - entry.names()):
            yield f"{entry.name} lists {name!r} under {title}, but has no such name"
        if not REFERS_ELSEWHERE.search(_one_line(entry.docstring)):
            mentioned = re.findall(r"`(\w+)`", entry.docstring)
            for name in sorted(entry.parameters() - listed - set(mentioned)):
                yield f"{entry.name} does not describe {name!r} under {title}"
    for method in entry.methods():
        yield from problems(method)


def _describe(name: str, value: Any) -> Iterator[str]:
    yield f"### `{name}`"
    if inspect.ismodule(value):
        yield _markdown(inspect.getdoc(value) or "")
        return
    entry = Entry.of(name, value)
    yield f"```py\n{entry.signature()}\n```"  # The tests run a block that is marked `python`.
    yield _markdown(entry.docstring)
    if methods := entry.methods():
        yield "**Methods and properties**"
        texts = ((x.signature().removeprefix(f"{entry.node.name}."), x.docstring) for x in methods)
        yield "\n".join(f"- `{_one_line(code)}`. {_one_line(text)}" for code, text in texts)


def _one_line(text: str) -> str:
    return " ".join(text.split())


def _link(name: str) -> str:
    return f"[`{name.removeprefix('pk.reference.')}`](#{name.replace('.', '').lower()})"


def page() -> str:
    """Returns the page's text, or raises `UsageError` with every fault in the docstrings."""
    public = public_names()
    topics = {topic: names.split() for topic, names in TOPICS.items()}
    listed = {name for names in topics.values() for name in names}
    faults = [f"add {name} to TOPICS" for name in public if name not in listed]
    faults += [f"remove {name} from TOPICS" for name in sorted(listed - set(public))]
    for name, value in public.items():
        if not inspect.ismodule(value):
            faults += problems(Entry.of(name, value))
    if faults:
        raise UsageError(
            "\n  ".join(["fix these, and run python benchmarks/update_api.py:", *faults])
        )
    index = [f"| {topic} | {', '.join(map(_link, names))} |" for topic, names in topics.items()]
    parts = [INTRODUCTION, "\n".join(["| Topic | Names |", "|---|---|", *index])]
    for topic, names in topics.items():
        parts.append(f"## {topic}")
        for name in names:
            parts += _describe(name, public[name])
    return "\n\n".join(parts) + "\n"


def main(arguments: Sequence[str]) -> int:
    if stray := command_line.parse(command_line.define({}), arguments, __doc__):
        raise UsageError(f"unexpected argument {stray[0]!r}")
    write_atomically(PAGE, page())
    print(f"Updated {PAGE}")
    return Exit.OK


if __name__ == "__main__":
    command_line.run(main)
