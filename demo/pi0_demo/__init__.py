"""`pi0-demo`: a simulated task, and a small π0 that does it. See docs/demo.md."""
