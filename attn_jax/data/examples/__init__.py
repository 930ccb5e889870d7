"""From records to a task's examples. A task declares one of these as its `roles`."""

from attn_jax.data.examples.dialogues import TextOrDialogues
from attn_jax.data.examples.documents import Documents
from attn_jax.data.examples.labelled import Labelled, MultiLabelled, Scored
from attn_jax.data.examples.pairs import Pairs
from attn_jax.data.examples.questions import Questions
from attn_jax.data.examples.roles import Roles
from attn_jax.data.examples.tagged import Tagged
from attn_jax.data.examples.text_pairs import TextPairs

LABELLED, SCORED, MULTI_LABELLED = Labelled(), Scored(), MultiLabelled()
TEXT_PAIRS, TAGGED, QUESTIONS, PAIRS = TextPairs(), Tagged(), Questions(), Pairs()
DOCUMENTS, LINES = Documents(by_lines=False), Documents(by_lines=True)
TEXT_OR_DIALOGUES = TextOrDialogues(by_lines=False)

__all__ = ["Roles"]
