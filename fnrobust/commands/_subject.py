"""Former names, until their users have moved."""

from dataclasses import fields

from ..opening import Location, ModelSource, Subject, find_model, name_of, open_model  # noqa: F401
from ..opening import OpenedModel as Opened  # noqa: F401

MODEL_SUFFIXES = (".safetensors", ".pt", ".pth", ".ckpt", ".pt2", ".onnx")
PROGRAM = "model.pt2"


class Choice(ModelSource):
    target = property(lambda self: self.subject)
    given = property(lambda self: self.run)
    model = property(lambda self: self.python_model)

    def __bool__(self):
        return self.checkpoint is not None


Saved = Choice


def choice_of(subject, **keywords):
    found = find_model(subject, **keywords)
    return Choice(**{each.name: getattr(found, each.name) for each in fields(found)})


def saved_checkpoint(choice):
    return choice


def from_checkpoint(choice, saved):
    return open_model(
        ModelSource(**{f.name: getattr(choice, f.name) for f in fields(choice)}), None
    )
