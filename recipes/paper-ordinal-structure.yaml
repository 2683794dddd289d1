# The ordinal paper with equidistant margins, and with structure.
extends: paper-ordinal
name: paper-ordinal-structure
denoiser: {grade: equidistant, structure: true}
