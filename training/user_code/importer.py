"""Makes `import` read the user's modules from a snapshot, whatever the disk holds by then.

Each module keeps its real `__file__`, so it finds the data that lies beside it.
"""

import inspect
import linecache
import sys
import time
from collections.abc import Iterable, Sequence
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from importlib.util import spec_from_file_location
from pathlib import Path
from types import ModuleType

from ..errors import UserError
from .snapshot import LIBRARIES, Module, is_installed, spec_on_disk


class SnapshotLoader(Loader):
    def __init__(self, module: Module) -> None:
        self.module = module

    def exec_module(self, module: ModuleType) -> None:
        file, source = str(self.module.path), self.module.source
        linecache.cache[file] = (len(source), None, source.splitlines(keepends=True), file)
        exec(compile(source, file, "exec"), vars(module))


class SnapshotFinder(MetaPathFinder):
    def __init__(self) -> None:
        self._modules: dict[Path, Module] = {}
        self._sealed: dict[str, float] = {}  # file -> when it was first served

    def serve(self, modules: Sequence[Module], sealed: bool) -> None:
        """If it is `sealed`, the code may import no local module that the snapshot lacks.

        That does not bind a package from elsewhere, which the user may be unable to change.
        """
        if self not in sys.meta_path:
            sys.meta_path.insert(0, self)
        if any(_loaded_as(module.name) not in (None, module) for module in modules):
            _unload(modules)
        for module in modules:
            self._modules.pop(module.path, None)  # of two with one name, the later is meant
            self._modules[module.path] = module
            if sealed and any(
                map(module.path.is_relative_to, (Path.cwd(), modules[0].path.parent))
            ):
                self._sealed.setdefault(str(module.path), time.time())

    def clear(self) -> None:
        _unload(self._modules.values())
        self._modules.clear()
        self._sealed.clear()

    def find_spec(
        self, fullname: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        same_name = [module for module in self._modules.values() if module.name == fullname]
        importer = _importing_file()
        if not same_name and importer not in self._sealed:
            return None
        spec = spec_on_disk(fullname, path)
        file = Path(spec.origin).resolve() if spec and spec.origin and spec.has_location else None
        module = self._modules.get(file) if file else None
        if not module:
            if spec and spec.origin and (not file or file.suffix != ".py" or is_installed(file)):
                return spec
            if not same_name:
                self._refuse_unknown(fullname, file, importer)
                return spec
            module = same_name[-1]  # its file was deleted or moved
        folders = [str(module.path.parent)] if module.path.name == "__init__.py" else None
        return spec_from_file_location(
            fullname, module.path, loader=SnapshotLoader(module), submodule_search_locations=folders
        )

    def _refuse_unknown(self, name: str, file: Path | None, importer: str) -> None:
        """Refuse an import that the snapshot lacks, unless the code has just written that file."""
        is_library = name.partition(".")[0] in LIBRARIES
        if file and not is_library and file.stat().st_mtime < self._sealed[importer] - 1:
            depth = name.count(".") + (file.stem == "__init__")
            script, folder = Path(importer).name, file.parents[depth]
            raise UserError(
                f"{script} imports {file} in a way that cannot be seen in its source, so an edit "
                f"of that file would go unnoticed. Add `import {name}` to {script}. If it is there "
                f"already, add {folder} to PYTHONPATH."
            )


def _loaded_as(name: str) -> Module | None:
    loader = getattr(sys.modules.get(name), "__loader__", None)
    return loader.module if isinstance(loader, SnapshotLoader) else None


def _unload(modules: Iterable[Module]) -> None:
    """Unload all of them, since an unchanged module may hold names from a changed one."""
    for module in modules:
        if _loaded_as(module.name):
            del sys.modules[module.name]
            package, _, attribute = module.name.rpartition(".")
            if package in sys.modules:
                vars(sys.modules[package]).pop(attribute, None)


def _importing_file() -> str:
    frame = inspect.currentframe()
    while frame and frame.f_globals.get("__name__", "").startswith(
        (__name__, "importlib", "_froz")
    ):
        frame = frame.f_back
    return frame.f_code.co_filename if frame else ""
