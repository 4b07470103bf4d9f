from ..goals import class_numbers, cross_entropy, dlr, kl, margin, random_targets

__all__ = ["class_numbers", "cross_entropy", "dlr", "kl", "margin", "random_targets"]
