"""Write the C source of the cffi binding. usage: bind.py OUTPUT.c"""

import re
import sys
from pathlib import Path

import cffi

HEADERS = [
    "shmcache.h",
    "api/chunks.h",
    "api/tenants.h",
    "api/transcripts.h",
    "memory.h",
    "tier/tier.h",
    "tier/disk_index.h",
    "copy/copy.h",
    "move/move.h",
    "python/ownership.h",
    "replay/replay.h",
]

# cffi releases the GIL around every call, and beside a busy thread the caller then waits up to
# 5 ms to get it back. These functions are quick and never wait, so they keep it.
KEEP_THE_GIL = ["shmc_epoch", "shmc_lookup", "shmc_usable"]
KEEP_THE_GIL += [f"shmc_disk_{name}" for name in ("get", "is_leaf", "remove", "set_used", "victim")]
KEEP_THE_GIL += [f"shmc_tier_{name}" for name in ("add", "find", "is_current", "is_open", "pin")]
KEEP_THE_GIL += ["shmc_disk_add"]

builder = cffi.FFI()
for header in HEADERS:
    text = (Path(__file__).parent / header).read_text()
    builder.cdef(re.sub(r"^#.*$", "", text, flags=re.MULTILINE))
builder.set_source("shmcache._native", "".join(f'#include "{name}"\n' for name in HEADERS))
builder.emit_c_code(sys.argv[1])

output = Path(sys.argv[1])
source = output.read_text()
for name in KEEP_THE_GIL:
    call = rf"({{ (?:result = )?{name}\(.*)"
    wrapped = rf"Py_BEGIN_ALLOW_THREADS\s+.*errno.*\s+{call}\s+.*errno.*\s+Py_END_ALLOW_THREADS"
    source = re.sub(wrapped, r"\1", source)
output.write_text(source)
