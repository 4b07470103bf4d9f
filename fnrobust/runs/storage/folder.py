"""The names of the files in a run's folder."""

from .remote import is_remote, local_path, names_at, staging

CONFIG = "config.toml"
STATE = "state.safetensors"
LAST = "last.safetensors"
BEST = "best.safetensors"
SEEN = "seen.safetensors"
METRICS = "metrics.jsonl"
STEPS_LOG = "steps.jsonl"
LOG = "log.txt"


def holds_run(out: str) -> bool:
    """Whether there is a state to resume in a folder or at a URL."""
    if is_remote(out):
        return (staging(out) / STATE).exists() or STATE in names_at(out)
    return (local_path(out) / STATE).exists()
