collect_ignore = ["engines"]  # They need vLLM, and run when named, as `make test-docs` does.
