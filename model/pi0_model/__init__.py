"""π0 and π0.5: the network, checkpoint readers, transforms and the inference engine."""
