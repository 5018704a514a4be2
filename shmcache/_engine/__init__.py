"""The interface that integrations use, beyond the public one.

It is a set of functions that take a `Cache`. An integration imports them from this package's
modules, and touches no private member of a `Cache`.
"""
