"""Sources of labelled images, their pipelines, and batches that depend only on seed and step."""

from ._arrays import arrays
from ._augment import Augment
from ._batch import batch_augment
from ._evaluation import LazyImages, eval_batches
from ._identity import digest, fingerprint, identities
from ._loader import Loader
from ._noise import with_label_noise
from ._open import open_data, open_source, open_test
from ._pack import pack
from ._preprocess import Preprocess, default_preprocess
from ._source import Source, Splits, match_classes
from ._summary import channel_stats, describe

__all__ = [
    "Augment",
    "LazyImages",
    "Loader",
    "Preprocess",
    "Source",
    "Splits",
    "arrays",
    "batch_augment",
    "channel_stats",
    "default_preprocess",
    "describe",
    "digest",
    "eval_batches",
    "fingerprint",
    "identities",
    "match_classes",
    "open_data",
    "open_source",
    "open_test",
    "pack",
    "with_label_noise",
]
