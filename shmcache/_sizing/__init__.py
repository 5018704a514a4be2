"""Working out how large a pool should be, from a model's config or from a trace."""
