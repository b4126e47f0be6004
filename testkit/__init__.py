"""What the tests and the benchmarks share: reference data, modelled engines and real servers."""
