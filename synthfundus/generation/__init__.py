"""Planning, sampling, filtering and writing a synthetic set.

`generate` runs a `job.GenerationJob`: `planning` assigns each row a severity, `rejection_sampling`
calls `model.generator.ImageGenerator` until the filters accept an image for it, `writer` stores the
shards, and `finalization` the card and the manifest. `filter` runs a `filter_job.FilterJob`.
"""
