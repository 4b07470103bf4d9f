"""Sources of labelled images, their pipelines, and batches that depend only on seed and step."""

from ._identity import digest, fingerprint, identities
from ._noise import with_label_noise
from ._pack import pack
from ._summary import channel_stats, describe
from .formats.arrays import arrays
from .loading.evaluation import LazyImages, eval_batches
from .loading.loader import Loader
from .open import open_data, open_source, open_test
from .source import Source, Splits, match_classes
from .transforms.augment import Augment
from .transforms.batch import batch_augment
from .transforms.preprocess import Preprocess, default_preprocess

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
