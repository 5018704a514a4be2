"""The remote tier: records in Valkey or Redis, shared between nodes."""
