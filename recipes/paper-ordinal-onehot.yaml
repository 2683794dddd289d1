# The ordinal paper with one-hot grades, and no structure.
extends: paper-ordinal
name: paper-ordinal-onehot
denoiser: {grade: one_hot, structure: false}
