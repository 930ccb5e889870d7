"""What the tasks with named labels for a text share: finding the classes, and matching a file to them."""

import dataclasses
from collections.abc import Iterable

from attn_jax import notices
from attn_jax.data.examples.labels import (
    check_count,
    classes_of,
    count_labels,
    find_labels,
    note_on_lone,
    notes_on,
)
from attn_jax.data.files.splits import Split
from attn_jax.tasks.encoder.base import TextTask


class LabelledText(TextTask):
    def texts(self) -> Iterable[str]:
        self._labels_in(
            self.open(self.data.train)
        )  # a mistake is met before a vocabulary is trained
        return super().texts()

    def open_training(self) -> Split:
        """It also fills in `settings.labels`."""
        labels = self._labels_in(split := super().open_training())
        self.settings = dataclasses.replace(self.settings, labels=labels)
        notices.say(f"{len(labels):,} labels: {', '.join(labels[:20])}")
        return split

    def check_split(self, split: str) -> None:
        (self.classes_in if self.settings.labels else self.check_examples)(self.open(split))

    def classes_in(self, split: Split) -> dict[str, int]:
        """The class of each spelling that is a label."""
        counts, labels = count_labels(split, self), self.settings.labels
        self.say_once(split.notes)
        classes = classes_of(counts, labels, split)
        self.say_once(notes_on(counts, classes, labels, split.name))
        return classes

    @property
    def class_count(self) -> int:
        return len(self.settings.labels) or 2  # a plan is made before the labels are known

    def _labels_in(self, split: Split) -> tuple[str, ...]:
        self.say_once(split.notes)
        counts = count_labels(split, self)
        guessed = self.data.label is None and not self.roles.several_targets
        labels = self.settings.labels or find_labels(counts, split, guessed=guessed)
        if not self.roles.several_targets:
            check_count(labels, split.name)
        self.say_once(note_on_lone(counts, labels, split.name))
        return labels
