"""The Python objects that are written in C, in src_c/python. extension.pyi describes them.

Their module is in the same shared library as the cffi binding, so that a process has one copy of
the pool's state, such as its copy threads. An ordinary import finds only one module in a file.
"""

from importlib.machinery import ExtensionFileLoader, ModuleSpec
from importlib.util import module_from_spec

from shmcache._pool.native import LIBRARY_PATH

_NAME = "shmcache._objects"
_loader = ExtensionFileLoader(_NAME, LIBRARY_PATH)
_module = module_from_spec(ModuleSpec(_NAME, _loader, origin=LIBRARY_PATH))

ClientBase = _module.ClientBase
PinBase = _module.PinBase
ReservationBase = _module.ReservationBase
configure = _module.configure
make_shortcut = _module.make_shortcut
pack_short_keys = _module.pack_short_keys
