"""Image transforms and measurements on tensors. No I/O."""
