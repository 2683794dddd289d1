"""Train a grader on tar shards: python classifier_webdataset.py HUB_ID_OR_DIRECTORY [EPOCHS]"""

import sys
from pathlib import Path

import timm
import torch
import webdataset
from huggingface_hub import snapshot_download

device = "cuda" if torch.cuda.is_available() else "cpu"
directory = Path(sys.argv[1])
if not directory.is_dir():
    directory = Path(snapshot_download(sys.argv[1], repo_type="dataset"))
shards = [str(path) for path in sorted(directory.rglob("train-*.tar"))]
samples = webdataset.WebDataset(shards, shardshuffle=100).shuffle(1000).decode("torchrgb")
batches = samples.to_tuple("png", "cls").batched(32)
# Tar shards do not record the label scale, which has at most 10 classes.
network = timm.create_model("resnet10t", num_classes=10).to(device)
optimizer = torch.optim.AdamW(network.parameters(), 1e-3)

for epoch in range(int(sys.argv[2]) if sys.argv[2:] else 5):
    for images, grades in batches:
        logits = network(images.to(device))
        loss = torch.nn.functional.cross_entropy(logits, torch.as_tensor(grades).to(device))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    print(f"epoch {epoch}: loss {loss:.4f}")
