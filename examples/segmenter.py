"""Train a small vessel segmenter on pairs: python segmenter.py HUB_ID_OR_DIRECTORY [EPOCHS]"""

import sys

import torch
from datasets import load_dataset
from torch import nn

device = "cuda" if torch.cuda.is_available() else "cpu"
dataset = load_dataset(sys.argv[1], split="train")
if "png" in dataset.column_names:  # WebDataset shards
    dataset = dataset.rename_columns({"png": "image", "mask.png": "mask"})
dataset = dataset.select_columns(["image", "mask"])
loader = torch.utils.data.DataLoader(dataset.with_format("torch"), batch_size=8, shuffle=True)
layers = [nn.Conv2d(3, 16, 3, padding=1)]
for dilation in (1, 2, 4, 8):
    layers += [
        nn.BatchNorm2d(16),
        nn.ReLU(),
        nn.Conv2d(16, 16, 3, padding=dilation, dilation=dilation),
    ]
network = nn.Sequential(*layers, nn.ReLU(), nn.Conv2d(16, 1, 1)).to(device)
optimizer = torch.optim.AdamW(network.parameters(), 3e-3)

for epoch in range(int(sys.argv[2]) if sys.argv[2:] else 5):
    for batch in loader:
        logits, masks = network(batch["image"].to(device) / 255), batch["mask"].to(device) / 255
        loss = nn.functional.binary_cross_entropy_with_logits(logits, masks)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    print(f"epoch {epoch}: loss {loss:.4f}")
