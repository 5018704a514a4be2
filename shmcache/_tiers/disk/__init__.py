"""The disk tier: one file for each record, in a folder of fixed size."""
