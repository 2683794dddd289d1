# The ordinal paper with learned margins, and with structure.
extends: paper-ordinal
name: paper-ordinal-learned-structure
denoiser: {grade: learned, structure: true}
