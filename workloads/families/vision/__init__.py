"""What the ResNet and the ViT share."""
