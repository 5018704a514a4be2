"""The benchmarks, in one folder for each part of the package. `make help` lists them."""
