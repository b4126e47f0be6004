"""SigLIP, Gemma and the flow-matching action expert, in plain PyTorch."""
