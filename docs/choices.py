"""Write cli/_choices.py from the library's names, so that help needs no import of torch."""

from pathlib import Path

from fnrobust import attacks, evaluation
from fnrobust.config.sections.base import FACTORY
from fnrobust.config.sections.schema import PARTS

PATH = Path(__file__).parent.parent / "cli" / "_choices.py"


def names_in(section: str) -> list[str]:
    return [name for part in PARTS[section] for name in part.names() if name != FACTORY]


def text() -> str:
    lists = {
        "THREAT_MODELS": names_in("threat"),
        "TRAINING_ATTACKS": names_in("attack"),
        "EVALUATION_ATTACKS": list(attacks.ATTACKS),
        "SUITES": list(evaluation.SUITES),
        "OBJECTIVES": names_in("objective"),
        "OPTIMIZERS": names_in("optimizer"),
    }
    lines = ['"""The names of the library\'s parts. docs/choices.py writes this."""', ""]
    for title, names in lists.items():
        lines += [f"{title} = [", *(f'    "{name}",' for name in names), "]"]
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    PATH.write_text(text(), encoding="utf-8")
