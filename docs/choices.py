"""Write cli/_choices.py from the library's tables, so that help needs no import of torch."""

from pathlib import Path

from fnrobust import attacks, evaluation
from fnrobust.optim.table import OPTIMIZERS
from fnrobust.training.objectives.table import OBJECTIVES

PATH = Path(__file__).parent.parent / "cli" / "_choices.py"


def text() -> str:
    names = {
        "THREAT_MODELS": attacks.THREAT_MODELS,
        "TRAINING_ATTACKS": ["none", *(n for n, row in attacks.ATTACKS.items() if row.train)],
        "EVALUATION_ATTACKS": [name for name, row in attacks.ATTACKS.items() if row.search],
        "SUITES": evaluation.SUITES,
        "OBJECTIVES": OBJECTIVES,
        "OPTIMIZERS": OPTIMIZERS,
    }
    lists = (
        f"{title} = [\n" + "".join(f'    "{name}",\n' for name in table) + "]\n"
        for title, table in names.items()
    )
    return '"""The names in the library\'s tables. docs/choices.py writes this."""\n\n' + "".join(
        lists
    )


if __name__ == "__main__":
    PATH.write_text(text(), encoding="utf-8")
