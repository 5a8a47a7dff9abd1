"""Private: what the ResNet and the ViT share."""
