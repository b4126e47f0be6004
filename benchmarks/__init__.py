"""Speed and memory, at full size. Run each from the repository root; see docs/performance.md."""
