"""Loads shmcache from the bundle. This file is the bundle's `shmcache/__init__.py`.

PYTHONPATH comes ahead of the engine's own packages, so shmcache's dependencies cannot lie in it:
they would replace the engine's versions. They go to the end of the search path instead.
"""

import sys
from importlib.machinery import PathFinder
from importlib.util import module_from_spec
from pathlib import Path


def _load() -> None:
    bundle = Path(__file__).parents[1]
    python = f"python{sys.version_info.major}.{sys.version_info.minor}"
    dependencies = bundle / f"for-{python}"
    if not dependencies.is_dir():
        raise ImportError(f"{bundle} has nothing for {python}. Install shmcache's wheel instead.")
    sys.path.append(str(dependencies))
    spec = PathFinder.find_spec(__name__, [str(bundle / "the-package")])
    assert spec is not None and spec.loader is not None
    package = sys.modules[__name__] = module_from_spec(spec)
    spec.loader.exec_module(package)


_load()
