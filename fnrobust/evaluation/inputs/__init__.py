"""The images, the model and the threat model, checked and in the form that the engine uses."""
