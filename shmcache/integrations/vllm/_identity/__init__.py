"""Decides which engines and requests may share KV.

Only a worker knows what it has loaded, so the scheduler asks in each step and the workers report.
"""
