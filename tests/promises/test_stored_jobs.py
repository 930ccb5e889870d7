"""Promise 2 for an encoder's jobs: one export with a head for each.

Each `format-N/jobs` folder was written once, by `python -m tests.promises.test_stored_jobs`, and
never changes.
"""

import json
import tempfile
from pathlib import Path

import pytest

import attn_jax as aj
from attn_jax.config.loading import FORMAT
from tests.promises.test_stored_tasks import nearly

HERE = Path(__file__).parent
TEXTS = ["😀 we saw Kim Park so red", "then New York it blue"]


def answers(folder):
    model = aj.load(folder)
    found = {
        "tag": model.tag(TEXTS),
        "answer": model.answer(["Where?"] * 2, TEXTS),
        "predict": model.predict(TEXTS, task="stars"),
        "classify": model.classify(TEXTS),
        "embed": model.embed(TEXTS, pooling="model").tolist(),
    }
    return json.loads(json.dumps(found))


@pytest.mark.parametrize("name", sorted(path.parent.name for path in HERE.glob("format-*/jobs")))
def test_a_model_answers_as_it_did(name):
    expected = json.loads((HERE / name / "jobs" / "expected.json").read_text(encoding="utf-8"))
    assert answers(HERE / name / "jobs" / "export") == nearly(expected)


def write_fixture(folder):
    from tests.tasks.test_jobs import settings, write_data

    with tempfile.TemporaryDirectory() as scratch:
        keys = (*settings(write_data(Path(scratch))), "model.d_model=16", "embed.dense=4")
        aj.load(aj.train(aj.load_config("bert-tiny", *keys), f"{scratch}/run")).save(
            folder / "export"
        )
    (folder / "expected.json").write_text(json.dumps(answers(folder / "export"), indent=1))


if __name__ == "__main__":
    write_fixture(HERE / f"format-{FORMAT}" / "jobs")
