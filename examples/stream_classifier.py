"""Train a grader on streamed images: python stream_classifier.py [MODEL] [IMAGES_PER_EPOCH]

Nothing is written to disk, and no image is seen twice.
"""

import sys

import timm
import torch

from synthfundus import FundusPipeline, SyntheticFundusDataset

pipeline = FundusPipeline.from_pretrained(sys.argv[1] if sys.argv[1:] else "starter")
dataset = SyntheticFundusDataset(pipeline, length=int(sys.argv[2]) if sys.argv[2:] else 500)
loader = torch.utils.data.DataLoader(dataset, batch_size=10)
network = timm.create_model("resnet10t", num_classes=len(pipeline.classes)).to(pipeline.device)
optimizer = torch.optim.AdamW(network.parameters(), 1e-3)

for epoch in range(2):
    losses = []
    for batch in loader:
        logits = network(batch["image"].to(pipeline.device))
        loss = torch.nn.functional.cross_entropy(logits, batch["label"].to(pipeline.device))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    # Every batch is new, so this loss is also a held-out one, on synthetic images.
    print(f"epoch {epoch}: loss {sum(losses) / len(losses):.4f}")
