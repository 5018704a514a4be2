"""Write the C source of the cffi binding. usage: bind.py OUTPUT.c"""

import re
import sys
from pathlib import Path

import cffi

HEADERS = ["shmcache.h", "memory.h", "tier.h"]

builder = cffi.FFI()
for header in HEADERS:
    text = (Path(__file__).parent / header).read_text()
    builder.cdef(re.sub(r"^#.*$", "", text, flags=re.MULTILINE))
builder.set_source("shmcache._native", "".join(f'#include "{name}"\n' for name in HEADERS))
builder.emit_c_code(sys.argv[1])
