"""On-disk formats: manifests, migrations, the workspace, shards, tensors and cards."""
