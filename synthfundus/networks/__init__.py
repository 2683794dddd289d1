"""Network architectures and their configs. No I/O."""
