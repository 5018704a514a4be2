"""Doing something at each bytecode of a call, as a signal handler could."""

import contextlib
import os
import sys

import shmcache

_PACKAGE = os.path.dirname(shmcache.__file__)
# These only read /proc and compute, so an interrupt in one is like an interrupt at its call.
_READ_ONLY = (f"{_PACKAGE}/_util/", f"{_PACKAGE}/_pool/limits.py")


@contextlib.contextmanager
def _tracing(on_bytecode):
    def trace_frame(frame, event, argument):
        if event == "opcode":
            on_bytecode((frame.f_code, frame.f_lasti))
        return trace_frame

    def trace_call(frame, event, argument):
        file = frame.f_code.co_filename
        if file.startswith(_PACKAGE) and not file.startswith(_READ_ONLY):
            frame.f_trace, frame.f_trace_opcodes = trace_frame, True
            return trace_frame
        return None

    # Python 3.12 reports bytecodes only if some frame asked for them before tracing began.
    sys._getframe().f_trace_opcodes = True
    before = sys.gettrace()
    sys.settrace(trace_call)
    try:
        yield
    finally:
        sys.settrace(before)


def bytecodes_of(call):
    """Return each of the package's bytecodes that the call runs, once."""
    seen = {}
    with _tracing(seen.setdefault):
        call()
    return list(seen)


def run_with_handler(call, bytecode, handler):
    """Make the call, and run the handler when it first reaches the bytecode."""
    waiting = [bytecode]

    def on_bytecode(reached):
        if reached in waiting:
            waiting.clear()
            handler()

    def generator():
        with _tracing(on_bytecode):
            yield call()

    # An exception at the edge of an `except` block, where no real signal arrives, leaves the
    # interpreter handling the old one for ever. A generator has its own record of that.
    list(generator())


def describe(bytecode):
    code, offset = bytecode
    line = next(line for start, end, line in code.co_lines() if start <= offset < end)
    return f"{code.co_filename}:{line}, in {code.co_name} at offset {offset}"
