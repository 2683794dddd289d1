# The ordinal paper with learned margins, and no structure.
extends: paper-ordinal
name: paper-ordinal-learned
denoiser: {grade: learned, structure: false}
