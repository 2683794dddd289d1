# `cpu` shrunk to seconds, with no download. It shows that the pipeline runs; its images are noise.
extends: cpu
name: smoke
shrink: true
