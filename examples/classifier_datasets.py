"""Train a grader through `datasets`: python classifier_datasets.py HUB_ID_OR_DIRECTORY [EPOCHS]"""

import sys

import timm
import torch
from datasets import load_dataset

device = "cuda" if torch.cuda.is_available() else "cpu"
dataset = load_dataset(sys.argv[1], split="train")
if "png" in dataset.column_names:  # WebDataset shards
    dataset = dataset.rename_columns({"png": "image", "cls": "label"})
dataset = dataset.select_columns(["image", "label"])
loader = torch.utils.data.DataLoader(dataset.with_format("torch"), batch_size=32, shuffle=True)
class_count = dataset.features["label"].num_classes
network = timm.create_model("resnet10t", num_classes=class_count).to(device)
optimizer = torch.optim.AdamW(network.parameters(), 1e-3)

for epoch in range(int(sys.argv[2]) if sys.argv[2:] else 5):
    for batch in loader:
        logits = network(batch["image"].to(device) / 255)
        loss = torch.nn.functional.cross_entropy(logits, batch["label"].to(device))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    print(f"epoch {epoch}: loss {loss:.4f}")
