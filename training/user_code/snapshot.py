"""A snapshot of the user's modules, found by static analysis of their imports.

Nothing is executed, so `fournee status` stays fast when a reward loads a model.
"""

import ast
import os
import sys
import sysconfig
import warnings
from collections.abc import Iterator
from importlib.machinery import ModuleSpec
from importlib.util import decode_source, resolve_name
from pathlib import Path
from typing import Self

from ..disk.digests import digest_of
from ..disk.stored import Record
from ..errors import UserError

_OWN_PACKAGE = __name__.partition(".")[0]
LIBRARIES = (_OWN_PACKAGE, "torch", "transformers", "peft", "datasets", "accelerate")
"""Never the user's own, though they are often installed from a checkout."""
_IMPORT_CALLS = ("import_module", "__import__")
_FILE_CALLS = ("spec_from_file_location", "run_path", "SourceFileLoader")
_PATH_CALLS = ("sys.path.append", "sys.path.insert", "sys.path.extend", "site.addsitedir")


class Module(Record):
    name: str
    path: Path
    source: str


class Snapshot(Record):
    """A named file or module, and every local module that it imports, directly or not."""

    modules: tuple[Module, ...] = ()

    @classmethod
    def take(cls, source: str, root: Path) -> Self:
        """Snapshot `file.py` or `module`, relative to `root`. Loading reports what is missing."""
        tracer = _Tracer(root)
        if source.endswith(".py"):
            tracer.add_script((root / source).resolve())
        else:
            tracer.add_named(source)
        return cls(modules=tuple(tracer.modules.values()))

    @property
    def digest(self) -> str:
        """Independent of where the files are."""
        return digest_of(sorted((module.name, module.source) for module in self.modules))


def is_installed(path: Path) -> bool:
    """Whether it belongs to Python or to a library. An editable install is the user's own."""
    homes = (Path(sysconfig.get_path(part)).resolve() for part in ("stdlib", "scripts"))
    in_library = not {"site-packages", "dist-packages"}.isdisjoint(path.parts)
    return in_library or any(map(path.is_relative_to, homes))


def spec_on_disk(name: str, path: object = None) -> ModuleSpec | None:
    """What Python would find with no snapshot, whatever it has imported already."""
    others = (one for one in sys.meta_path if not type(one).__module__.startswith(_OWN_PACKAGE))
    specs = (finder.find_spec(name, path) for finder in others)  # pyright: ignore[reportArgumentType]
    return next(filter(None, specs), None)


class _Tracer:
    def __init__(self, root: Path) -> None:
        self.modules: dict[Path, Module] = {}
        self._root, self._folders = root, [root]
        self._named_package = ""

    def add_script(self, path: Path) -> None:
        self._folders.append(path.parent)
        self._add(path.stem, path)

    def add_named(self, module: str) -> None:
        """Its package counts even if it is installed, as it decides the result."""
        self._named_package = module.partition(".")[0]
        self._import(module)

    def _import(self, dotted: str) -> None:
        """A last part of * stands for every module of the package."""
        top, *parts = dotted.split(".")
        if top == _OWN_PACKAGE or not top.isidentifier():
            return
        for path_stem in self._candidate_paths(top):
            for depth in range(len(parts) + 1):
                *packages, last = top, *parts[:depth]
                here = path_stem.joinpath(*parts[:depth])
                if last == "*":
                    for file in sorted(here.parent.glob("[!_.]*.py")):
                        self._add(".".join([*packages, file.stem]), file)
                elif file := _file_of(here):
                    self._add(".".join([*packages, last]), file)

    def _candidate_paths(self, top: str) -> list[Path]:
        """Where a top-level module may be, without `.py`. A bare folder may be a namespace."""
        near = [folder / top for folder in self._folders]
        if top in LIBRARIES or any(map(_file_of, near)) or not (spec := spec_on_disk(top)):
            return near
        found = [Path(folder) for folder in spec.submodule_search_locations or ()]
        if not found and spec.origin and spec.origin.endswith(".py"):
            found = [Path(spec.origin).with_suffix("")]
        counts = top == self._named_package and top not in sys.stdlib_module_names
        return near + [
            path_stem for path_stem in found if counts or not is_installed(path_stem.resolve())
        ]

    def _add(self, name: str, path: Path) -> None:
        if (path := path.resolve()) in self.modules or not path.is_file():
            return
        try:
            source = decode_source(path.read_bytes())
        except (OSError, SyntaxError, ValueError) as error:
            raise UserError(f"{path} cannot be read as Python code: {error}.") from None
        self.modules[path] = Module(name=name, path=path, source=source)
        try:
            with warnings.catch_warnings(action="ignore"):
                tree = ast.parse(source)
        except (SyntaxError, ValueError):  # loading it says where
            return
        calls = [node for node in ast.walk(tree) if isinstance(node, ast.Call)]
        if extensions := [call for call in calls if ast.unparse(call.func) in _PATH_CALLS]:
            named = ["/".join(_string_literals(call)) for call in extensions] + list(
                _string_literals(tree)
            )
            self._folders += [
                p for p in self._existing_paths(path, named) if p not in self._folders
            ]
        package = name if path.name == "__init__.py" else name.rpartition(".")[0]
        for imported in _imports(tree):
            if imported.startswith(".") and not package:
                continue
            try:
                self._import(resolve_name(imported, package))
            except ImportError:  # it reaches above its package, which loading reports
                continue
        for call in (call for call in calls if _called(call) in _FILE_CALLS):
            for file in self._existing_paths(
                path, [t for t in _string_literals(call) if t.endswith(".py")]
            ):
                self._add(file.stem, file)

    def _existing_paths(self, file: Path, names: list[str]) -> list[Path]:
        """The paths that `names` may mean, from the workspace or the folders above `file`."""
        paths = (base / name for name in names for base in (self._root, *file.parents[:3]))
        # Unlike Path's, this test takes any text, however long or odd.
        return list({path.resolve(): None for path in paths if os.path.exists(path)})  # noqa: PTH110


def _file_of(path_stem: Path) -> Path | None:
    files = (path_stem / "__init__.py", path_stem.with_name(f"{path_stem.name}.py"))
    return next(filter(os.path.isfile, files), None)


def _imports(tree: ast.AST) -> Iterator[str]:
    """Every name that may be a module, also inside functions. Relative ones start with dots."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            start = "." * node.level + (f"{node.module}." if node.module else "")
            yield from (start + alias.name for alias in node.names)
        elif isinstance(node, ast.Call) and node.args and _called(node) in _IMPORT_CALLS:
            first = next(_string_literals(node.args[0]), "")
            if isinstance(node.args[0], ast.Constant):
                yield first
            elif first.endswith("."):  # as in f"graders.{name}"
                yield f"{first}*"


def _called(call: ast.Call) -> str:
    return getattr(call.func, "attr", None) or getattr(call.func, "id", "")


def _string_literals(node: ast.AST) -> Iterator[str]:
    """In source order."""
    if isinstance(node, ast.Constant) and isinstance(node.value, str):
        yield node.value
    for child in ast.iter_child_nodes(node):
        yield from _string_literals(child)
