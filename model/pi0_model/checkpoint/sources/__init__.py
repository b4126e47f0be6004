"""From the name of a checkpoint or tokenizer to files on this machine."""
