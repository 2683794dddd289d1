"""Feature extractor names, in a module without torch so that `--help` can print them."""

INCEPTION = "inception_v3.tv_in1k"
# A small network with seeded random weights. It needs no download and mostly measures texture.
UNTRAINED = "untrained"
