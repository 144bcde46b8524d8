"""What comes before a GPU's first forward pass: finding the GPU, building engines, and checking their logits."""
