"""Sources of labelled images, their pipelines, and batches that depend only on seed and step."""

from ._arrays import arrays
from ._augment import Augment
from ._batch import batch_augment
from ._loader import Loader, eval_batches
from ._noise import with_label_noise
from ._open import Splits, open_data, open_source, open_test
from ._preprocess import Preprocess, default_preprocess
from ._source import Source, match_classes
from ._summary import channel_stats, describe, fingerprint

__all__ = [
    "Augment",
    "Loader",
    "Preprocess",
    "Source",
    "Splits",
    "arrays",
    "batch_augment",
    "channel_stats",
    "default_preprocess",
    "describe",
    "eval_batches",
    "fingerprint",
    "match_classes",
    "open_data",
    "open_source",
    "open_test",
    "with_label_noise",
]
