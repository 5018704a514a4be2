"""The pool as Python sees it. This is the only package that calls the C library."""
