"""Every reason can be put into words."""

from runward._model.reasons import Why
from runward._present.reasons import SENTENCES, say


def test_every_code_has_a_sentence():
    assert {why for why, sentence in SENTENCES.items() if sentence} == set(Why)


def test_a_cause_is_worded_inside_its_reason_and_other_people_s_words_are_kept():
    reason = Why.STOPPED_EARLY(Why.QUEUE_FULL("over {limit}"))
    assert say(reason) == "stopped early: waiting for room in the queue: over {limit}"
