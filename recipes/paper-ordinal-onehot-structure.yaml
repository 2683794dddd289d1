# The ordinal paper with one-hot grades, and with structure.
extends: paper-ordinal
name: paper-ordinal-onehot-structure
denoiser: {grade: one_hot, structure: true}
