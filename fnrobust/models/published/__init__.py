"""Models that others have published, through timm, torchvision and transformers."""
