"""What is done to images between reading and the model: preprocessing and augmentation."""
