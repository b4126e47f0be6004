"""The Triton programs. There are no atomics: the same input gives the same bits."""
