import pytest
import tensorflow_datasets as tfds

import attn_jax as aj
from attn_jax.config import DataConfig
from attn_jax.data.examples import LABELLED, LINES, PAIRS
from attn_jax.tasks.encoder.classification import Classification
from tests.helpers import generated, losses_of, shared, tiny


def prepared(folder, features, splits):
    class Local(tfds.core.GeneratorBasedBuilder, skip_registration=True):
        name, VERSION = "local", tfds.core.Version("1.0.0")

        def _info(self):
            return tfds.core.DatasetInfo(builder=self, features=features, disable_shuffling=True)

        def _split_generators(self, manager):
            return {name: self._generate_examples(records) for name, records in splits.items()}

        def _generate_examples(self, records):
            yield from enumerate(records)

    builder = Local(data_dir=folder, file_format="array_record")
    builder.download_and_prepare()
    return builder.data_dir


@pytest.mark.long
def test_multi30k_through_tfds_trains_as_from_its_files(tmp_path):
    files = DataConfig(path=shared("multi30k"))
    pairs = list(PAIRS.open(files, "val"))
    records = [{"en": en, "de": de} for en, de in pairs]
    name = prepared(tmp_path, tfds.features.Translation(["de", "en"]), {"validation": records})
    assert list(PAIRS.open(DataConfig(tfds=name), "val")) == pairs
    for run, source in (("a", f"data.tfds={name}"), ("b", f"data.path={files.path}")):
        aj.train(tiny(source, "data.train=val", "train.steps=4"), tmp_path / run)
    assert losses_of(tmp_path / "a") == losses_of(tmp_path / "b")


def test_labels_documents_slices_and_mistakes(tmp_path):
    texts = [f"{en}\n{de}" for en, de in generated("train", 4)]
    features = tfds.features.FeaturesDict(
        {"text": tfds.features.Text(), "label": tfds.features.ClassLabel(names=["no", "yes"])}
    )
    data = DataConfig(
        tfds=prepared(tmp_path, features, {"train": [{"text": t, "label": 1} for t in texts]})
    )
    assert list(LABELLED.open(data, "train[:2]")) == [(text, "yes") for text in texts[:2]]
    assert [line for (line,) in LINES.open(data, "train")][:3] == [*texts[0].split("\n"), ""]
    with pytest.raises(aj.UserError, match="no feature en"):
        PAIRS.open(data, "train")
    with pytest.raises(aj.UserError, match="no split test"):
        LABELLED.open(data, "test")


def test_examples_without_a_label_are_left_out(tmp_path, capsys):
    features = tfds.features.FeaturesDict(
        {"text": tfds.features.Text(), "label": tfds.features.ClassLabel(names=["0", "1"])}
    )
    records = [{"text": en, "label": n % 3 - 1} for n, (en, _) in enumerate(generated("train", 9))]
    name = prepared(tmp_path, features, {"train": records})
    task = Classification("classification", tiny("task.kind=classification", f"data.tfds={name}"))
    task.prepare(aj.data.tokenizers.train_tokenizer(task.texts(), 300))
    assert task.settings.labels == ("0", "1")
    assert "left out 3 row(s) marked as missing" in capsys.readouterr().err
