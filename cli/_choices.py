"""The names of the library's parts. docs/choices.py writes this."""

THREAT_MODELS = [
    "linf",
    "l2",
    "l1",
    "l0",
    "patch",
]
TRAINING_ATTACKS = [
    "none",
    "fgsm",
    "n-fgsm",
    "pgd",
    "apgd",
    "square",
]
EVALUATION_ATTACKS = [
    "pgd",
    "apgd-ce",
    "apgd-dlr",
    "apgd-t",
    "anneal",
    "anneal-wide",
    "fab",
    "fab-t",
    "greedy",
    "square",
]
SUITES = [
    "clean",
    "pgd",
    "fast",
    "short",
    "standard",
    "strong",
    "plus",
    "rand",
]
OBJECTIVES = [
    "adversarial",
    "gaussian",
    "trades",
    "mart",
    "fgsm-pgi",
    "nuat",
    "free",
    "fare",
    "ibp",
]
OPTIMIZERS = [
    "sgd",
    "adam",
    "adamw",
    "lamb",
    "lion",
    "adabelief",
    "rmsprop",
    "radam",
    "nadam",
    "muon",
    "torch/NAME",
    "timm/NAME",
]
