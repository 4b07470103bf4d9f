"""Former names, until their users have moved."""

from ..opening import open_model


def foreign(choice, images, classes=(), *, untrained=False, **keywords):
    return open_model(choice, images, classes, pretrained=not untrained, **keywords)
