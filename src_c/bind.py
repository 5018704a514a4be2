"""Write the C source of the cffi binding. usage: bind.py OUTPUT.c"""

import re
import sys
from pathlib import Path

import cffi

HEADERS = ["shmcache.h", "api/chunks.h", "memory.h", "tier/tier.h", "replay/replay.h"]

# cffi lets go of the GIL round every call. These never wait, and take less time than that does.
# Worse, beside a busy thread the caller would wait up to 5 ms to get the GIL back.
BRIEF = ["shmc_contains", "shmc_lookup", "shmc_pin", "shmc_renew", "shmc_release", "shmc_usable"]

builder = cffi.FFI()
for header in HEADERS:
    text = (Path(__file__).parent / header).read_text()
    builder.cdef(re.sub(r"^#.*$", "", text, flags=re.MULTILINE))
builder.set_source("shmcache._native", "".join(f'#include "{name}"\n' for name in HEADERS))
builder.emit_c_code(sys.argv[1])

output = Path(sys.argv[1])
source = output.read_text()
for name in BRIEF:
    call = rf"({{ result = {name}\(.*)"
    wrapped = rf"Py_BEGIN_ALLOW_THREADS\s+.*errno.*\s+{call}\s+.*errno.*\s+Py_END_ALLOW_THREADS"
    source = re.sub(wrapped, r"\1", source)
output.write_text(source)
